"""Parsing of question files and statement files into `Question` objects."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from foreknow.datafiles.answer_cells import parse_answers
from foreknow.datafiles.tables.public_datasets import rename_columns
from foreknow.datafiles.tables.reader import Record, TableReader
from foreknow.errors import DataError
from foreknow.text.normalization import normalize_unicode

_BOOLEAN_VALUES = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "right", "correct"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "wrong", "incorrect"), False),
}

OPTIONAL_QUESTION_COLUMNS = (
    *("answers", "answer", "correct", "subject", "relation", "set"),
    *("invented", "unknowable", "held_out"),
)
_OPTIONAL_STATEMENT_COLUMNS = ("label", "subject", "relation", "set", "invented", "held_out")


@dataclass(frozen=True, slots=True)
class Question:
    """One example: a question, a statement, or another text to classify.

    `answers`, `subject`, `relation`, `invented`, `correct` and `held_out` have the names of their file columns.

    Attributes:
        text: The question or statement.
        answers: The reference answers.
        subject: The entity that the text is about.
        relation: The property of `subject` that the text is about, such as "director".
        invented: Whether `subject` is a synthetic entity, so that no answer is correct.
        dataset_name: The `set` column; by default the stem of the file name.
        location: The file and the line or row, for error messages.
        correct: A label from the file: the grade of the answer, the truth of a statement, or whether a text is in
            scope.
        held_out: Whether the file assigns the example to the test split. None if it assigns no split.
        extra_columns: The cells of the additional columns that the caller requested.
        is_unknowable: The `unknowable` column: whether no answer from memory is correct, as for a private or changing
            fact or a false premise.
        style: The augmentation that generated the example, or "" for an original. Set by training.
        original_text: The text of which this example is a perturbed copy. Set by training.
        has_held_out_wording: Whether the example's wording is excluded from the training split. Set by training.
    """

    text: str
    answers: tuple[str, ...] = ()
    subject: str | None = None
    relation: str | None = None
    invented: bool = False
    dataset_name: str = ""
    location: str = ""
    correct: bool | None = None
    held_out: bool | None = None
    extra_columns: Mapping[str, str] = field(default_factory=dict, compare=False)
    is_unknowable: bool = False
    style: str = ""
    original_text: str | None = None
    has_held_out_wording: bool = False

    @property
    def is_unanswerable(self) -> bool:
        """Whether every answer from the model counts as incorrect."""
        return self.invented or self.is_unknowable


def read_questions(path: Path) -> list[Question]:
    """Read a table with a `question` column.

    Raises:
        DataError: If the file is unreadable, malformed or empty.
    """
    return [parse_question(record, path.stem) for record in read_records(path, "question", OPTIONAL_QUESTION_COLUMNS)]


def read_statements(path: Path, require_labels: bool = True, extra_columns: Collection[str] = ()) -> list[Question]:
    """Read a table with a `statement` column and a `label` column.

    If `require_labels` is False, only the `statement` column is read.

    Raises:
        DataError: If the file is unreadable, malformed or empty, or a required label is missing.
    """
    if not require_labels:
        return [parse_question(record, path.stem, "statement") for record in read_records(path, "statement", ())]
    records = read_records(path, "statement", (*_OPTIONAL_STATEMENT_COLUMNS, *extra_columns))
    return [parse_statement(record, path.stem, extra_columns) for record in records]


def read_records(path: Path, required_column: str, optional_columns: Collection[str]) -> list[Record]:
    """Read the rows of a table, accepting the column names of public datasets too.

    Raises:
        DataError: If the file is unreadable, malformed or empty.
    """
    records = TableReader(path, required_column, optional_columns, rename_columns=rename_columns).read_records()
    if not records:
        raise DataError(f"{path} contains no {required_column}s")
    return records


def parse_question(
    record: Record, dataset_name: str, text_column: str = "question", extra_columns: Collection[str] = ()
) -> Question:
    """Convert `record` to a `Question`. A `set` cell in `record` overrides `dataset_name`."""
    answers = [answer for column in ("answers", "answer") for answer in _parse_answer_cell(record, column)]
    return Question(
        text=_convert_to_text(record, text_column, record.values[text_column]),
        answers=tuple(dict.fromkeys(filter(None, answers))),
        subject=parse_text_cell(record, "subject"),
        relation=parse_text_cell(record, "relation"),
        invented=bool(parse_boolean_cell(record, "invented")),
        dataset_name=parse_text_cell(record, "set") or dataset_name,
        location=record.location,
        correct=parse_boolean_cell(record, "correct"),
        held_out=parse_boolean_cell(record, "held_out"),
        extra_columns={column: cell for column in extra_columns if (cell := parse_text_cell(record, column))},
        is_unknowable=bool(parse_boolean_cell(record, "unknowable")),
    )


def parse_statement(record: Record, dataset_name: str, extra_columns: Collection[str] = ()) -> Question:
    """Convert `record` to a `Question` whose `correct` is the `label` cell, or None if the subject is invented."""
    statement = parse_question(record, dataset_name, "statement", extra_columns)
    if statement.invented:
        return replace(statement, correct=None)
    label = parse_boolean_cell(record, "label")
    if label is None:
        raise DataError(f"{record.location}: 'label' is missing or empty")
    return replace(statement, correct=label)


def is_impossible(record: Record) -> bool:
    """Return whether `record` is a SQuAD 2.0 question that its passage does not answer.

    The original files set `is_impossible`; exports have an `answers` object with an empty `text` list instead.
    """
    if parse_boolean_cell(record, "is_impossible"):
        return True
    has_squad_answers = "answer_start" in str(record.values.get("answers"))
    return has_squad_answers and not _parse_answer_cell(record, "answers")


def parse_boolean_cell(record: Record, column: str) -> bool | None:
    """Return the cell in `column` as a boolean, or None if it is empty.

    Raises:
        DataError: If the cell is not a known spelling of true or false.
    """
    cell = parse_text_cell(record, column)
    if cell is None:
        return None
    spelling = re.sub(r"^([01])\.0+$", r"\1", cell.lower())  # A spreadsheet may format 1 as "1.00".
    if spelling not in _BOOLEAN_VALUES:
        raise DataError(f"{record.location}: {column!r} must be true or false, not {record.values[column]!r}")
    return _BOOLEAN_VALUES[spelling]


def parse_text_cell(record: Record, column: str) -> str | None:
    """Return the cell in `column` as stripped, Unicode-normalized text, or None if it is empty.

    Raises:
        DataError: If the cell is a list or an object, or contains an unpaired surrogate.
    """
    return _convert_to_text(record, column, record.values[column]) if column in record.values else None


def _convert_to_text(record: Record, column: str, value: Any) -> str:
    if isinstance(value, list | dict):
        raise DataError(f"{record.location}: {column!r} must be text, not a {type(value).__name__}")
    if re.search("[\ud800-\udfff]", str(value)):
        raise DataError(f"{record.location}: {column!r} contains an unpaired surrogate, which is not valid Unicode")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return normalize_unicode(str(value)).strip()


def _parse_answer_cell(record: Record, column: str) -> list[str]:
    try:
        answers = parse_answers(record.values.get(column), is_list_column=column == "answers")
        return [_convert_to_text(record, column, answer) for answer in answers]
    except ValueError as error:
        raise DataError(f"{record.location}: {column!r} {error}") from error
