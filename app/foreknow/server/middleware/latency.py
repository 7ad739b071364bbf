"""Records the latency and the status of every HTTP request."""

import asyncio
import time
from collections.abc import Sequence

from fastapi.routing import iter_route_contexts
from prometheus_client import Histogram
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foreknow.server.errors import CLIENT_CLOSED_REQUEST

# The ASGI scope key under which a stream that fails after its 200 header reports the status of the failure.
FINAL_STATUS_KEY = "final_status"


class RequestLatencyMiddleware:
    """Observes each request's duration in `histogram`, labeled by route template and status.

    This is pure ASGI middleware, because Starlette's `BaseHTTPMiddleware` hides client disconnects from the routes.
    """

    def __init__(self, app: ASGIApp, histogram: Histogram, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._histogram = histogram
        self._route_paths = {route.path for route in iter_route_contexts(routes)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time = time.perf_counter()
        status, is_complete = 500, False

        async def send_and_record_status(message: Message) -> None:
            nonlocal status, is_complete
            status = message.get("status", status)
            is_complete = message["type"] != "http.response.start" and not message.get("more_body")
            await send(message)

        try:
            return await self._app(scope, receive, send_and_record_status)
        except BaseException as error:
            if not is_complete:
                # Ray Serve signals a client disconnect by canceling the task.
                status = CLIENT_CLOSED_REQUEST if isinstance(error, asyncio.CancelledError) else 500
            raise
        finally:
            status = scope.get(FINAL_STATUS_KEY, status)
            self._histogram.labels(self._get_route_label(scope), status).observe(time.perf_counter() - start_time)

    def _get_route_label(self, scope: Scope) -> str:
        """Return the route's path template, or "other" for an unknown path, which is client-supplied text."""
        # Authentication and admission reject a request before routing has set `scope["route"]`.
        path: str = scope["path"]
        return getattr(scope.get("route"), "path", path if path in self._route_paths else "other")
