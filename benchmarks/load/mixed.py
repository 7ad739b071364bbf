"""Measures the latency of short requests while the server handles long and oversized chats.

python -m benchmarks.load.mixed PASSAGE_FILE [--model MODEL] [--save]
"""

import asyncio
import json
from collections.abc import Sequence
from itertools import count, cycle, islice
from pathlib import Path
from statistics import median

import typer
import uvloop

from benchmarks.harness.raw_http import Response, count_statuses, send_request
from benchmarks.harness.results import (
    RunResults,
    SaveOption,
    get_model_label,
    print_detail,
    report_results,
    to_measurement,
)
from benchmarks.harness.servers import CHAT_COMPLETIONS_PATH, FOREKNOW_EXECUTABLE, start_server
from foreknow.config import DEFAULT_MODEL
from foreknow.datafiles.tables.reader import TableReader
from foreknow.loading import open_checkpoint

_SHORT_SCORE_BODY = {"question": "What is the capital of France?"}
_OVERSIZED_CHARACTER_COUNT = 320_000
_chat_ids = count()


def build_chat_body(document: str, **fields: object) -> bytes:
    """Build a chat request about `document` with `max_tokens=1`, so that its latency is that of the prefill.

    A unique ID starts each system prompt, so that no two chats share a cached prefix.
    """
    messages = [
        {"role": "system", "content": f"Document {next(_chat_ids)}: {document}"},
        {"role": "user", "content": "Summarize the document."},
    ]
    return json.dumps({"messages": messages, "on_unsure": "answer", "max_tokens": 1} | fields).encode()


async def poll_path(
    port: int, path: str, body: object, interval_seconds: float, until: asyncio.Future[list[Response]]
) -> list[Response]:
    """Send the same request repeatedly until `until` is done."""
    responses = []
    while not until.done():
        await asyncio.sleep(interval_seconds)
        responses.append(await send_request(port, path, body))
    return responses


def format_statuses(responses: Sequence[Response]) -> str:
    """Return the status of `responses`, or each status with its count if they differ."""
    status_counts = count_statuses(responses)
    if len(status_counts) == 1:
        return str(responses[0].status)
    return ", ".join(f"{status} ({chat_count} chats)" for status, chat_count in sorted(status_counts.items()))


async def measure_burst(
    port: int, name: str, bodies: Sequence[bytes], single_chat_seconds: float, run_results: RunResults
) -> None:
    """Send the chats in `bodies` concurrently, and record the latencies of `/score` and `/health` while they run."""
    burst = asyncio.gather(*(send_request(port, CHAT_COMPLETIONS_PATH, body) for body in bodies))
    score_responses, health_responses = await asyncio.gather(
        poll_path(port, "/score", _SHORT_SCORE_BODY, 0.1, burst), poll_path(port, "/health", None, 0.02, burst)
    )
    chat_responses = await burst
    score_latencies = [response.latency for response in score_responses]
    print_detail(f"{name}: /score statuses", str(count_statuses(score_responses)))
    print_detail(f"{name}: median /score latency", to_measurement(median(score_latencies), " s"))
    cells = {
        "Chat statuses": format_statuses(chat_responses),
        "Maximum chat latency": to_measurement(max(response.latency for response in chat_responses), " s"),
        "Maximum `/score` latency": to_measurement(max(score_latencies), " s", single_chat_seconds),
        "Maximum `/health` latency": to_measurement(
            1000 * max(response.latency for response in health_responses), " ms"
        ),
    }
    for column, cell in cells.items():
        run_results.add_cell("bursts", name, cell, column)


async def measure_fairness(port: int, document: str, run_results: RunResults) -> float:
    """Measure a burst of admitted chats about `document`, and return the latency of one such chat on an idle server."""
    single_chat_seconds = (await send_request(port, CHAT_COMPLETIONS_PATH, build_chat_body(document))).latency
    cell = to_measurement(single_chat_seconds, " s")
    run_results.add_cell("bursts", "1 of 3,000 tokens, on an idle server", cell, "Maximum chat latency")
    bodies = [build_chat_body(document) for _ in range(3)]
    await measure_burst(
        port, "3 of 3,000 tokens, with `--max-wait-seconds 600`", bodies, single_chat_seconds, run_results
    )
    return single_chat_seconds


async def measure_rejections(
    port: int, document: str, prose: str, single_chat_seconds: float, run_results: RunResults
) -> None:
    """Measure bursts that exceed the queue limit, and bursts that exceed the prompt limit."""
    bodies = [build_chat_body(document) for _ in range(12)]
    await measure_burst(port, "12 of 3,700 tokens", bodies, single_chat_seconds, run_results)
    story_messages = [{"role": "user", "content": "Write a very long story."}]
    story_body = build_chat_body("", messages=story_messages, max_tokens=2000, stream=True)
    stream_task = asyncio.ensure_future(send_request(port, CHAT_COMPLETIONS_PATH, story_body))
    # Dashes form the longest tokens, so counting tokens up to the limit takes longest on them.
    for text_type, text in (("prose", prose), ("dashes", "-")):
        oversized_document = "".join(islice(cycle(text), _OVERSIZED_CHARACTER_COUNT))
        for chat_count in (6, 60):
            bodies = [build_chat_body(oversized_document) for _ in range(chat_count)]
            name = f"{chat_count} oversized, of {text_type}"
            await measure_burst(port, name, bodies, single_chat_seconds, run_results)
    stream_task.cancel()


def main(passage_file: Path, model: str = DEFAULT_MODEL, save: SaveOption = False) -> None:
    """Measure short requests during bursts of long chats, whose documents come from PASSAGE_FILE."""
    prose = "\n".join(record.values["text"] for record in TableReader(passage_file, "text", ()).read_records())
    tokenizer = open_checkpoint(model).tokenizer
    token_ids = tokenizer.encode_answer(prose[:40_000])
    documents = {token_count: tokenizer.decode_answer(token_ids[:token_count]) for token_count in (3000, 3700)}
    run_results = RunResults("mixed_load", get_model_label(model))
    # The higher --max-wait-seconds admits all three chats on any machine.
    with start_server(FOREKNOW_EXECUTABLE, "serve", "--model", model, "--max-wait-seconds", 600) as server:
        single_chat_seconds = uvloop.run(measure_fairness(server.port, documents[3000], run_results))
    with start_server(FOREKNOW_EXECUTABLE, "serve", "--model", model) as server:
        uvloop.run(measure_rejections(server.port, documents[3700], prose, single_chat_seconds, run_results))
    report_results(run_results, save=save)


if __name__ == "__main__":
    typer.run(main)
