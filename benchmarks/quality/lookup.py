"""Measures the accuracy of `/generate` with a lookup in real Wikipedia and web passages.

python -m benchmarks.quality.lookup DATA OUT [--model MODEL] [--scale FACTOR] [--save]

Replies are appended to files in OUT, and a later run reuses them, so use a new OUT after a change to foreknow.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Unpack

import numpy as np
import typer

from benchmarks.baselines.bm25 import search_without_cutoff
from benchmarks.harness.results import (
    RunResults,
    SaveOption,
    from_estimate,
    get_model_label,
    report_results,
    to_measurement,
)
from benchmarks.quality.lookup_service import ServiceFactory, generate_answer, generate_ungated_text
from benchmarks.quality.reply_cache import Reply, ReplyCache
from benchmarks.workloads.retrieval import (
    LONG_TAIL_DATASET,
    RetrievalDataset,
    create_temporary_corpus,
    load_real_dataset,
    select_test_questions,
)
from foreknow.config import DEFAULT_MAX_TOKENS, DEFAULT_MODEL
from foreknow.datafiles.questions import Question
from foreknow.loading import load_checkpoint_and_probes
from foreknow.prompts.passage_prompts import format_passage_question
from foreknow.protocol.schemas import GenerateOptions, Source
from foreknow.retrieval.corpus import CorpusRetriever
from foreknow.service.gate_service import GateService
from foreknow.text.passages import split_into_chunks
from foreknow_training.metrics.answer_matching import is_answer_correct
from foreknow_training.metrics.bootstrap import Bootstrap, to_estimate
from foreknow_training.metrics.types import BoolArray
from foreknow_training.model_selection.probe_dataset import hash_questions

# The maximum sample sizes at --scale 1.
_LONG_TAIL_COUNT = 60
_REMOVED_COUNT = 50
_GENERAL_COUNT = 40
_REMOVED_CANDIDATE_FACTOR = 1.5  # The "removed" sample takes only the questions that the probe rejects.


class FilteredRetriever(CorpusRetriever):
    """Omits from the results of a query the chunks whose text is in `excluded_texts[query]`.

    Attributes:
        excluded_texts: None to omit nothing. Otherwise it must have every query.
    """

    excluded_texts: Mapping[str, set[str]] | None = None

    async def search(self, query: str, top_k: int) -> list[Source]:
        excluded = set() if self.excluded_texts is None else self.excluded_texts[query]
        passages = await super().search(query, top_k + len(excluded))
        return [passage for passage in passages if passage.text not in excluded][:top_k]


class Answerer:
    """Answers questions in each of the benchmark's ways. The model loads only if a reply is not stored yet."""

    def __init__(
        self, factory: ServiceFactory, retriever: FilteredRetriever, open_cache: Callable[[str], ReplyCache]
    ) -> None:
        self._factory = factory
        self._retriever = retriever
        self._open_cache = open_cache

    @cached_property
    def _service(self) -> GateService:
        return self._factory.create_lookup_service(self._retriever)

    def answer_from_memory(self, questions: Sequence[Question]) -> list[Reply]:
        return self._collect_replies("memory", questions, partial(self._generate_reply, on_unsure="answer"))

    def answer_by_lookup(self, questions: Sequence[Question]) -> list[Reply]:
        return self._collect_replies("lookup", questions, partial(self._generate_reply, threshold=1))

    def answer_gated(self, questions: Sequence[Question]) -> list[Reply]:
        """Return the reply from memory where the probe accepts the question, and that of the lookup elsewhere."""
        pairs = zip(self.answer_from_memory(questions), self.answer_by_lookup(questions), strict=True)
        return [lookup_reply if is_rejected(memory_reply) else memory_reply for memory_reply, lookup_reply in pairs]

    def answer_from_first_passage(self, questions: Sequence[Question]) -> list[Reply]:
        passages = search_without_cutoff(self._retriever, (question.text for question in questions), 1)
        return self._collect_replies("first_passage", questions, lambda text: self._read_passage(passages[text], text))

    def answer_without_relevant_passages(self, questions: Sequence[Question], dataset: RetrievalDataset) -> list[Reply]:
        self._retriever.excluded_texts = {
            question.text: {
                chunk.text
                for passage in dataset.find_relevant_passages(question)
                for chunk in split_into_chunks(passage)
            }
            for question in questions
        }
        try:
            return self._collect_replies("removed", questions, partial(self._generate_reply, threshold=1))
        finally:
            self._retriever.excluded_texts = None

    def _collect_replies(
        self, variant: str, questions: Sequence[Question], generate_reply: Callable[[str], Reply]
    ) -> list[Reply]:
        replies = self._open_cache(variant)
        if missing_questions := replies.list_missing_questions(question.text for question in questions):
            print(f"Generating {len(missing_questions)} replies: {variant}", flush=True)
            replies.generate_replies(missing_questions, generate_reply, self._service.backend)
        return [replies[question.text] for question in questions]

    def _generate_reply(self, question: str, **options: Unpack[GenerateOptions]) -> Reply:
        return Reply.from_result(generate_answer(self._service, question, **options))

    def _read_passage(self, passages: list[Source], question: str) -> Reply:
        if not passages:
            return Reply(answer=None)
        prompt_builder = self._service.registry.passage_prompt_builder
        prompt = prompt_builder.encode_question(format_passage_question(passages[0], question))
        return Reply(answer=generate_ungated_text(self._service, prompt, DEFAULT_MAX_TOKENS), sources=passages)


