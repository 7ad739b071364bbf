"""Selects usable rows from files whose answers a user labeled as correct or incorrect, such as the decision log."""

import logging
from pathlib import Path

from foreknow.datafiles.questions import parse_boolean_cell, parse_text_cell
from foreknow.datafiles.tables.reader import Record, unescape_formula
from foreknow.errors import DataError

logger = logging.getLogger(__name__)

DECISION_LOG_COLUMNS = ("from_memory", "action", "verdict", "probe", "history", "model")
_LABEL_COLUMNS = {"correct", "answers", "invented", "unknowable"}


class NoUsableRowsError(DataError):
    """A file has no label or reference for an answer from the model's memory."""


def has_log_rows(records: list[Record]) -> bool:
    """Return whether the file is a decision log."""
    return any("from_memory" in record.values for record in records)


def has_correctness_labels(records: list[Record]) -> bool:
    """Return whether the file has a `correct` column or is a decision log."""
    return any(record.values.keys() & {"correct", "from_memory"} for record in records)


def select_labeled_records(records: list[Record], path: Path, model: str | None) -> list[Record]:
    """Return the records that have a label or references for the model's answer from memory.

    The `answer` column is removed. In a file with labels it is the model's output, which as a reference would always
    match.

    Args:
        path: The file's path, for messages.
        model: If set, labels that a decision log has on the answers of other models are ignored.

    Raises:
        NoUsableRowsError: No record is usable.
    """
    labeled_records = [record for record in records if record.values.keys() & _LABEL_COLUMNS]
    if not labeled_records:
        raise NoUsableRowsError(
            f"No row of {path} is marked as correct or incorrect. Set the 'correct' column to true or false, or put "
            "the log's feedback file in the same directory"
        )
    if unlabeled_count := len(records) - len(labeled_records):
        logger.warning("%s: skipped %d rows whose 'correct' column is empty", path, unlabeled_count)
    if model:
        labeled_records = _drop_other_models_labels(labeled_records, path, model)
    is_log_gated = bool(find_gating_probes(records))
    converted_records = (_to_training_record(record, is_log_gated) for record in labeled_records)
    usable_records = [record for record in converted_records if record]
    if not usable_records:
        raise NoUsableRowsError(
            f"No labeled row of {path} has an answer from the model's memory; see the 'from_memory' column"
        )
    if unusable_count := len(labeled_records) - len(usable_records):
        logger.warning("%s: skipped %d rows whose answer is not the gate's answer from memory", path, unusable_count)
    return usable_records


def find_gating_probes(records: list[Record]) -> set[str]:
    """Return the probes that stopped the model from answering in a decision log.

    The log has no labels for those probes' low scores, so its labels are a biased sample.
    """
    return {
        parse_text_cell(record, "probe") or ""
        for record in records
        if "from_memory" in record.values
        and "answers" not in record.values
        and parse_text_cell(record, "action") not in (None, "answered")
    }


def _drop_other_models_labels(records: list[Record], path: Path, model: str) -> list[Record]:
    """Drop the labels on other models' answers. Rows with references are kept, because references grade any model."""
    kept_records = []
    other_models = set()
    for record in records:
        logged_model = parse_text_cell(record, "model") if "from_memory" in record.values else None
        if not logged_model or Path(logged_model).name.lower() == Path(model).name.lower():
            kept_records.append(record)
        elif "answers" in record.values:
            kept_records.append(_drop_column(record, "correct"))
        else:
            other_models.add(logged_model)
    problem = f"labels are for the answers of {' and '.join(sorted(other_models))}, not of {model}"
    if not kept_records:
        raise NoUsableRowsError(
            f"{path}: the {problem}. Add references in the 'answers' column, or delete the 'model' column if the "
            "model is the same"
        )
    if other_models:
        logger.warning("%s: skipped %d rows whose %s", path, len(records) - len(kept_records), problem)
    return kept_records


def _to_training_record(record: Record, is_log_gated: bool) -> Record | None:
    """Return `record` without `answer`, or None if it says nothing reliable about the model's answer from memory."""
    training_record = _drop_column(record, "answer")
    is_from_memory = parse_boolean_cell(record, "from_memory")
    if is_from_memory is None:  # not a row of a decision log
        return training_record
    values = training_record.values
    values["question"] = unescape_formula(values["question"])
    if is_from_memory:
        # In a gated log, a few correct low-score answers, such as the playground requests, would be taken to represent
        # all the low-score questions that were never answered.
        is_correct_guess = (
            is_log_gated
            and parse_text_cell(record, "verdict") == "doesnt_know"
            and parse_boolean_cell(record, "correct")
        )
        return None if is_correct_guess else training_record
    if values.get("history", []) not in ([], "[]"):
        return None
    # The label is for an answer from another route, but references can still grade the model's own answer.
    if "answers" in values:
        return _drop_column(training_record, "correct")
    # On an abstention, `true` may only mean that abstaining was correct. `false` can only make an error bound more
    # conservative.
    is_negative = parse_text_cell(record, "action") == "abstained" and not parse_boolean_cell(record, "correct")
    return training_record if is_negative else None


def _drop_column(record: Record, column: str) -> Record:
    return Record(record.location, {name: cell for name, cell in record.values.items() if name != column})
