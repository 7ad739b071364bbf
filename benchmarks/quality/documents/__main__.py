"""Measures how often a chat about real documentation gets a right answer with its source, beside a plain baseline.

python -m benchmarks.quality.documents CACHE OUT [--split dev|test] [--system SYSTEM] [--model MODEL] [--save]

CACHE holds the downloaded documentation sets. Replies are appended to files in OUT, and a later run reuses them, so use
a new OUT after a change to foreknow. OUT/*.graded.jsonl lists each reply with its verdict and its label key.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from enum import StrEnum, auto
from pathlib import Path
from statistics import fmean
from typing import Annotated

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
from benchmarks.quality.documents.grading import Verdict, compute_label_key, grade_reply, load_reply_labels
from benchmarks.quality.documents.questions import DocumentQuestion, load_questions, sample_questions
from benchmarks.quality.documents.systems import generate_baseline_reply, generate_foreknow_reply
from benchmarks.quality.lookup_service import ServiceFactory
from benchmarks.quality.reply_cache import Reply, ReplyCache
from benchmarks.workloads.document_sets import DocumentSet, load_document_sets, open_set_retriever
from foreknow.config import DEFAULT_MODEL, QUOTATION_LEAD_IN
from foreknow_training.metrics.bootstrap import Bootstrap, to_estimate
from foreknow_training.metrics.types import BoolArray

_BASELINE_PASSAGE_COUNT = 3
_TYPE_LABELS = {"fact": "facts", "table": "table cells", "how_to": "how-tos", "yes_no": "yes or no"}


class Split(StrEnum):
    DEV = auto()
    TEST = auto()


class System(StrEnum):
    FOREKNOW = auto()
    BASELINE = auto()
    ABSTAINING_BASELINE = "abstaining-baseline"


def answer_questions(
    system: System,
    factory: ServiceFactory,
    document_set: DocumentSet,
    cache_directory: Path,
    questions: Sequence[DocumentQuestion],
    replies: ReplyCache,
) -> None:
    """Store the missing replies of `system` to `questions`, all of which are about `document_set`."""
    questions_by_text = {question.text: question for question in questions}
    if not replies.list_missing_questions(questions_by_text):
        return
    with open_set_retriever(document_set, cache_directory) as retriever:
        service = factory.create_lookup_service(retriever) if system is System.FOREKNOW else factory.base_service
        baseline_passages = search_without_cutoff(retriever, questions_by_text, _BASELINE_PASSAGE_COUNT)

        def generate_reply(text: str) -> Reply:
            question = questions_by_text[text]
            if system is System.FOREKNOW:
                return generate_foreknow_reply(service, question, document_set.product_name)
            passages, may_abstain = baseline_passages[text], system is System.ABSTAINING_BASELINE
            return generate_baseline_reply(service, passages, question, document_set.product_name, may_abstain)

        replies.generate_replies(questions_by_text, generate_reply, service.backend)


def compute_rows(
    questions: Sequence[DocumentQuestion], verdicts: Sequence[Verdict], set_labels: Mapping[str, str]
) -> dict[str, tuple[BoolArray, BoolArray]]:
    """Return, by row label, each question's outcome and the mask of the questions that the row covers."""
    types, set_names = np.array([(question.type, question.set_name) for question in questions]).T
    is_right, is_wrong, is_abstention = (np.array(verdicts) == verdict for verdict in ("right", "wrong", "abstained"))
    is_answerable = types != "unanswerable"
    return {
        "Right with its source, of answerable questions": (is_right, is_answerable),
        "Wrong, of all questions": (is_wrong, np.ones(len(questions), bool)),
        "Abstentions, of unanswerable questions": (is_abstention, ~is_answerable),
        **{f"Right: {label}": (is_right, types == name) for name, label in _TYPE_LABELS.items()},
        **{f"Right: {label}": (is_right, is_answerable & (set_names == name)) for name, label in set_labels.items()},
    }


def add_system_cells(
    run_results: RunResults, split: Split, column: str, questions: Sequence[DocumentQuestion], replies: ReplyCache
) -> None:
    """Grade `replies`, add their column to the table of `split`, and write the verdicts beside the replies."""
    labels = load_reply_labels()
    pairs = [(question, replies[question.text]) for question in questions]
    verdicts = [grade_reply(question, reply, labels) for question, reply in pairs]
    set_labels = {name: f"{name}, {entry.format}" for name, entry in load_document_sets(split).items()}
    bootstrap = Bootstrap(np.arange(len(questions)))
    for label, (outcomes, mask) in compute_rows(questions, verdicts, set_labels).items():
        estimate = to_estimate(bootstrap.compute_mean(outcomes, mask))
        run_results.add_cell(split, label, from_estimate(estimate, "%"), column)
    changed_count = sum(verdict != grade_reply(*pair, {}) for pair, verdict in zip(pairs, verdicts, strict=True))
    for label, count in {
        "Computed tokens per question": round(fmean(reply.computed_tokens for _, reply in pairs)),
        "Questions": len(questions),
        "Right answers that are quotations": sum(
            verdict == "right" and (reply.answer or "").startswith(QUOTATION_LEAD_IN)
            for (_, reply), verdict in zip(pairs, verdicts, strict=True)
        ),
        "Verdicts changed by a model's label": changed_count,
    }.items():
        run_results.add_cell(split, label, to_measurement(count), column)

    with replies.path.with_suffix(".graded.jsonl").open("w", encoding="utf-8") as file:
        for (question, reply), verdict in zip(pairs, verdicts, strict=True):
            row = {"key": compute_label_key(question, reply), "verdict": verdict}
            row |= question.model_dump(by_alias=True, exclude={"evidence"})
            print(json.dumps(row | reply.model_dump(include={"answer", "sources"}), ensure_ascii=False), file=file)


def main(
    cache_directory: Path,
    output_directory: Path,
    split: Split = Split.DEV,
    system: Annotated[System | None, typer.Option(help="Run only this one. Default: all.")] = None,
    model: str = DEFAULT_MODEL,
    limit: Annotated[int | None, typer.Option(min=1, help="The size of a seeded, stratified sample.")] = None,
    save: SaveOption = False,
) -> None:
    """Answer the questions that have no stored reply, and report every system that has replied to all of them."""
    questions = sample_questions(load_questions(split), limit)
    model_label = get_model_label(model)
    run_results = RunResults("documents", f"{model_label}, {split} sets")
    with closing(ServiceFactory(model)) as factory:
        for current_system in System:
            replies = ReplyCache(output_directory, model, f"{split}.{current_system}")
            if system in (None, current_system):
                for name, document_set in load_document_sets(split).items():
                    set_questions = [question for question in questions if question.set_name == name]
                    answer_questions(current_system, factory, document_set, cache_directory, set_questions, replies)
            if not replies.list_missing_questions(question.text for question in questions):
                add_system_cells(run_results, split, f"{model_label}, {current_system}", questions, replies)
    report_results(run_results, save=save)


if __name__ == "__main__":
    typer.run(main)
