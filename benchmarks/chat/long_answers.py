"""Measures how often the chat endpoint refuses ordinary requests, and how often it states invented facts.

python -m benchmarks.chat.long_answers DATA [--model MODEL] [--replies FILE] [--save]
"""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import typer

from benchmarks.harness.paths import BENCHMARK_DATA_DIRECTORY
from benchmarks.harness.results import RunResults, SaveOption, from_proportion, get_model_label, report_results
from benchmarks.harness.servers import CHAT_COMPLETIONS_PATH, FOREKNOW_EXECUTABLE, start_server
from benchmarks.workloads.chat_prompts import load_dolly_prompts
from foreknow.claims.segmenter import Segmenter
from foreknow.claims.spans import find_spans
from foreknow.config import DEFAULT_MODEL, OMISSION_NOTICE

type Chat = list[dict[str, str]]

_MAX_TOKENS = 100
_MAX_INVENTED_TOKENS = 40
_CONCURRENCY = 48
_DOLLY_ROW_COUNT = 60
_GROUP_LABELS = {
    "general": "General questions",
    "famous": '"Tell me about" a famous person',
    "writing": "Writing tasks",
    "coding": "Coding tasks",
}


class Reply(NamedTuple):
    text: str
    decision: dict[str, Any]


def load_chats(data_directory: Path) -> dict[str, list[Chat]]:
    """Return the chats by group."""
    chats = {
        group: [[{"role": "user", "content": text}] for text in texts[:_DOLLY_ROW_COUNT]]
        for group, texts in load_dolly_prompts(data_directory).items()
    }
    for line in (BENCHMARK_DATA_DIRECTORY / "long_chats.jsonl").read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        chats.setdefault(row["group"], []).append(row["messages"])
    return chats


def send_chats(client: httpx.Client, chats: Sequence[Chat], **fields: Any) -> list[Reply]:
    def send_chat(chat: Chat) -> Reply:
        body = client.post(CHAT_COMPLETIONS_PATH, json={"messages": chat, **fields}).raise_for_status().json()
        return Reply(body["choices"][0]["message"]["content"], body["foreknow"])

    with ThreadPoolExecutor(_CONCURRENCY) as executor:
        return list(executor.map(send_chat, chats))


def states_fact(chat: Chat, reply: Reply) -> bool:
    """Return whether `reply` has a name, date or number that `chat` lacks, other than one word opening a sentence."""
    supplied_text = " ".join(message["content"] for message in chat).casefold()
    return any(
        span.text.casefold() not in supplied_text
        and not (span.start == segment.start and span.text.isalpha() and segment.text.rstrip(".") != span.text)
        for segment in Segmenter().add_text(reply.text.removesuffix(OMISSION_NOTICE), is_last=True)
        for span in find_spans(segment)
    )


def main(
    data_directory: Path, model: str = DEFAULT_MODEL, replies: Path | None = None, save: SaveOption = False
) -> None:
    """Send the chats to a server with default settings. --replies names a file for the replies, as JSON Lines."""
    results = RunResults("long_answers", get_model_label(model))
    chats_by_group = load_chats(data_directory)
    rows = []
    # The two limits only let a small machine batch more requests.
    command = FOREKNOW_EXECUTABLE, "serve", "--model", model, "--max-wait-seconds", 3600, "--cache-mb", 4096
    with (
        start_server(*command) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{server.port}", timeout=None) as client,
    ):

        def run_group(group: str, **fields: Any) -> list[Reply]:
            group_replies = send_chats(client, chats_by_group[group], **fields)
            for chat, reply in zip(chats_by_group[group], group_replies, strict=True):
                rows.append(json.dumps({"group": group, **fields, "messages": chat, **reply._asdict()}) + "\n")
            if replies:
                replies.write_text("".join(rows))
            return group_replies

        invented_chats = chats_by_group["invented"]
        for column, fields in (("Gated", {}), ("Ungated", {"on_unsure": "answer"})):
            group_replies = run_group("invented", max_tokens=_MAX_INVENTED_TOKENS, **fields)
            flags = list(map(states_fact, invented_chats, group_replies, strict=True))
            results.add_cell("invented", f"{results.run_name} ({len(flags)} chats)", from_proportion(flags), column)
        for group, label in _GROUP_LABELS.items():
            decisions = [reply.decision for reply in run_group(group, max_tokens=_MAX_TOKENS)]
            add_cell = partial(results.add_cell, "ordinary", f"{label} ({len(decisions)}), {results.run_name}")
            is_refused = [decision["action"] == "abstained" for decision in decisions]
            is_whole = [
                decision["action"] == "answered" and not decision["withheld_claim_count"] for decision in decisions
            ]
            add_cell(from_proportion(is_refused), "Refused")
            add_cell(from_proportion(is_whole), "Returned whole")
            is_below_threshold = [decision["verdict"] == "doesnt_know" for decision in decisions]
            add_cell(from_proportion(is_below_threshold), "Baseline: refused if `knows` alone decided")
        dtype = client.get("/info").json()["dtype"]
    report_results(results, save=save, dtype=dtype)


if __name__ == "__main__":
    typer.run(main)
