"""The rows of the `grounded` kind: a question on a passage, and texts to check against that passage."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Self

from foreknow.datafiles.questions import (
    OPTIONAL_QUESTION_COLUMNS,
    Question,
    is_impossible,
    parse_boolean_cell,
    parse_question,
    parse_text_cell,
    read_records,
)
from foreknow.datafiles.tables.reader import Record
from foreknow.errors import DataError
from foreknow.prompts.passage_prompts import format_passage_question, parse_yes_no
from foreknow.protocol.schemas import Source
from foreknow.retrieval.evidence import extract_supported_answer
from foreknow.text.passages import select_top_chunks
from foreknow_training.grading.question_files import DataFile

_LABELS_BY_TEXT_COLUMN = {"supported": True, "unsupported": False}
_COLUMNS = ("passage", "context", "title", "answerable", "is_impossible", *_LABELS_BY_TEXT_COLUMN)


@dataclass(frozen=True, slots=True, kw_only=True)
class PassageQuestion(Question):
    """A row whose `text` is `question` formatted with `passage`. Its `correct` is False if `passage` has no answer.

    Attributes:
        labeled_texts: Sentences that a reply could contain, and whether `passage` supports each.
        checked_text: Set on a row that is derived for the output `is_supported`: the text that follows the prompt.
    """

    question: str
    passage: Source
    labeled_texts: tuple[tuple[str, bool], ...] = ()
    checked_text: str = ""

    @property
    def is_answerable(self) -> bool:
        return bool(self.answers) if self.correct is None else self.correct

    @property
    def yes_no_answer(self) -> bool | None:
        """True if the reference is "yes", False if it is "no", and otherwise None."""
        return parse_yes_no(self.answers[0]) if self.answers else None

    def iterate_checks(self, model_answer: str, is_answer_correct: bool) -> Iterator[Self]:
        """Yield a row for each of `labeled_texts`, and one for `model_answer` if the service would check it."""
        labels = dict(self.labeled_texts)
        answer = extract_supported_answer(self.passage, self.question, model_answer, require_all_words=False)
        if answer and parse_yes_no(answer) is None:
            labels.setdefault(answer, is_answer_correct)
        for text, label in labels.items():
            yield replace(self, text=f"{self.text} {text}", checked_text=text, answers=(), correct=label)


def read_passage_questions(data_file: DataFile) -> list[Question]:
    """Read a table of questions and passages.

    Raises:
        DataError: A row has no passage.
    """
    columns = (*OPTIONAL_QUESTION_COLUMNS, *_COLUMNS, *data_file.extra_columns)
    return [_parse_row(record, data_file) for record in read_records(data_file.path, "question", columns)]


def _parse_row(record: Record, data_file: DataFile) -> PassageQuestion:
    """Parse a question, and format it with the best chunk of its passage, as the service would."""
    question = parse_question(record, data_file.path.stem, extra_columns=data_file.extra_columns)
    passage = parse_text_cell(record, "passage") or parse_text_cell(record, "context")
    if not passage:
        raise DataError(f"{record.location}: 'passage' is missing or empty")
    (chunk,) = select_top_chunks(question.text, [Source(title=parse_text_cell(record, "title"), text=passage)], 1)
    values = {field.name: getattr(question, field.name) for field in fields(question)}
    values |= {"text": format_passage_question(chunk, question.text), "subject": question.subject or passage}
    if parse_boolean_cell(record, "answerable") is False or is_impossible(record):
        values |= {"answers": (), "correct": False}
    labeled_texts = tuple(
        (text, label) for column, label in _LABELS_BY_TEXT_COLUMN.items() if (text := parse_text_cell(record, column))
    )
    return PassageQuestion(**values, question=question.text, passage=chunk, labeled_texts=labeled_texts)
