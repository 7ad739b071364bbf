"""Measures the overhead of signal probes, the throughput of `verify`, and the scaling of `foreknow questions`.

python -m benchmarks.speed.probe_kinds MODEL QUESTION_FILE STATEMENT_FILE [--save]
"""

import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import typer

from benchmarks.baselines.transformers_baseline import TransformersBaseline
from benchmarks.harness.results import (
    RunResults,
    SaveOption,
    get_model_label,
    report_results,
    to_measurement,
)
from benchmarks.harness.servers import FOREKNOW_EXECUTABLE, start_server
from benchmarks.harness.timing import ROUND_COUNT, compare_throughput, measure_best_throughput, run_in_new_thread
from benchmarks.speed.http import measure_question_throughput
from foreknow import Gate
from foreknow.datafiles.questions import read_questions, read_statements
from foreknow.loading import open_checkpoint

# A child's peak RSS starts at its parent's RSS, so the command runs as the child of this small intermediate process.
_PEAK_RSS_SCRIPT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)

type TextSampler = Callable[[int], list[str]]
"""Returns the given number of texts, none of which it has returned before."""


class ResourceUsage(NamedTuple):
    seconds: float
    peak_rss_mb: float


def format_client_count(concurrency: int) -> str:
    return "1 client" if concurrency == 1 else f"{concurrency} clients"


def create_text_sampler(texts: list[str]) -> TextSampler:
    unused_texts = iter(random.Random(0).sample(texts, len(texts)))
    return lambda count: list(islice(unused_texts, count))


def measure_command(*arguments: object) -> ResourceUsage:
    """Run `foreknow` with `arguments`, and return its wall-clock time and peak memory."""
    command = [sys.executable, "-c", _PEAK_RSS_SCRIPT, FOREKNOW_EXECUTABLE, *map(str, arguments)]
    start_time = time.perf_counter()
    output = subprocess.check_output(command, stderr=subprocess.DEVNULL)
    return ResourceUsage(time.perf_counter() - start_time, int(output) / 1000)


def measure_signal_overhead(model: str, take_questions: TextSampler, run_results: RunResults) -> None:
    """Compare `/score` with all bundled probes to `/score` without the signal probes."""
    command = FOREKNOW_EXECUTABLE, "serve", "--model", model
    with (
        start_server(*command) as signal_server,
        start_server(*command, "--probe", "knows", "--probe", "knows-fast") as baseline_server,
    ):
        for probe_name in ("knows", "knows-fast"):
            systems = {
                "signals": partial(measure_question_throughput, signal_server, "/score", {"probe": probe_name}),
                "baseline": partial(measure_question_throughput, baseline_server, "/score", {"probe": probe_name}),
            }
            for concurrency, question_count in ((1, 32), (16, 128)):
                throughputs = compare_throughput(systems, partial(take_questions, question_count), concurrency)
                cell = to_measurement(throughputs["signals"], "/s", throughputs["baseline"])
                run_results.add_cell("signals", f"`{probe_name}`, {format_client_count(concurrency)}", cell)


def measure_verify_throughput(
    model: str, take_statements: TextSampler, directory: Path, run_results: RunResults
) -> None:
    """Compare `verify` in Python, over HTTP and on the command line with transformers."""

    def measure_throughput(process_batch: Callable[[list[str]], object], batch_size: int) -> float:
        return measure_best_throughput(process_batch, [take_statements(batch_size) for _ in range(ROUND_COUNT)])

    def measure_baseline() -> float:
        return measure_throughput(TransformersBaseline(open_checkpoint(model), "auto").score_questions, 8)

    def measure_python_api() -> dict[str, float]:
        with Gate(model, "truth") as gate:
            return {
                "Python, sequential": measure_throughput(lambda statements: list(map(gate.verify, statements)), 32),
                "Python, batched": measure_throughput(gate.verify, 128),
            }

    baseline_throughput = run_in_new_thread(measure_baseline)
    throughputs = run_in_new_thread(measure_python_api)
    with start_server(FOREKNOW_EXECUTABLE, "serve", "--model", model) as server:
        for concurrency, statement_count in ((1, 64), (16, 256)):
            bodies = [{"statement": statement} for statement in take_statements(statement_count)]
            throughputs[f"HTTP, {format_client_count(concurrency)}"] = server.measure_throughput(
                "/verify", bodies, concurrency
            )
    statement_path = directory / "statements.json"
    for statement_count in (100, 1000):
        statement_path.write_text(json.dumps(take_statements(statement_count)))
        usage = measure_command("verify", "--model", model, "--file", statement_path)
        throughputs[f"File of {statement_count:,} statements, with start-up"] = statement_count / usage.seconds
    for name, throughput in throughputs.items():
        run_results.add_cell("verify", name, to_measurement(throughput, "/s", baseline_throughput))


def measure_questions_command(names: list[str], fact_count: int, directory: Path) -> ResourceUsage:
    """Run `foreknow questions` on `fact_count` synthetic facts, four for each subject. A subject joins two `names`."""
    subjects = (f"{names[index % len(names)]} {names[index // 7 % len(names)]}" for index in range(fact_count // 4))
    facts = ((subject, relation, subject[::-1]) for subject in subjects for relation in "abcd")
    facts_path = directory / "facts.csv"
    with facts_path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("subject", "relation", "answer"), *facts])
    return measure_command("questions", facts_path, "--out", directory / "questions.jsonl")


def measure_questions_scaling(names: list[str], directory: Path, run_results: RunResults) -> None:
    """Measure the time and memory of `foreknow questions` on 100,000 facts, relative to 10,000."""
    small_usage = measure_questions_command(names, 10_000, directory)
    large_usage = measure_questions_command(names, 100_000, directory)
    time_cell = to_measurement(large_usage.seconds, " s", small_usage.seconds)
    memory_cell = to_measurement(large_usage.peak_rss_mb, " MB", small_usage.peak_rss_mb)
    run_results.add_cell("questions", "Time", time_cell, "Value")
    run_results.add_cell("questions", "Peak memory", memory_cell, "Value")


def main(model: str, question_file: Path, statement_file: Path, save: SaveOption = False) -> None:
    """Measure the signal probes, `verify` and `foreknow questions`."""
    questions, statements = read_questions(question_file), read_statements(statement_file)
    subject_names = sorted({question.subject for question in questions if question.subject})
    take_questions = create_text_sampler([question.text for question in questions])
    take_statements = create_text_sampler([statement.text for statement in statements])
    questions_results = RunResults("probe_kind_speed", "`foreknow questions`")
    model_results = RunResults("probe_kind_speed", get_model_label(model))
    with tempfile.TemporaryDirectory() as directory:
        measure_questions_scaling(subject_names, Path(directory), questions_results)
        measure_signal_overhead(model, take_questions, model_results)
        measure_verify_throughput(model, take_statements, Path(directory), model_results)
    report_results(model_results, save=save)
    report_results(questions_results, save=save)


if __name__ == "__main__":
    typer.run(main)
