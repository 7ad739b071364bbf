"""Wall-clock timers and throughput measurements."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import harmonic_mean

ROUND_COUNT = 3

type ThroughputFunction = Callable[[Sequence[str], int], float]
"""Sends the given questions at the given concurrency, and returns requests per second."""


def measure_seconds(function: Callable[[], object]) -> float:
    """Call `function` once and return the elapsed wall-clock time."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_best_throughput(process_batch: Callable[[list[str]], object], batches: Sequence[list[str]]) -> float:
    """Time `process_batch` on each batch and return the highest throughput, in texts per second."""
    return max(len(batch) / measure_seconds(partial(process_batch, batch)) for batch in batches)


def compare_throughput(
    systems: Mapping[str, ThroughputFunction], take_questions: Callable[[], Sequence[str]], concurrency: int
) -> dict[str, float]:
    """Return the requests per second of each system, as the harmonic mean over `ROUND_COUNT` rounds.

    Each round runs every system on the same questions, so drift in the machine's speed affects all of them equally.
    """
    throughputs: dict[str, list[float]] = {name: [] for name in systems}
    for _ in range(ROUND_COUNT):
        questions = take_questions()
        for name, measure_throughput in systems.items():
            throughputs[name].append(measure_throughput(questions, concurrency))
    return {name: harmonic_mean(samples) for name, samples in throughputs.items()}


def run_in_new_thread[Result](function: Callable[[], Result]) -> Result:
    """Call `function` on a temporary thread and return its result.

    The thread's OpenMP workers exit with it. A second OpenMP team that stayed alive would slow the next measurement.
    """
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()
