"""Reads labeled chat requests from a table, or from the published Dolly file."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from foreknow.core.messages import Turn
from foreknow.datafiles.questions import (
    OPTIONAL_QUESTION_COLUMNS,
    Question,
    parse_boolean_cell,
    parse_question,
    parse_text_cell,
)
from foreknow.datafiles.tables.reader import Record, TableReader
from foreknow.errors import DataError
from foreknow_training.datasets.generation.famous_facts import DATA_DIRECTORY
from foreknow_training.datasets.keys import compute_digest
from foreknow_training.grading.question_files import DataFile, read_question_file

logger = logging.getLogger(__name__)

_ONE_FACT_COLUMN = "one_fact"
_UNKNOWN_SUBJECT_COLUMN = "unknown_subject"
_FICTION_COLUMN = "fiction"
SMALL_TALK_COLUMN = "small_talk"
_WRAP_COLUMN = "wrap"
_HISTORY_COLUMNS = ("previous_question", "previous_answer")
_COLUMNS = (
    *OPTIONAL_QUESTION_COLUMNS,
    *_HISTORY_COLUMNS,
    _ONE_FACT_COLUMN,
    _UNKNOWN_SUBJECT_COLUMN,
    _FICTION_COLUMN,
    SMALL_TALK_COLUMN,
    _WRAP_COLUMN,
    "context",
    "category",
)
_DOLLY_LABELS_PATH = DATA_DIRECTORY / "dolly_labels.csv"


def read_requests(data_file: DataFile) -> list[Question]:
    """Read requests whose `correct` is the `one_fact` label, or None if a row has `small_talk` instead.

    Without either column, a file with Dolly's prompts yields those that have a built-in label, and any other file is
    read as factual questions.

    Raises:
        DataError: A label is missing or malformed, or a row has half of a previous turn.
    """
    if data_file.is_famous_facts or data_file.is_hub_dataset:
        return _read_factual_questions(data_file)
    columns = (*_COLUMNS, *data_file.extra_columns)
    records = TableReader(data_file.path, "question", columns, rename_columns=_rename_dolly_columns).read_records()
    if not any(record.values.keys() & {_ONE_FACT_COLUMN, SMALL_TALK_COLUMN} for record in records):
        records = _label_dolly_records(records, data_file.path)
    if not records:
        return _read_factual_questions(data_file)
    return [_parse_request(record, data_file.path.stem, data_file.extra_columns) for record in records]


def get_output_label(request: Question, output_name: str) -> bool | None:
    """Return the label for an output after `one_fact`, or None if the request has none."""
    label = request.extra_columns.get(output_name)
    if label is None and output_name == SMALL_TALK_COLUMN and request.correct:
        return False  # A request for one fact is not small talk.
    return None if label is None else label == "true"


def get_previous_turn(request: Question) -> Turn | None:
    question, answer = (request.extra_columns.get(column) for column in _HISTORY_COLUMNS)
    return Turn(question, answer) if question and answer else None


def allows_wrapper(request: Question) -> bool:
    return request.extra_columns.get(_WRAP_COLUMN) != "false"


def _rename_dolly_columns(columns: list[str]) -> list[str]:
    return columns if "question" in columns else ["question" if name == "instruction" else name for name in columns]


def _read_factual_questions(data_file: DataFile) -> list[Question]:
    """Read a question file. Every row asks for one fact, and only an invented subject is known to be unknown."""
    return [
        replace(
            question,
            answers=(),
            invented=False,
            is_unknowable=False,
            correct=True,
            extra_columns={
                **question.extra_columns,
                _FICTION_COLUMN: "false",
                **({_UNKNOWN_SUBJECT_COLUMN: "true"} if question.invented else {}),
            },
        )
        for question in read_question_file(data_file).questions
    ]


def _label_dolly_records(records: list[Record], path: Path) -> list[Record]:
    """Return the records whose prompt has a built-in label, with that label."""
    label_records = TableReader(_DOLLY_LABELS_PATH, "prompt_hash", _COLUMNS).read_records()
    labels_by_hash = {record.values["prompt_hash"]: record.values for record in label_records}
    labeled_records = []
    for record in records:
        prompt_hash = compute_digest(*(str(record.values.get(name, "")).strip() for name in ("question", "context")))
        if "category" in record.values and (labels := labels_by_hash.get(prompt_hash)):
            # A factual question may be about an obscure subject, so only open requests count as known.
            subject_label = {} if labels[_ONE_FACT_COLUMN] == "true" else {_UNKNOWN_SUBJECT_COLUMN: False}
            values = record.values | labels | subject_label | {SMALL_TALK_COLUMN: False}
            labeled_records.append(Record(record.location, values))
    if labeled_records:
        logger.info("%s: using the %d Dolly prompts that have a built-in label", path, len(labeled_records))
    return labeled_records


def _parse_request(record: Record, dataset_name: str, extra_columns: Collection[str]) -> Question:
    is_one_fact = parse_boolean_cell(record, _ONE_FACT_COLUMN)
    if is_one_fact is None and parse_boolean_cell(record, SMALL_TALK_COLUMN) is None:
        raise DataError(f"{record.location}: {_ONE_FACT_COLUMN!r} is missing or empty")
    if len({column in record.values for column in _HISTORY_COLUMNS}) > 1:
        raise DataError(f"{record.location}: 'previous_question' and 'previous_answer' must be given together")
    question = parse_question(record, dataset_name, extra_columns=(*extra_columns, *_HISTORY_COLUMNS))
    flags = {
        column: str(flag).lower()
        for column in (_UNKNOWN_SUBJECT_COLUMN, _FICTION_COLUMN, SMALL_TALK_COLUMN, _WRAP_COLUMN)
        if (flag := parse_boolean_cell(record, column)) is not None
    }
    return replace(
        question,
        text=_join_context(question.text, parse_text_cell(record, "context")),
        answers=(),
        invented=False,
        is_unknowable=False,
        correct=is_one_fact,
        extra_columns={**question.extra_columns, **flags},
    )


def _join_context(question: str, context: str | None) -> str:
    """Join `question` and `context` in an order that their hash selects, since users write both orders."""
    if not context:
        return question
    is_context_first = int(compute_digest(question, context), 16) % 2 == 0
    return f"{context}\n\n{question}" if is_context_first else f"{question}\n\n{context}"
