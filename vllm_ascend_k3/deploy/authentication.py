"""For `vllm serve --middleware`. vLLM asks for its key only below a few paths, and not at `/invocations`."""

import os

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

from vllm_ascend_k3.deploy.server import KEY_VARIABLE

_OPEN = ("/health", "/ping", "/metrics")


class RequireKey:
    def __init__(self, app: ASGIApp) -> None:
        self.app, self._stock = app, AuthenticationMiddleware(app, [os.environ[KEY_VARIABLE]])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "lifespan" or scope.get("method") == "OPTIONS" or scope["path"] in _OPEN
        if is_open or self._stock.verify_token(Headers(scope=scope)):
            await self.app(scope, receive, send)
        else:
            await JSONResponse({"error": "Unauthorized"}, status_code=401)(scope, receive, send)
