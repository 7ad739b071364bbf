"""Running many requests on any backend."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from itertools import islice

from foreknow.core.backend import InferenceBackend
from foreknow.core.outputs import EngineOutput
from foreknow.core.request import EngineRequest
from foreknow.event_loop import EventLoopThread

type IndexedOutput = tuple[int, EngineOutput]


async def generate_final_output(backend: InferenceBackend, request: EngineRequest) -> EngineOutput:
    """Run `request` to its end, and return its final output."""
    async with aclosing(backend.generate_outputs(request)) as outputs:
        return [output async for output in outputs][-1]


def get_saturating_concurrency(backend: InferenceBackend) -> int:
    """Return the smallest number of running requests that keeps the batches of `backend` full."""
    return max(backend.model_info.max_batch_size, 2)


async def generate_batch(
    backend: InferenceBackend, requests: Iterable[EngineRequest], max_concurrency: int
) -> AsyncGenerator[list[IndexedOutput]]:
    """Run `requests`, which are consumed lazily, at most `max_concurrency` at a time.

    The first error, or closing the generator, aborts all running requests.

    Yields:
        The requests that have finished since the previous iteration: the index and the final output of each.
    """
    waiting_requests = enumerate(requests)
    running_tasks: dict[asyncio.Task[EngineOutput], int] = {}
    try:
        while True:
            # All are built before any starts, so that they reach the backend in time for the same step.
            for index, request in list(islice(waiting_requests, max_concurrency - len(running_tasks))):
                running_tasks[asyncio.create_task(generate_final_output(backend, request))] = index
            if not running_tasks:
                return
            done_tasks, _ = await asyncio.wait(running_tasks, return_when=asyncio.FIRST_COMPLETED)
            finished = sorted((running_tasks[task], task.result()) for task in done_tasks)
            for task in done_tasks:
                del running_tasks[task]
            yield finished
    finally:
        for task in running_tasks:
            task.cancel()
        await asyncio.gather(*running_tasks, return_exceptions=True)


async def generate_final_outputs(backend: InferenceBackend, requests: Sequence[EngineRequest]) -> list[EngineOutput]:
    """Run all of `requests` at once, and return their final outputs in order. One failure aborts the rest."""
    async with aclosing(generate_batch(backend, requests, len(requests))) as batch:
        outputs = {index: output async for finished in batch for index, output in finished}
    return [outputs[index] for index in range(len(requests))]


def run_batch(
    backend: InferenceBackend,
    requests: Iterable[EngineRequest],
    event_loop: EventLoopThread,
    max_concurrency: int | None = None,
) -> Iterator[IndexedOutput]:
    """Iterate over `generate_batch` from synchronous code, one finished request at a time.

    `max_concurrency` defaults to `get_saturating_concurrency`.
    """
    batch = generate_batch(backend, requests, max_concurrency or get_saturating_concurrency(backend))
    for finished in event_loop.iterate_blocking(batch):
        yield from finished
