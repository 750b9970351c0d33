"""For `vllm serve --middleware`, on a server that the router chooses by a request's prefix.

The router asks for the request's tokens at `/render`, and turns to `/tokenize` only after a 404. vLLM answers
403, and the router would then go by load alone. `--enable-scale-out` would open `/render`, but also routes at
which a client supplies an image's features itself.
"""

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send


class WithoutRender:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = Response(status_code=404) if scope.get("path", "").endswith("/render") else self.app
        await app(scope, receive, send)
