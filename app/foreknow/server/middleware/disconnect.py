"""Cancels a request's work when its client disconnects or its deadline expires."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

from fastapi import Response
from fastapi.sse import format_sse_event
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from foreknow.errors import DeadlineExceededError, ForeknowError
from foreknow.server.errors import CLIENT_CLOSED_REQUEST, create_error_body
from foreknow.server.middleware.latency import FINAL_STATUS_KEY


@asynccontextmanager
async def cancel_on_disconnect(receive: Receive, timeout: float | None) -> AsyncIterator[None]:
    """Cancel the enclosed block if the client disconnects or `timeout` seconds elapse.

    The request body must already be consumed, so that the only message left for `receive` is the disconnect.

    Raises:
        ClientDisconnect: The client disconnected.
        DeadlineExceededError: `timeout` expired.
    """
    disconnect = asyncio.ensure_future(receive())

    def expire_timeout(_: object) -> None:
        with suppress(RuntimeError):  # The block has already exited.
            timeout_scope.reschedule(0)

    try:
        async with asyncio.timeout(timeout) as timeout_scope:
            disconnect.add_done_callback(expire_timeout)
            yield
    except TimeoutError:
        if disconnect.done():
            raise ClientDisconnect from None
        raise DeadlineExceededError(f"The request exceeded its deadline of {timeout:g} seconds") from None
    finally:
        disconnect.cancel()


class EventStreamResponse(Response):
    """Streams encoded server-sent events, and closes `events` on a client disconnect or after `timeout` seconds.

    The headers are deferred until the first event, so that an earlier error gets its own HTTP status. A later error
    is sent as a final `error` event.
    """

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[bytes], timeout: float | None) -> None:
        super().__init__(headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        del self.headers["content-length"]
        self._events = events
        self._timeout = timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_sent_headers, final_chunk = False, b""
        try:
            async with cancel_on_disconnect(receive, self._timeout), aclosing(self._events) as events:
                async for event in events:
                    if not has_sent_headers:
                        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
                        has_sent_headers = True
                    await send({"type": "http.response.body", "body": event, "more_body": True})
        except ClientDisconnect:
            if not has_sent_headers:
                raise
            scope[FINAL_STATUS_KEY] = CLIENT_CLOSED_REQUEST
        except ForeknowError as error:
            if not has_sent_headers:
                raise
            scope[FINAL_STATUS_KEY] = error.status
            error_body = create_error_body(error.status, str(error), error.code, error.param)
            final_chunk = format_sse_event(data_str=error_body.model_dump_json(), event="error")
        await send({"type": "http.response.body", "body": final_chunk})
