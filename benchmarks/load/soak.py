"""Sends mixed traffic with failing lookups, client disconnects and failing batches, and checks that no request is lost.

python -m benchmarks.load.soak DATA [--model MODEL] [--minutes N] [--save]
"""

import asyncio
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import typer

from benchmarks.harness.raw_http import fetch_metric, send_request
from benchmarks.harness.results import (
    RunResults,
    SaveOption,
    get_model_label,
    print_detail,
    report_results,
    to_measurement,
)
from benchmarks.harness.servers import CHAT_COMPLETIONS_PATH, ServerProcess, start_server
from benchmarks.workloads.retrieval import create_temporary_corpus, load_real_dataset
from foreknow.config import DEFAULT_MODEL
from foreknow.retrieval.corpus import CorpusRetriever

_CONCURRENCY = 16
_DISCONNECT_PROBABILITY = 0.1
_LOOKUP_FAULT_PROBABILITY = 0.3
_LOOKUP_FAULTS = ("server_error", "truncated_body", "timeout", "connection_closed")
_REQUEST_TIMEOUT_SECONDS = 120  # after which a request counts as lost
_PROGRESS_REPORT_COUNT = 10
_WARMUP_REPORT_COUNT = 4  # memory grows until the caches are full, so it is compared only after these
_rng = random.Random(0)


class SoakRequest(NamedTuple):
    path: str
    body: dict[str, object]
    completion_marker: bytes  # occurs only in a complete response


