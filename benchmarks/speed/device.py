"""Measures the Python API on a GPU, with and without compiled blocks and CUDA graphs.

python -m benchmarks.speed.device MODEL FILE... [--probe DIRECTORY] [--device DEVICE] [--rows N] [--save]
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, cast
from unittest import mock

import numpy as np
import torch
import typer

from benchmarks.baselines.transformers_baseline import TransformersBaseline
from benchmarks.harness.hardware import describe_device
from benchmarks.harness.results import RunResults, SaveOption, get_model_label, report_results, to_measurement
from benchmarks.harness.timing import ROUND_COUNT, measure_seconds
from benchmarks.workloads.question_pool import MAX_ANSWER_TOKENS, QuestionPool
from foreknow import Gate
from foreknow.backends.pytorch.backend import PyTorchBackend
from foreknow.backends.pytorch.runners.static.runner import StaticRunner
from foreknow.loading import open_checkpoint

_PROBE_NAMES = ("knows", "knows-fast")
_SEQUENTIAL_QUESTION_COUNT = 32
_CONCURRENCY = 64
_REPLY_TOKEN_COUNT = 96
_EAGER, _COMPILED, _DEFAULT = "Eager", "Compiled", "Compiled, with CUDA graphs"

type Measurements = dict[str, tuple[float, str]]
"""The value and the unit of each workload."""


@contextmanager
def select_mode(runner: StaticRunner, mode: str) -> Iterator[None]:
    """Turn off the optimizations of `runner` that `mode` lacks."""
    with (
        mock.patch.object(runner, "graph_cache", runner.graph_cache if mode == _DEFAULT else None),
        torch.compiler.set_stance("force_eager" if mode == _EAGER else "default"),
    ):
        yield


def measure_latency(process_question: Callable[[str], object], question_pool: QuestionPool) -> float:
    """Return the median time of `process_question` in milliseconds."""
    texts = question_pool.take_questions(_SEQUENTIAL_QUESTION_COUNT)
    return 1000 * median(measure_seconds(partial(process_question, text)) for text in texts)


def measure_workloads(gate: Gate, question_pool: QuestionPool, row_count: int) -> Measurements:
    """Measure each workload. A rate is the median of `ROUND_COUNT` rounds."""

    def measure_rate(count_results: Callable[[list[str]], int], question_count: int) -> float:
        rates = []
        for _ in range(ROUND_COUNT):
            texts = question_pool.take_questions(question_count)
            start_time = time.perf_counter()
            rates.append(count_results(texts) / (time.perf_counter() - start_time))
        return median(rates)

    def count_scores(probe_name: str, texts: list[str]) -> int:
        return len(gate.score(texts, probe=probe_name))

    def count_reply_tokens(max_tokens: int, texts: list[str]) -> int:
        with ThreadPoolExecutor(len(texts)) as executor:
            results = executor.map(partial(gate.generate, on_unsure="answer", max_tokens=max_tokens), texts)
            return sum(result.usage.completion_tokens for result in results)

    measurements: Measurements = {}
    for name in _PROBE_NAMES:
        measurements[f"One `{name}` score"] = measure_latency(partial(gate.score, probe=name), question_pool), " ms"
        measurements[f"`{name}`, batch of {row_count}"] = measure_rate(partial(count_scores, name), row_count), "/s"
    for label, max_tokens, question_count in (
        (f"One reply of {_REPLY_TOKEN_COUNT} tokens", _REPLY_TOKEN_COUNT, 1),
        (f"{_CONCURRENCY} concurrent replies of {MAX_ANSWER_TOKENS} tokens", MAX_ANSWER_TOKENS, _CONCURRENCY),
    ):
        measurements[label] = measure_rate(partial(count_reply_tokens, max_tokens), question_count), " tokens/s"
    return measurements


def measure_score_differences(gate: Gate, runner: StaticRunner, probe_name: str, texts: list[str]) -> dict[str, float]:
    """Return, for each way to score, the largest difference from scoring the first `_CONCURRENCY` of `texts` alone."""
    compared_texts = texts[:_CONCURRENCY]

    def score_alone() -> list[float]:
        return [gate.score(text, probe=probe_name).score for text in compared_texts]

    def score_in_replies(threshold: float) -> list[float | None]:
        generate = partial(gate.generate, probe=probe_name, threshold=threshold, max_tokens=4)
        with ThreadPoolExecutor(_CONCURRENCY // 4) as executor:
            return [result.score for result in executor.map(generate, compared_texts)]

    expected = np.array(score_alone())
    scores = {
        f"In a batch of {len(texts)}": [result.score for result in gate.score(texts, probe=probe_name)][:_CONCURRENCY],
        "Among replies, threshold 0": score_in_replies(0),
        "Among abstentions, threshold 1": score_in_replies(1),
    }
    with select_mode(runner, _COMPILED):
        scores["Alone, without CUDA graphs"] = [*score_alone()]
    differences = {label: float(np.abs(np.array(actual) - expected).max()) for label, actual in scores.items()}
    return differences | {"For scale: standard deviation over the questions": float(expected.std())}


def main(
    model: str,
    files: list[Path],
    probe: Path | None = None,
    device: str = "auto",
    rows: int = 512,
    run_name: Annotated[str | None, typer.Option(help="The name of the run. Default: the name of MODEL.")] = None,
    save: SaveOption = False,
) -> None:
    """Measure scoring and generation on the questions in FILES. --rows is the batch size."""
    checkpoint = open_checkpoint(model)
    question_pool = QuestionPool(files, checkpoint)
    run_results = RunResults("gpu_speed", run_name or get_model_label(model))
    with Gate(model, probe, device=device) as gate:
        runner = cast(PyTorchBackend, gate.service.backend).model_runner.runner
        if not (isinstance(runner, StaticRunner) and runner.graph_cache and runner.graph_cache.is_enabled):
            raise typer.BadParameter(f"{model} doesn't run with CUDA graphs on the device {device}")
        measurements: dict[str, Measurements] = {}
        for mode in (_EAGER, _COMPILED, _DEFAULT):
            with select_mode(runner, mode):
                measurements[mode] = measure_workloads(gate, question_pool, rows)
            for label, (value, unit) in measurements[mode].items():
                eager_value = None if mode == _EAGER else measurements[_EAGER][label][0]
                run_results.add_cell("speed", label, to_measurement(value, unit, eager_value), mode)
        for name in _PROBE_NAMES:
            differences = measure_score_differences(gate, runner, name, question_pool.take_questions(rows))
            for label, difference in differences.items():
                run_results.add_cell("differences", label, to_measurement(round(difference, 7)), f"`{name}`")
        dtype = gate.service.backend.model_info.dtype

    # The baseline runs after the gate was created, so that both use the same attention kernels.
    baseline = TransformersBaseline(checkpoint, device)
    latency = measure_latency(lambda text: baseline.score_questions([text]), question_pool)
    run_results.add_cell("speed", "One pass in transformers alone", to_measurement(latency, " ms"), _EAGER)
    report_results(run_results, save=save, dtype=dtype, hardware=describe_device(device))


if __name__ == "__main__":
    typer.run(main)
