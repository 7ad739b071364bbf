"""Request IDs, aborts and shutdown for a backend that produces each request's outputs in a coroutine."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from foreknow.backends.output_collector import RequestFailure, RequestOutputCollector
from foreknow.core.outputs import EngineOutput
from foreknow.errors import RequestAbortedError

type OutputProducer = Callable[[], AsyncGenerator[EngineOutput]]


class TaskRunner:
    """Runs each request's producer in a task of the caller's event loop, so that any thread can abort it."""

    def __init__(self) -> None:
        self._collector = RequestOutputCollector()

    @property
    def request_count(self) -> int:
        """The number of unfinished requests."""
        return len(self._collector)

    @property
    def is_closed(self) -> bool:
        return self._collector.is_closed

    async def run_request(self, request_id: str, produce_outputs: OutputProducer) -> AsyncGenerator[EngineOutput]:
        """Yield the outputs of `produce_outputs`, with the semantics of `InferenceBackend.generate_outputs`."""
        tasks: list[asyncio.Task[None]] = []

        def start_task() -> None:
            tasks.append(asyncio.create_task(self._publish_outputs(request_id, produce_outputs)))

        try:
            async with aclosing(self._collector.collect_outputs(request_id, start_task, self.abort_request)) as outputs:
                async for output in outputs:
                    yield output
        finally:
            for task in tasks:
                task.cancel()
                await asyncio.wait([task])

    def abort_request(self, request_id: str) -> None:
        """Fail a request with `RequestAbortedError`, which cancels its task. An unknown ID is ignored."""
        self._collector.publish_results([RequestFailure(request_id, RequestAbortedError())])

    def close(self) -> None:
        """Fail all unfinished and future requests with `NotReadyError`."""
        self._collector.close()

    async def _publish_outputs(self, request_id: str, produce_outputs: OutputProducer) -> None:
        try:
            # The final output is published after the producer's cleanup, which the consumer would otherwise cancel.
            final_outputs = []
            async with aclosing(produce_outputs()) as outputs:
                async for output in outputs:
                    if output.is_finished:
                        final_outputs.append(output)
                    else:
                        self._collector.publish_results([output])
            self._collector.publish_results(final_outputs)
        except Exception as error:
            self._collector.publish_results([RequestFailure(request_id, error)])
