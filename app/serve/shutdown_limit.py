"""Makes sure that a server whose engine has died does exit, so that it can be started again.

vLLM 0.32 never answers a call that its engine was running as it died, and its web server waits for all answers.
"""

from typing import Any

_SECONDS = 10


class ShutdownLimit:
    """ASGI middleware, for `vllm serve --middleware`. vLLM has no flag for this setting of its web server."""

    def __init__(self, app: Any) -> None:
        self.app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            scope["app"].state.server.config.timeout_graceful_shutdown = _SECONDS
        await self.app(scope, receive, send)
