"""Compares the throughput of the lookup route with llama.cpp's server on the same weights.

python -m benchmarks.speed.routes DATA LLAMA_SERVER GGUF [--model MODEL] [--save]
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path

import typer

from benchmarks.baselines.bm25 import search_without_cutoff
from benchmarks.baselines.peers import start_llama_server
from benchmarks.harness.results import (
    RunResults,
    SaveOption,
    get_model_label,
    report_results,
    to_measurement,
)
from benchmarks.harness.servers import CHAT_COMPLETIONS_PATH, FOREKNOW_EXECUTABLE, ServerProcess, start_server
from benchmarks.harness.timing import ThroughputFunction, compare_throughput, measure_seconds
from benchmarks.speed.http import measure_question_throughput
from benchmarks.workloads.retrieval import create_temporary_corpus, load_real_dataset
from foreknow import Client
from foreknow.config import DEFAULT_MODEL
from foreknow.prompts.passage_prompts import PASSAGE_PROMPT, format_passage_question
from foreknow.protocol.schemas import Source
from foreknow.retrieval.corpus import CorpusRetriever

_SAMPLING_FIELDS = {"max_tokens": 32, "temperature": 0}
_LLAMA_SLOT_COUNTS = (4, 16)
_CONTEXT_TOKENS_PER_SLOT = 1280
_CONCURRENCY = 16


def measure_client_throughput(server: ServerProcess, questions: Sequence[str], concurrency: int) -> float:
    """Return the requests per second of `Client.generate`."""
    with Client(f"http://127.0.0.1:{server.port}") as client, ThreadPoolExecutor(concurrency) as executor:
        return len(questions) / measure_seconds(lambda: list(executor.map(client.generate, questions)))


def measure_rag_throughput(
    retriever: CorpusRetriever, server: ServerProcess, questions: Sequence[str], concurrency: int
) -> float:
    """Return the requests per second of standard RAG: the top three passages in every prompt. Search is not timed."""
    passages = search_without_cutoff(retriever, questions, 3)

    def build_messages(question: str) -> list[dict[str, str]]:
        context = "\n".join(passage.text for passage in passages[question])
        return [
            {"role": "system", "content": PASSAGE_PROMPT.system},
            {"role": "user", "content": format_passage_question(Source(text=context), question)},
        ]

    bodies = [{"messages": build_messages(question), **_SAMPLING_FIELDS} for question in questions]
    return server.measure_throughput(CHAT_COMPLETIONS_PATH, bodies, concurrency)


def main(
    data_directory: Path,
    llama_server: Path,
    gguf: Path,
    model: str = DEFAULT_MODEL,
    rows: int = 32,
    save: SaveOption = False,
) -> None:
    """Measure the throughput and its ratio to llama.cpp's best. --rows is the questions per round."""
    dataset = load_real_dataset(data_directory)
    unused_questions = iter(dataset.questions)
    run_results = RunResults("route_speed", get_model_label(model))

    def take_questions(count: int) -> list[str]:
        return [question.text for question in islice(unused_questions, count)]

    with ExitStack() as stack:
        corpus_path = stack.enter_context(create_temporary_corpus(dataset.passages))
        retriever = stack.enter_context(closing(CorpusRetriever(corpus_path)))
        command = FOREKNOW_EXECUTABLE, "serve", "--model", model, "--lookup", corpus_path
        foreknow_server = stack.enter_context(start_server(*command))
        foreknow_systems: dict[str, ThroughputFunction] = {
            "HTTP": partial(measure_question_throughput, foreknow_server, "/generate", {}),
            "`Client`": partial(measure_client_throughput, foreknow_server),
        }
        baselines: dict[str, ThroughputFunction] = {}
        for slot_count in _LLAMA_SLOT_COUNTS:
            server = stack.enter_context(start_llama_server(llama_server, gguf, slot_count, _CONTEXT_TOKENS_PER_SLOT))
            baselines[f"llama.cpp, {slot_count} slots"] = partial(measure_rag_throughput, retriever, server.process)
        systems = {**foreknow_systems, **baselines}
        for measure_throughput in systems.values():  # warm-up
            measure_throughput(take_questions(_CONCURRENCY), _CONCURRENCY)
        throughputs = compare_throughput(systems, partial(take_questions, rows), _CONCURRENCY)
    baseline_throughput = max(throughputs[name] for name in baselines)
    for name in foreknow_systems:
        run_results.add_cell("lookup", name, to_measurement(throughputs[name], "/s", baseline_throughput))
    report_results(run_results, save=save)


if __name__ == "__main__":
    typer.run(main)
