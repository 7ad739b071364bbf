"""Compares the throughput of one and two single-core Ray replicas, and of the server without Ray.

python -m benchmarks.speed.replicas QUESTION_FILE [--model MODEL] [--rows N] [--save]
"""

import os
import random
from pathlib import Path
from statistics import harmonic_mean

import typer

from benchmarks.harness.local_ray import start_local_ray_cluster
from benchmarks.harness.results import (
    RunResults,
    SaveOption,
    get_model_label,
    print_detail,
    report_results,
    to_measurement,
)
from benchmarks.harness.servers import FOREKNOW_EXECUTABLE, start_server
from foreknow.config import DEFAULT_MODEL
from foreknow_training.workflows.data_sources import load_dataset

_ROUND_COUNT = 4
_CONCURRENCY = 64
_SERVE_OPTIONS = {
    "One single-core replica": ["--workers", 1, "--worker-cores", 1],
    "Two single-core replicas": ["--workers", 2, "--worker-cores", 1],
    "One process on all cores, without Ray": [],
}


def main(question_file: Path, model: str = DEFAULT_MODEL, rows: int = 300, save: SaveOption = False) -> None:
    """Measure the configurations in alternation, with --rows questions per round."""
    questions = random.Random(0).sample(load_dataset([question_file]).questions, rows + _CONCURRENCY)
    bodies = [{"question": question.text} for question in questions]
    timed_bodies, warmup_bodies = bodies[:rows], bodies[rows:]
    # Path -> configuration -> requests per second in each round.
    throughputs = {path: {name: list[float]() for name in _SERVE_OPTIONS} for path in ("/score", "/generate")}
    with start_local_ray_cluster(2) as client_environment:
        os.environ.update(client_environment)
        for _ in range(_ROUND_COUNT):
            for name, options in _SERVE_OPTIONS.items():
                with start_server(FOREKNOW_EXECUTABLE, "serve", "--model", model, *options) as server:
                    server.measure_throughput("/generate", warmup_bodies, _CONCURRENCY)
                    for path, samples_by_name in throughputs.items():
                        samples_by_name[name].append(server.measure_throughput(path, timed_bodies, _CONCURRENCY))
    run_results = RunResults("ray_speed", get_model_label(model))
    for path, samples_by_name in throughputs.items():
        baseline_throughput = harmonic_mean(samples_by_name["One single-core replica"])
        for name, samples in samples_by_name.items():
            print_detail(f"{path}, {name}, by round", ", ".join(f"{sample:.1f}" for sample in samples))
            cell = to_measurement(harmonic_mean(samples), "/s", baseline_throughput)
            run_results.add_cell("throughput", name, cell, f"{run_results.run_name}, `{path}`")
    report_results(run_results, save=save)


if __name__ == "__main__":
    typer.run(main)
