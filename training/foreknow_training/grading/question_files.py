"""Reads a file of questions, with any grades that it contains: a labeled table, a grades table or a decision log."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from foreknow.datafiles.questions import Question, is_impossible, parse_question, read_records
from foreknow.datafiles.tables.reader import Record
from foreknow_training.datasets.decision_logs.reader import LogReader
from foreknow_training.datasets.generation.famous_facts import FAMOUS_FACTS_PATH, load_famous_questions
from foreknow_training.datasets.hub_datasets import HUB_DATASETS, read_hub_dataset
from foreknow_training.datasets.labeled_answers import (
    DECISION_LOG_COLUMNS,
    has_correctness_labels,
    has_log_rows,
    select_labeled_records,
)
from foreknow_training.grading.grades_csv import GRADES_COLUMNS, extract_input_questions
from foreknow_training.grading.grades_merge import GRADE_KEY_COLUMN

logger = logging.getLogger(__name__)

IN_SCOPE_COLUMN = "in_scope"


class DataFile(NamedTuple):
    """A local file that --data names, and the options for reading it.

    Attributes:
        name: The display name, which for a named dataset is that name.
        extra_columns: Further columns to keep in `Question.extra_columns`.
        model: The model to train for. A decision log's labels on the answers of other models are ignored.
        log_reader: Selects the rows if the file is a decision log. All files of a run share one.
    """

    name: str
    path: Path
    extra_columns: Collection[str] = ()
    model: str | None = None
    log_reader: LogReader | None = None

    @property
    def is_famous_facts(self) -> bool:
        """Whether it is the built-in table of facts, from which examples are generated."""
        return self.path == FAMOUS_FACTS_PATH

    @property
    def is_hub_dataset(self) -> bool:
        return self.name in HUB_DATASETS


class FileContents(NamedTuple):
    """The content of one data file.

    Attributes:
        correction_records: The file's rows, if it is a grades table.
        gating_probes: The probes that gated the file, if it is a decision log.
    """

    questions: list[Question]
    correction_records: Sequence[Record] = ()
    gating_probes: Collection[str] = ()


def read_question_file(data_file: DataFile) -> FileContents:
    """Read the questions of `data_file`, detecting a grades table or a decision log from its columns."""
    if data_file.is_famous_facts:
        return FileContents(list(load_famous_questions()))
    path = data_file.path
    if data_file.is_hub_dataset:
        return FileContents(read_hub_dataset(data_file.name, path))
    records = read_question_records(data_file)
    if any(GRADE_KEY_COLUMN in record.values for record in records):
        return FileContents(extract_input_questions(records, path.stem), correction_records=records)
    gating_probes: Collection[str] = ()
    if data_file.log_reader and has_log_rows(records):
        records, gating_probes = data_file.log_reader.select_records(records, path, data_file.model)
    elif has_correctness_labels(records):
        records = select_labeled_records(records, path, data_file.model)
    records = _drop_impossible_questions(records, path)
    questions = [parse_question(record, path.stem, extra_columns=data_file.extra_columns) for record in records]
    return FileContents(questions, gating_probes=gating_probes)


def read_question_records(data_file: DataFile) -> list[Record]:
    """Read the rows of a table that has a `question` column."""
    columns = (*GRADES_COLUMNS, *DECISION_LOG_COLUMNS, IN_SCOPE_COLUMN, "is_impossible", *data_file.extra_columns)
    return read_records(data_file.path, "question", columns)


def _drop_impossible_questions(records: list[Record], path: Path) -> list[Record]:
    """Drop SQuAD 2.0's unanswerable questions: they have no reference, but the model may know an answer from memory."""
    kept_records = [record for record in records if "correct" in record.values or not is_impossible(record)]
    if dropped_count := len(records) - len(kept_records):
        logger.warning("%s: left out %d questions that their passage doesn't answer", path, dropped_count)
    return kept_records
