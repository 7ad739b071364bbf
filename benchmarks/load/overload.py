"""Measures the server under requests that exceed each size limit, and under ten times its capacity.

python -m benchmarks.load.overload QUESTION_FILE [--model MODEL] [--seconds N] [--save]
"""

import asyncio
import gc
import json
import os
import random
import time
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from statistics import mean, quantiles

import typer
import uvloop

from benchmarks.harness.raw_http import IdleConnection, Response, count_statuses, send_request
from benchmarks.harness.results import (
    RunResults,
    SaveOption,
    describe_hardware,
    get_model_label,
    print_detail,
    report_results,
    to_measurement,
    to_percent,
)
from benchmarks.harness.servers import CHAT_COMPLETIONS_PATH, FOREKNOW_EXECUTABLE, ServerProcess, start_server
from foreknow.config import DEFAULT_MODEL, Limits
from foreknow_training.workflows.data_sources import load_dataset

_OVERSIZED_CONCURRENCY = 100
_OVERLOAD_FACTOR = 10
_CALIBRATION_CONCURRENCY = 128  # of the closed-loop run that determines the offered load
_ROUND_COUNT = 5
_WARMUP_SECONDS = 5


def generate_oversized_requests() -> Iterator[tuple[str, str, object]]:
    """Yield the description, path and body of requests that each exceed a limit."""
    max_text_bytes = Limits.max_body_bytes - 1000
    overlong_question = "why " * (Limits.max_prompt_tokens + 1)
    message = {"role": "user", "content": "a"}
    multipart_message = {"role": "user", "content": [{"type": "text", "text": "a"}] * 60_000}
    yield "a body of 3 MB", "/score", {"question": "a" * 3_000_000}
    yield "a question of 2 MB", "/generate", {"question": "why " * (max_text_bytes // 4)}
    yield "one word of 2 MB", "/generate", {"question": "a" * max_text_bytes}
    yield "a question of 300 kB", "/generate", {"question": "why " * 75_000}
    yield "a question just over max_prompt_tokens", "/generate", {"question": overlong_question}
    yield "400,000 questions", "/score", {"questions": ["a"] * 400_000}
    yield "one overlong question among 256", "/score", {"questions": ["why " * 1900] * 255 + [overlong_question]}
    yield "100,000 unknown fields", "/score", {"question": "a"} | {f"f{index}": 1 for index in range(100_000)}
    yield "50,000 messages", CHAT_COMPLETIONS_PATH, {"messages": [message] * 50_000}
    yield "2,500 messages", CHAT_COMPLETIONS_PATH, {"messages": [message] * 2_500}
    yield "60,000 content parts", CHAT_COMPLETIONS_PATH, {"messages": [multipart_message]}
    yield "max_tokens of one billion", "/generate", {"question": "Who?", "max_tokens": 10**9}


async def measure_oversized_requests(server: ServerProcess, run_results: RunResults) -> None:
    """Measure the latency and memory cost of each oversized request, sent alone and concurrently."""
    initial_rss_mb = server.read_rss_mb()
    server.reset_peak_rss()  # excludes the peak from loading the model
    max_rejection_seconds = max_health_seconds = 0.0
    for description, path, body in generate_oversized_requests():
        payload = json.dumps(body).encode()
        single_response = await send_request(server.port, path, payload)
        burst = asyncio.gather(*(send_request(server.port, path, payload) for _ in range(_OVERSIZED_CONCURRENCY)))
        health_latencies = await measure_health_latencies(server, burst)
        print_detail(
            description,
            f"{single_response.status} in {single_response.latency:.3f} s; "
            f"concurrency {_OVERSIZED_CONCURRENCY}: statuses {count_statuses(await burst)}, "
            f"/health max {max(health_latencies):.3f} s",
        )
        max_rejection_seconds = max(max_rejection_seconds, single_response.latency)
        max_health_seconds = max(max_health_seconds, *health_latencies)
    for label, value, unit in (
        ("Time to reject one request", max_rejection_seconds, " s"),
        ("`/health` latency during the burst", max_health_seconds, " s"),
        ("Increase in peak memory", server.read_peak_rss_mb() - initial_rss_mb, " MB"),
    ):
        run_results.add_cell("oversized", label, to_measurement(value, unit))


async def measure_health_latencies(server: ServerProcess, until: asyncio.Future[list[Response]]) -> list[float]:
    """Poll `/health` until `until` is done. A failed check counts as infinite latency."""
    latencies = []
    while not until.done():
        response = await send_request(server.port, "/health")
        latencies.append(response.latency if response.status == 200 else float("inf"))
        await asyncio.sleep(0.1)
    return latencies


async def send_poisson_load(
    server: ServerProcess, path: str, questions: Iterator[str], request_rate: float, duration_seconds: float
) -> list[Response]:
    """Send an open-loop load: Poisson arrivals at `request_rate` per second, regardless of earlier responses."""
    rng = random.Random(0)
    connection_pool: list[IdleConnection] = []
    tasks = []
    arrival_time = time.monotonic()
    end_time = arrival_time + duration_seconds
    while (arrival_time := arrival_time + rng.expovariate(request_rate)) < end_time:
        await asyncio.sleep(arrival_time - time.monotonic())
        body = {"question": next(questions)}
        tasks.append(asyncio.ensure_future(send_request(server.port, path, body, connection_pool)))
    responses = await asyncio.gather(*tasks)
    for connection in connection_pool:
        connection.writer.close()
    return responses


async def measure_overload(
    server: ServerProcess, path: str, texts: Sequence[str], duration_seconds: float, run_results: RunResults
) -> None:
    """Measure the goodput of `path` under overload, relative to its capacity.

    Each round ends with a full queue. Capacity is the rate at which that queue drains, with no requests to reject.
    """
    questions = cycle(texts)
    calibration_bodies = [{"question": question} for question in islice(questions, 2 * _CALIBRATION_CONCURRENCY)]
    request_rate = _OVERLOAD_FACTOR * server.measure_throughput(path, calibration_bodies, _CALIBRATION_CONCURRENCY)
    round_seconds = _WARMUP_SECONDS + duration_seconds
    responses: list[Response] = []
    health_latencies: list[float] = []
    goodputs, capacities = [], []
    for _ in range(_ROUND_COUNT):
        load_end_time = time.monotonic() + round_seconds
        load_task = asyncio.ensure_future(send_poisson_load(server, path, questions, request_rate, round_seconds))
        health_latencies += await measure_health_latencies(server, load_task)
        round_responses = await load_task
        responses += round_responses
        # Completion times relative to the last arrival: negative under load, positive while the queue drains.
        offsets = [response.end_time - load_end_time for response in round_responses if response.status == 200]
        goodputs.append(sum(-duration_seconds <= offset < 0 for offset in offsets) / duration_seconds)
        capacities.append(sum(offset >= 0 for offset in offsets) / max(offsets))
    ratios = [goodput / capacity for goodput, capacity in zip(goodputs, capacities, strict=True)]
    rejection_latencies = [response.latency for response in responses if response.status == 429]
    cells = {
        "Capacity": to_measurement(mean(capacities), "/s"),
        "Offered load": to_measurement(request_rate, "/s"),
        "Goodput": to_measurement(mean(goodputs), "/s"),
        "Goodput as a fraction of capacity": to_percent(mean(goodputs) / mean(capacities)),
        "The same in the worst round": to_percent(min(ratios)),
        "The same in the best round": to_percent(max(ratios)),
        "Response statuses": ", ".join(map(str, sorted(count_statuses(responses)))),
        "Maximum latency of a 429": to_measurement(max(rejection_latencies), " s") if rejection_latencies else "no 429",
        "`/health` latency, 99th percentile": to_measurement(1000 * quantiles(health_latencies, n=100)[-1], " ms"),
        "`/health` latency, maximum": to_measurement(1000 * max(health_latencies), " ms"),
    }
    for label, cell in cells.items():
        run_results.add_cell("overload", label, cell, f"{run_results.run_name}, `{path}`")


def main(question_file: Path, model: str = DEFAULT_MODEL, seconds: float = 25, save: SaveOption = False) -> None:
    """Send oversized requests, then overload the server for --seconds per round. --seconds 0 skips the overload."""
    texts = [question.text for question in load_dataset([question_file]).questions]
    random.Random(0).shuffle(texts)
    run_results = RunResults("overload", get_model_label(model))
    hardware = f"{describe_hardware()}; the load generator had one of the cores"
    gc.disable()  # A garbage collection in this process would be measured as server latency.
    # The load generator gets a dedicated core, as if it ran on another machine. The server inherits the other cores.
    client_core, *server_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, server_cores)
    with start_server(FOREKNOW_EXECUTABLE, "serve", "--model", model) as server:
        os.sched_setaffinity(0, [client_core])
        uvloop.run(measure_oversized_requests(server, run_results))
        if seconds:
            for path in ("/score", "/generate"):
                uvloop.run(measure_overload(server, path, texts, seconds, run_results))
    report_results(run_results, save=save, hardware=hardware)


if __name__ == "__main__":
    typer.run(main)
