"""The schemas of tools, and what they say about an argument that was written without a type."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from omni.modules.encoding.tools.values import literal
from omni.modules.errors import require

Schema = Mapping[str, Any]
Tools = Mapping[str, Schema]  # by name: each tool's `name`, `description` and `parameters`

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MAX_DEPTH = 8  # of alternatives and references, which may run in a circle


def tools_in(template_kwargs: Mapping[str, Any] | None) -> Tools:
    """The tools that a row lists, whether or not each is wrapped in a `function`."""
    listed = (template_kwargs or {}).get("tools") or ()
    tools = {}
    for entry in listed if isinstance(listed, list | tuple) else [None]:
        tool = entry.get("function", entry) if isinstance(entry, Mapping) else None
        require(
            isinstance(tool, Mapping) and isinstance(tool.get("name"), str) and tool["name"],
            f"its tools are {reprlib.repr(listed)}. Give a list of schemas, each with a `name`.",
        )
        tools[_mapping(tool)["name"]] = _mapping(tool)
    return tools


def parameters(tool: Schema | None) -> dict[str, list[Schema]]:
    """A tool's parameters in order, each with the alternatives that its schema allows."""
    root = _mapping(_mapping(tool).get("parameters"))
    return {name: alternatives(schema, root) for name, schema in _mapping(root.get("properties")).items()}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """A schema and all that it stands for through `anyOf`, `oneOf`, `allOf` and references into `root`."""
    return list(_alternatives(_mapping(schema), root, _MAX_DEPTH))


def choices(schemas: list[Schema]) -> list[Any]:
    """The values that these alternatives name one by one."""
    listed = [value for schema in schemas for value in _list(schema.get("enum"))]
    return listed + [schema["const"] for schema in schemas if "const" in schema]


def types(schemas: list[Schema]) -> set[str]:
    """The JSON types that these alternatives allow. Empty if they do not say."""
    named = [name for schema in schemas for name in _list(schema.get("type")) or [schema.get("type")]]
    found = {name for name in named if name in _TYPES.values()}
    found |= {_TYPES.get(type(value), "string") for value in choices(schemas)}
    return found | ({"null"} if found and any(schema.get("nullable") for schema in schemas) else set())


def cast(text: str, schemas: list[Schema]) -> Any:
    """The value that a text stands for. One that fits no allowed type is left for the toolbox to refuse."""
    allowed = types(schemas)
    if allowed == {"string"} or text in choices(schemas):
        return text
    try:
        value = literal(text)
    except ValueError:
        return text
    if isinstance(value, float) and value.is_integer() and "integer" in allowed and "number" not in allowed:
        value = int(value)
    kind = _TYPES[type(value)]
    fits = not allowed or kind in allowed or (kind == "integer" and "number" in allowed)
    return value if fits and kind != "string" else text


def _alternatives(schema: Schema, root: Schema, depth: int) -> Iterator[Schema]:
    yield schema
    inner = [entry for key in ("anyOf", "oneOf", "allOf") for entry in _list(schema.get(key))]
    if isinstance(reference := schema.get("$ref"), str):
        target = root
        for key in reference.split("/")[1:]:
            target = _mapping(target.get(key))
        inner.append(target)
    for entry in inner if depth else ():
        yield from _alternatives(_mapping(entry), root, depth - 1)


def _mapping(value: Any) -> Schema:
    return value if isinstance(value, Mapping) else {}


def _list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []
