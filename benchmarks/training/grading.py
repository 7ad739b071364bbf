"""Checks the alias grader against model-labeled answers of the default model. Loads only the tokenizer.

python -m benchmarks.training.grading DATA [--save]

DATA/questions contains the question files that the bundled probes were trained on. The labels are for the first rows
of `select_held_out_rows`, keyed by a hash of the question, its references and the stored greedy answer.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import typer
from huggingface_hub import snapshot_download

from benchmarks.harness.paths import BENCHMARK_DATA_DIRECTORY
from benchmarks.harness.results import (
    RunResults,
    SaveOption,
    from_proportion,
    print_detail,
    report_results,
)
from benchmarks.report.schema import REPOSITORY_ROOT
from foreknow.datafiles.questions import Question, read_questions
from foreknow.prompts.normalization import normalize_question
from foreknow.prompts.tokenizer import Tokenizer
from foreknow_training.datasets.keys import compute_digest, is_held_out
from foreknow_training.grading import is_answer_correct

_MODEL_NAME = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_ANSWERS_PATH = REPOSITORY_ROOT / "probes/SmolLM2-1.7B-Instruct/answers.jsonl"
_LABELS_PATH = BENCHMARK_DATA_DIRECTORY / "grading_labels.jsonl"


class AnswerRow(NamedTuple):
    question: Question
    greedy_answer: str

    @property
    def key(self) -> str:
        return compute_digest(self.question.text, self.question.answers, self.greedy_answer)


def read_rows(data_directory: Path) -> Iterator[AnswerRow]:
    """Yield each question that has a stored answer."""
    tokenizer_directory = snapshot_download(_MODEL_NAME, allow_patterns=["*.json", "*.txt"], ignore_patterns=["*/*"])
    tokenizer = Tokenizer(Path(tokenizer_directory))
    entries = map(json.loads, _ANSWERS_PATH.read_bytes().splitlines())
    answer_by_hash = {entry["question"]: entry["answers"][0] for entry in entries}
    for path in sorted(data_directory.glob("questions/*.jsonl")):
        for question in read_questions(path):
            question_hash = compute_digest(normalize_question(question.text, tokenizer.is_common_word))
            if question_hash in answer_by_hash:
                yield AnswerRow(question, answer_by_hash[question_hash])


def select_held_out_rows(rows: Sequence[AnswerRow]) -> list[AnswerRow]:
    """Return the rows about held-out subjects in hash order, so that any slice is a random sample."""
    row_by_key = {row.key: row for row in rows if is_held_out(row.question)}
    return [row_by_key[key] for key in sorted(row_by_key)]


def format_count(flags: Sequence[bool]) -> str:
    return f"{sum(flags):,} of {len(flags):,}"


def main(data_directory: Path, save: SaveOption = False) -> None:
    """Measure the error rates of the alias grader."""
    rows = list(read_rows(data_directory))
    labels = {entry["key"]: entry["right"] for entry in map(json.loads, _LABELS_PATH.read_bytes().splitlines())}
    grades = {row.key: is_answer_correct(row.greedy_answer, row.question.answers) for row in rows}
    keys = [row.key for row in select_held_out_rows(rows)[: len(labels)]]
    if set(keys) != labels.keys():
        raise typer.BadParameter(f"{data_directory}/questions does not contain the {len(labels)} labeled questions")
    false_positive_flags = [not labels[key] for key in keys if grades[key]]
    false_negative_flags = [not grades[key] for key in keys if labels[key]]
    print_detail(
        "Graded correct, of the incorrect answers", from_proportion([grades[key] for key in keys if not labels[key]])
    )
    run_results = RunResults("grading", "Current grader")
    for label, cell in (
        ("Incorrect, of the answers graded correct", from_proportion(false_positive_flags)),
        ("Count of those false positives", format_count(false_positive_flags)),
        ("Graded incorrect, of the correct answers", from_proportion(false_negative_flags)),
        ("Count of those false negatives", format_count(false_negative_flags)),
        ("Graded correct, of all stored answers to these datasets", format_count(list(grades.values()))),
    ):
        run_results.add_cell("errors", label, cell)
    report_results(run_results, save=save)


if __name__ == "__main__":
    typer.run(main)