def is_rejected(reply: Reply) -> bool:
    return reply.result is not None and reply.result.verdict == "doesnt_know"


def grade_replies(replies: Sequence[Reply], questions: Sequence[Question]) -> tuple[BoolArray, BoolArray]:
    """Return the masks of the correct and of the incorrect answers. An abstention is neither."""
    pairs = zip(replies, questions, strict=True)
    is_correct = np.array([is_answer_correct(reply.answer or "", question.answers) for reply, question in pairs], bool)
    return is_correct, ~is_correct & np.array([reply.answer is not None for reply in replies], bool)


def add_table(run_results: RunResults, table_id: str, questions: Sequence[Question], rows: Mapping[str, Any]) -> None:
    """Add the mean of each row's values, one for each question. Booleans give a percentage, and differences points."""
    bootstrap = Bootstrap(hash_questions(questions)[0])
    run_results.add_cell(table_id, "Questions", to_measurement(len(questions)))
    for label, values in rows.items():
        values = np.asarray(values)
        estimate = to_estimate(bootstrap.compute_mean(values, np.ones(len(questions), bool)))
        run_results.add_cell(table_id, label, from_estimate(estimate, "%" if values.dtype == bool else " points"))


def evaluate_long_tail(answerer: Answerer, questions: Sequence[Question], run_results: RunResults) -> None:
    memory_correct, _ = grade_replies(answerer.answer_from_memory(questions), questions)
    rows: dict[str, Any] = {"Accuracy without lookup": memory_correct}
    for name, replies in (
        ("foreknow", answerer.answer_gated(questions)),
        ("Baseline", answerer.answer_from_first_passage(questions)),
    ):
        is_correct, is_incorrect = grade_replies(replies, questions)
        rows[f"{name}: accuracy gain"] = is_correct.astype(float) - memory_correct
        rows[f"{name}: incorrect answers, of all questions"] = is_incorrect
    add_table(run_results, "long_tail", questions, rows)


def evaluate_removed(
    answerer: Answerer, questions: Sequence[Question], dataset: RetrievalDataset, run_results: RunResults
) -> None:
    replies = answerer.answer_without_relevant_passages(questions, dataset)
    add_table(run_results, "removed", questions, {"Abstention rate": [reply.answer is None for reply in replies]})


def evaluate_general(answerer: Answerer, questions: Sequence[Question], run_results: RunResults) -> None:
    memory_replies = answerer.answer_from_memory(questions)
    rows = {
        "Accuracy, never looking up": grade_replies(memory_replies, questions)[0],
        "Accuracy, always looking up": grade_replies(answerer.answer_by_lookup(questions), questions)[0],
        "Accuracy, gated": grade_replies(answerer.answer_gated(questions), questions)[0],
        "Lookup rate, gated": list(map(is_rejected, memory_replies)),
    }
    add_table(run_results, "general", questions, rows)


def main(
    data_directory: Path,
    output_directory: Path,
    model: str = DEFAULT_MODEL,
    scale: Annotated[float, typer.Option(min=0.05, help="Multiplies the size of every sample.")] = 1,
    save: SaveOption = False,
) -> None:
    """Evaluate the lookup route on held-out questions that the corpus answers."""
    dataset = load_real_dataset(data_directory)
    _, probes = load_checkpoint_and_probes(model, [], False)
    questions = select_test_questions(dataset.questions, probes.values())

    def take_answerable(candidates: Iterable[Question], count: float) -> list[Question]:
        return list(islice(filter(dataset.find_relevant_passages, candidates), round(scale * count)))

    run_results = RunResults("lookup", get_model_label(model))
    with (
        create_temporary_corpus(dataset.passages) as corpus_path,
        closing(FilteredRetriever(corpus_path)) as retriever,
        closing(ServiceFactory(model)) as factory,
    ):
        answerer = Answerer(factory, retriever, partial(ReplyCache, output_directory, model))
        long_tail_questions = (question for question in questions if question.dataset_name == LONG_TAIL_DATASET)
        evaluate_long_tail(answerer, take_answerable(long_tail_questions, _LONG_TAIL_COUNT), run_results)
        candidates = take_answerable(questions, _REMOVED_CANDIDATE_FACTOR * _REMOVED_COUNT)
        pairs = zip(candidates, answerer.answer_from_memory(candidates), strict=True)
        rejected_questions = [question for question, reply in pairs if is_rejected(reply)]
        evaluate_removed(answerer, take_answerable(rejected_questions, _REMOVED_COUNT), dataset, run_results)
        evaluate_general(answerer, take_answerable(questions, _GENERAL_COUNT), run_results)
    report_results(run_results, save=save)


if __name__ == "__main__":
    typer.run(main)
