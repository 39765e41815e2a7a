"""Makes a server demand its token on every route. vLLM's own API key leaves open those that replace the weights."""

import hmac
import os
from typing import Any

from omni.modules.engines.server.client import TOKEN_VARIABLE


class TokenGuard:
    """Refuses requests without the token. It is ASGI middleware, which `vllm serve --middleware` imports by name."""

    def __init__(self, app: Any) -> None:
        self.app = app
        self._expected = f"Bearer {os.environ[TOKEN_VARIABLE]}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(given, self._expected):
            await self.app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": f"This server needs its {TOKEN_VARIABLE}.".encode()})
        else:
            await send({"type": "websocket.close"})
