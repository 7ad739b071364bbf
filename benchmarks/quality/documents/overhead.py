"""Measures what a corpus adds to the latency of chats that it does not concern.

python -m benchmarks.quality.documents.overhead CACHE [--model MODEL] [--save]
"""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np
import typer

from benchmarks.harness.results import (
    RunResults,
    SaveOption,
    from_estimate,
    get_model_label,
    print_detail,
    report_results,
    to_measurement,
)
from benchmarks.quality.lookup_service import ServiceFactory, generate_chat_reply
from benchmarks.workloads.document_sets import load_document_sets, open_set_retriever
from foreknow.config import DEFAULT_MODEL
from foreknow.core.messages import Message
from foreknow.service.gate_service import GateService
from foreknow_training.metrics.bootstrap import Bootstrap, to_estimate

_MAX_TOKENS = 32
_WARMUP_REQUEST = "What is the default timeout of a worker?"  # It reaches the reranker, and is not timed.
# Model-written: general facts, how-tos and small talk.
_UNRELATED_REQUESTS = (
    "What is the capital of Australia?",
    "Who wrote Pride and Prejudice?",
    "How many legs does a spider have?",
    "In which year did the Second World War end?",
    "What is the chemical symbol for gold?",
    "Which planet is closest to the sun?",
    "What language is spoken in Brazil?",
    "Who was the first mayor of Tromsø?",
    "What is the maximum depth of Lake Baikal?",
    "Who composed the music for the film Local Hero?",
    "How do I boil an egg?",
    "How do I reverse a list in Python?",
    "How can I get a wine stain out of a shirt?",
    "How do I undo my last git commit?",
    "How do I change a flat bicycle tire?",
    "how do i set a timer on my phone",
    "How should I ask my manager for a raise?",
    "How do I center a div with CSS?",
    "Hi there!",
    "Thanks, that was helpful.",
    "How are you today?",
    "Good night, see you tomorrow.",
    "Tell me a joke.",
    "Write a two-line poem about the sea.",
)


class TimedReply(NamedTuple):
    seconds: float
    answer: str | None


def measure_reply(service: GateService, request: str) -> TimedReply:
    start_time = perf_counter()
    result = generate_chat_reply(service, [Message("user", request)], _MAX_TOKENS)
    return TimedReply(perf_counter() - start_time, result.answer)


def compare_services(services: Sequence[GateService]) -> list[list[TimedReply]]:
    """Return the reply of each service to each request, one at a time. The order of the services alternates."""
    for service in services:
        measure_reply(service, _WARMUP_REQUEST)
    rows = []
    for index, request in enumerate(_UNRELATED_REQUESTS):
        step = -1 if index % 2 else 1
        rows.append([measure_reply(service, request) for service in services[::step]][::step])
        print_detail(request, ", ".join(f"{reply.seconds:.2f} s" for reply in rows[-1]))
    return rows


def main(
    cache_directory: Path, document_set: str = "gunicorn", model: str = DEFAULT_MODEL, save: SaveOption = False
) -> None:
    """Time the same chats without a lookup and with --document-set, the name of a development set."""
    document_sets = load_document_sets("dev")
    if document_set not in document_sets:
        raise typer.BadParameter(f"--document-set must be one of {', '.join(document_sets)}, not {document_set!r}")
    with (
        open_set_retriever(document_sets[document_set], cache_directory) as retriever,
        closing(ServiceFactory(model)) as factory,
    ):
        rows = compare_services([factory.base_service, factory.create_lookup_service(retriever)])
    plain_seconds, lookup_seconds = np.array([[reply.seconds for reply in row] for row in rows]).T
    bootstrap, mask = Bootstrap(np.arange(len(rows))), np.ones(len(rows), bool)
    ratios = bootstrap.compute_mean(lookup_seconds, mask) / bootstrap.compute_mean(plain_seconds, mask)
    run_results = RunResults("documents", f"{get_model_label(model)}, unrelated chats")
    for label, cell in {
        "Total time without a lookup": to_measurement(plain_seconds.sum(), " s"),
        "Total time with the corpus": to_measurement(lookup_seconds.sum(), " s"),
        "Added time": from_estimate(to_estimate(ratios - 1), "%"),
        "Replies that differ": f"{sum(plain.answer != lookup.answer for plain, lookup in rows)} of {len(rows)}",
    }.items():
        run_results.add_cell("overhead", label, cell, get_model_label(model))
    report_results(run_results, save=save)


if __name__ == "__main__":
    typer.run(main)
