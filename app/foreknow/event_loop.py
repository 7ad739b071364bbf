"""A background event loop, for synchronous callers that have no loop or whose running loop can't be re-entered."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Awaitable, Coroutine, Iterator
from concurrent.futures import CancelledError

from foreknow.errors import NotReadyError


class EventLoopThread:
    """An asyncio event loop on a daemon thread. Every method is thread-safe.

    anyio's blocking portal makes two thread round trips for each call, and its cancel scopes also cancel the `await`
    in a `finally` block, which cuts short the cleanup of an interrupted call.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stop_event = asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, name="foreknow-loop", daemon=True)
        self._thread.start()
        self._lock = threading.Lock()
        self._is_closed = False

    def run_until_complete[Result](self, awaitable: Awaitable[Result]) -> Result:
        """Run `awaitable` on the loop and block until it finishes.

        Raises:
            NotReadyError: The loop is closed, or closes before `awaitable` finishes.
        """

        async def await_result() -> Result:
            return await awaitable

        with self._lock:
            if self._is_closed:
                if isinstance(awaitable, Coroutine):
                    awaitable.close()
                raise NotReadyError("The gate is closed")
            future = asyncio.run_coroutine_threadsafe(await_result(), self._loop)
        try:
            return future.result()
        except CancelledError:
            raise NotReadyError("The gate is closed") from None
        finally:
            future.cancel()  # Stops the task if the wait was interrupted, as by KeyboardInterrupt.

    def iterate_blocking[Item](self, generator: AsyncGenerator[Item]) -> Iterator[Item]:
        """Iterate `generator` synchronously. If it is abandoned early, the loop's finalizer hook closes it."""

        async def get_next_item() -> Item:
            return await anext(generator)  # The first `anext` attaches the finalizer hook of the thread that calls it.

        try:
            while True:
                yield self.run_until_complete(get_next_item())
        except StopAsyncIteration:
            return

    def close(self) -> None:
        """Cancel the pending tasks, stop the loop and join its thread. Later calls do nothing."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
        self._loop.call_soon_threadsafe(self._stop_event.set)
        self._thread.join()

    def _run_loop(self) -> None:
        # On return, `asyncio.run` cancels the remaining tasks and closes the asynchronous generators and the loop.
        asyncio.run(self._stop_event.wait(), loop_factory=lambda: self._loop)
