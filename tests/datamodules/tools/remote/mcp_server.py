"""A real MCP server. As a program, it speaks over its standard input and output."""

import base64
import io
import os
import wave

import anyio
import PIL.Image
from mcp import MCPError, types
from mcp.server.mcpserver import Audio, Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="CRITICAL")
notes = []


def png(color):
    PIL.Image.new("RGB", (32, 32), color).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def blob(data, mime_type):
    contents = types.BlobResourceContents(uri="memo://blob", blob=base64.b64encode(data).decode(), mime_type=mime_type)
    return types.EmbeddedResource(resource=contents)


@server.tool(structured_output=False)
def paint(color: str):
    """Paint a square."""
    if color not in ("red", "blue"):
        raise ToolError("Choose red or blue.")
    return ["Here:", Image(data=png(color), format="png")]


@server.tool()
def note(number: int) -> list[int]:
    """Keep a number, and list all that are kept."""
    if number < 0:
        raise MCPError(types.INVALID_PARAMS, "It is negative.")
    notes.append(number)
    return notes


@server.tool(structured_output=False)
def assorted():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    return [
        Audio(data=file.getvalue(), format="wav"),
        types.EmbeddedResource(resource=types.TextResourceContents(uri="memo://text", text="A memo")),
        types.ResourceLink(name="More", uri="memo://more"),
        blob(b"a,b", "text/csv"),
        blob(b"%PDF", "application/pdf"),
        blob(png("blue"), "image/png"),
    ]


@server.tool()
def structured() -> types.CallToolResult:
    return types.CallToolResult(content=[], structured_content={"city": "Köln"})


@server.tool()
def process() -> int:
    return os.getpid()


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def header(name: str, context: Context) -> str:
    return context.request_context.request.headers[name]


@server.tool()
def crash() -> str:
    os._exit(1)


@server.tool()
async def hang() -> str:
    await anyio.sleep_forever()


if __name__ == "__main__":
    server.run()