async def handle_lookup(retriever: CorpusRetriever, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Serve one request as an HTTP retriever, and inject a fault with `_LOOKUP_FAULT_PROBABILITY`."""
    with closing(writer), suppress(ConnectionError, EOFError):
        request_head = await reader.readuntil(b"\r\n\r\n")
        content_length = int(request_head.lower().partition(b"content-length: ")[2].split()[0])
        query = json.loads(await reader.readexactly(content_length))["query"]
        status = 200
        body = json.dumps({"passages": [passage.model_dump() for passage in retriever.search_sync(query, 3)]})
        fault = _rng.choice(_LOOKUP_FAULTS) if _rng.random() < _LOOKUP_FAULT_PROBABILITY else None
        match fault:
            case "server_error":
                status = 500
            case "truncated_body":
                body = body[:-5]
            case "timeout":
                await reader.read()
                return
            case "connection_closed":
                return
        writer.write(f"HTTP/1.1 {status} -\r\nConnection: close\r\n\r\n{body}".encode())
        await writer.drain()


def sample_request(questions: Sequence[str]) -> SoakRequest:
    """Return a random request to one of the four inference endpoints."""
    question = _rng.choice(questions)
    stream = _rng.random() < 0.5
    system_prompt = f"You are guide {_rng.randrange(50)} of a quiz app."
    chat_body: dict[str, object] = {
        "messages": [{"role": "system", "content": system_prompt}, {"role": "user", "content": question}],
        "stream": stream,
        "max_tokens": 48,
        "on_unsure": _rng.choice(["answer", "lookup"]),
    }
    requests = [
        SoakRequest("/score", {"questions": _rng.sample(questions, 4)}, b'"results"'),
        SoakRequest("/verify", {"statement": question}, b'"verdict"'),
        SoakRequest("/generate", {"question": question, "stream": stream}, b'"usage"'),
        SoakRequest(CHAT_COMPLETIONS_PATH, chat_body, b"[DONE]" if stream else b'"usage"'),
    ]
    return _rng.choice(requests)


async def send_and_classify(port: int, request: SoakRequest) -> str:
    """Send `request`, disconnecting early with `_DISCONNECT_PROBABILITY`, and return the name of its outcome."""
    should_disconnect = _rng.random() < _DISCONNECT_PROBABILITY
    try:
        async with asyncio.timeout(_rng.random() if should_disconnect else _REQUEST_TIMEOUT_SECONDS):
            response = await send_request(port, request.path, request.body)
    except TimeoutError:
        return "disconnected" if should_disconnect else "lost"
    except ConnectionError, EOFError:
        return "lost"
    if b'"error"' in response.body and b"OutOfMemoryError" in response.body:
        return "batch error reported"
    return "completed" if request.completion_marker in response.body else "lost"


async def run_client(server: ServerProcess, questions: Sequence[str], end_time: float, outcomes: Counter[str]) -> None:
    """Send random requests sequentially until `end_time`, and count each one in `outcomes`."""
    while time.monotonic() < end_time:
        outcome = await send_and_classify(server.port, sample_request(questions))
        outcomes[outcome] += 1


def add_outcome_cells(
    run_results: RunResults,
    minutes: float,
    outcomes: Counter[str],
    failed_lookup_count: int,
    rss_samples_mb: Sequence[float],
) -> None:
    steady_rss_mb = rss_samples_mb[_WARMUP_REPORT_COUNT - 1 :]
    for label, value, unit in (
        ("Duration in minutes", minutes, ""),
        ("Requests", outcomes.total(), ""),
        ("Lost requests", outcomes["lost"], ""),
        ("Client disconnects", outcomes["disconnected"], ""),
        ("Failed lookups", failed_lookup_count, ""),
        ("Requests that got the error of a failed batch", outcomes["batch error reported"], ""),
        (
            f"Resident memory after {_WARMUP_REPORT_COUNT / _PROGRESS_REPORT_COUNT:.0%} of the run",
            steady_rss_mb[0],
            " MB",
        ),
        ("Minimum resident memory from then on", min(steady_rss_mb), " MB"),
        ("Maximum resident memory from then on", max(steady_rss_mb), " MB"),
    ):
        run_results.add_cell("soak", label, to_measurement(value, unit))


async def run_soak_test(
    retriever: CorpusRetriever, questions: Sequence[str], model: str, minutes: float, run_results: RunResults
) -> bool:
    """Return whether no request was lost, the queue drained and the server is still healthy."""
    async with await asyncio.start_server(partial(handle_lookup, retriever), "127.0.0.1", 0) as lookup_server:
        lookup_url = f"http://127.0.0.1:{lookup_server.sockets[0].getsockname()[1]}"
        with start_server(sys.executable, "-m", "benchmarks.harness.fault_injection", model, lookup_url) as server:
            outcomes = Counter[str]()
            end_time = time.monotonic() + 60 * minutes
            clients = asyncio.gather(*(run_client(server, questions, end_time, outcomes) for _ in range(_CONCURRENCY)))
            rss_samples_mb = []
            for report_number in range(1, _PROGRESS_REPORT_COUNT + 1):
                await asyncio.sleep(60 * minutes / _PROGRESS_REPORT_COUNT)
                rss_samples_mb.append(server.read_rss_mb())
                open_file_count = await fetch_metric(server.port, "process_open_fds")
                print(
                    f"minute {report_number * minutes / _PROGRESS_REPORT_COUNT:g}: {outcomes.total()} requests, "
                    f"{rss_samples_mb[-1]:.0f} MB, {open_file_count:.0f} open files",
                    flush=True,
                )
            await clients
            await asyncio.sleep(1)
            queue_depth = await fetch_metric(server.port, "foreknow_queue_depth")
            failed_lookup_count = await fetch_metric(server.port, "foreknow_attempts_total", outcome="failed")
            print_detail("Final queue depth", to_measurement(int(queue_depth)))
            add_outcome_cells(run_results, minutes, outcomes, int(failed_lookup_count), rss_samples_mb)
            return not outcomes["lost"] and not queue_depth and server.is_ready()


def main(data_directory: Path, model: str = DEFAULT_MODEL, minutes: float = 30, save: SaveOption = False) -> None:
    """Run the soak test. The exit code is 1 if a request is lost, the queue does not drain or the server fails."""
    dataset = load_real_dataset(data_directory)
    questions = [question.text for question in dataset.questions]
    run_results = RunResults("soak", get_model_label(model))
    with create_temporary_corpus(dataset.passages) as corpus_path, closing(CorpusRetriever(corpus_path)) as retriever:
        passed = asyncio.run(run_soak_test(retriever, questions, model, minutes, run_results))
    report_results(run_results, save=save)
    raise typer.Exit(0 if passed else 1)


if __name__ == "__main__":
    typer.run(main)
