"""Delivery of outputs from the thread that produces them to the event loops that await them."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from foreknow.core.outputs import EngineOutput
from foreknow.errors import NotReadyError


@dataclass(frozen=True)
class RequestFailure:
    """Ends a request in place of its final output."""

    request_id: str
    error: Exception


type StepResult = EngineOutput | RequestFailure
type _ResultQueue = asyncio.Queue[StepResult]


class RequestOutputCollector:
    """Routes results to the coroutines that wait for them, by request ID. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._consumers: dict[str, tuple[asyncio.AbstractEventLoop, _ResultQueue]] = {}
        self.is_closed = False

    def __len__(self) -> int:
        """Return the number of unfinished requests."""
        return len(self._consumers)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._consumers

    async def collect_outputs(
        self, request_id: str, start_request: Callable[[], None], abort_request: Callable[[str], None]
    ) -> AsyncGenerator[EngineOutput]:
        """Call `start_request`, and yield the outputs that are published for `request_id`, up to the final one.

        `abort_request` is called if the generator is closed or cancelled before the request has ended.

        Raises:
            Exception: The error of a published `RequestFailure`.
            NotReadyError: The collector is closed.
            ValueError: A request with `request_id` is running.
        """
        queue: _ResultQueue = asyncio.Queue()
        consumer = asyncio.get_running_loop(), queue
        with self._lock:
            if self.is_closed:
                raise _create_stopped_error()
            if self._consumers.setdefault(request_id, consumer) is not consumer:
                raise ValueError(f"A request with request_id {request_id!r} is already running")
        try:
            start_request()
            while isinstance(result := await queue.get(), EngineOutput):
                yield result
                if result.is_finished:
                    return
            raise result.error
        finally:
            if self._consumers.get(request_id) is consumer:
                abort_request(request_id)

    def publish_results(self, results: Iterable[StepResult]) -> None:
        """Deliver `results`, waking each event loop once. A result for a request that has ended is dropped."""
        deliveries: defaultdict[asyncio.AbstractEventLoop, list[tuple[_ResultQueue, StepResult]]] = defaultdict(list)
        with self._lock:
            for result in results:
                if consumer := self._consumers.get(result.request_id):
                    loop, queue = consumer
                    deliveries[loop].append((queue, result))
                    if isinstance(result, RequestFailure) or result.is_finished:
                        del self._consumers[result.request_id]
        for loop, items in deliveries.items():
            with suppress(RuntimeError):  # A consumer's loop may have closed, which must not stop the producer.
                loop.call_soon_threadsafe(_enqueue_results, items)

    def close(self) -> None:
        """Fail all unfinished and future requests with `NotReadyError`."""
        with self._lock:
            self.is_closed = True
            request_ids = list(self._consumers)
        self.publish_results(RequestFailure(request_id, _create_stopped_error()) for request_id in request_ids)


def _enqueue_results(items: Iterable[tuple[_ResultQueue, StepResult]]) -> None:
    for queue, result in items:
        queue.put_nowait(result)


def _create_stopped_error() -> NotReadyError:
    return NotReadyError("The engine has stopped")
