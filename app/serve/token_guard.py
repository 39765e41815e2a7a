"""vLLM's API key leaves its development routes open, and those can replace the weights. This guards every route."""

import hmac
import os
from typing import Any


class TokenGuard:
    """ASGI middleware, for `vllm serve --middleware`."""

    def __init__(self, app: Any) -> None:
        self.app, self._expected = app, f"Bearer {os.environ['OMNI_SERVER_TOKEN']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(given, self._expected):
            await self.app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b"This server needs its OMNI_SERVER_TOKEN."})
        else:
            await send({"type": "websocket.close"})
