"""One read-only route with the worker's operator counts, added by `--middleware`.

vLLM's own way to reach a worker over HTTP is its development mode, which opens every
method of the worker to any client.
"""

from typing import Any

PATH = "/ascend-k3/launch-counts"
SERVE_ARGUMENTS = ["--middleware", f"{__name__}.LaunchCounts"]


class LaunchCounts:
    """Adds the route `GET /ascend-k3/launch-counts` to a server.

    Pass the full name of this class to `vllm serve --middleware`. The route returns a list for the first
    rank, with an `operator`, a `backend` and the number of `calls` in each entry.
    """

    path, method = PATH, "launch_counts"

    def __init__(self, app: Any) -> None:
        self.app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        from starlette.responses import JSONResponse  # Comes with vLLM, which the CLI may lack.

        handler = self.app
        if scope["type"] == "http" and scope["path"] == self.path:
            first_rank, *_ = await scope["app"].state.engine_client.collective_rpc(self.method)
            handler = JSONResponse(first_rank)
        await handler(scope, receive, send)
