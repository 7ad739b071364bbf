"""Reads and writes grades.csv, the table of a run's answers and verdicts that users can review and correct."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from foreknow.datafiles.atomic_write import write_atomically
from foreknow.datafiles.questions import OPTIONAL_QUESTION_COLUMNS, Question, parse_boolean_cell, parse_question
from foreknow.datafiles.tables.reader import Record, TableReader, escape_formula, unescape_formula
from foreknow.errors import DataError
from foreknow_training.datasets.keys import compute_digest
from foreknow_training.extraction.extractor import DECODING_CONFIG, ExtractionResult, ModelAnswers
from foreknow_training.grading.grader import Correction, Grade, compute_answers_key
from foreknow_training.grading.grades_merge import (
    CHECKSUMS_COLUMN,
    GRADE_KEY_COLUMN,
    GradesRow,
    compute_checksums,
    find_changed_columns,
    get_question_hash,
    merge_edits,
)
from foreknow_training.grading.spreadsheet_values import is_lossy_encoding

logger = logging.getLogger(__name__)

GRADES_FILE_NAME = "grades.csv"
_ANSWER_COLUMNS = ("model_answer", *(f"sample_{number}" for number in range(1, DECODING_CONFIG["samples"] + 1)))
_VERDICT_COLUMNS = ("correct", *(f"correct_{number}" for number in range(1, len(_ANSWER_COLUMNS))))
_GENERATED_COLUMNS = (
    *("question", "answers", "model_answer", "correct", "label"),
    *(column for pair in zip(_ANSWER_COLUMNS[1:], _VERDICT_COLUMNS[1:], strict=True) for column in pair),
    *("subject", "relation", "set", "invented", "held_out", "added", GRADE_KEY_COLUMN, CHECKSUMS_COLUMN),
    "unknowable",
)
GRADES_COLUMNS = {*_GENERATED_COLUMNS, *OPTIONAL_QUESTION_COLUMNS}
_VERDICT_CODES = {True: "y", False: "n", None: "x"}
# The grader's verdict codes, the answers key, and the hash of the original references.
_GRADE_KEY_PATTERN = re.compile(r"([ynx]+)-(\w{16})-(\w{16})")
_DIGEST_LENGTH = 16


class GradesTable(NamedTuple):
    records: list[Record]
    header: dict[str, str]  # maps each normalized column name to its spelling in the file


def read_grades_table(output_directory: Path) -> GradesTable:
    """Read grades.csv with the columns that the user added. A missing file gives an empty table."""
    path = output_directory / GRADES_FILE_NAME
    if not path.exists():
        return GradesTable([], {})
    reader = TableReader(path, "question", GRADES_COLUMNS, keep_all_columns=True, rename_columns=name_unnamed_columns)
    return GradesTable(reader.read_records(), reader.header)


def restore_references(records: Iterable[Record], questions: Iterable[Question]) -> Iterator[Record]:
    """Restore the references that saving as Windows-1252 corrupted, which would otherwise count as a correction."""
    references_by_hash = {compute_digest(question.answers): question.answers for question in questions}
    for record in records:
        references_hash = str(record.values.get(GRADE_KEY_COLUMN))[-_DIGEST_LENGTH:]
        originals = references_by_hash.get(references_hash)
        if originals and not all(map(str.isascii, originals)):
            restored = [_restore_reference(reference, originals) for reference in parse_question(record, "").answers]
            record = Record(record.location, record.values | {"answers": json.dumps(restored, ensure_ascii=False)})
        yield record


def extract_corrections(records: Iterable[Record]) -> dict[str, Correction]:
    """Return the manual corrections, indexed by answers key. Later records override earlier ones.

    Raises:
        DataError: A record's grade key is missing or malformed.
    """
    return {answers_key: correction for answers_key, correction, _ in _iter_corrections(records)}


def extract_input_questions(records: Iterable[Record], dataset_name: str) -> list[Question]:
    """Parse the rows of a grades table that came from the input data.

    Augmented rows are skipped: training generates them again, and finds their corrections by answers key.
    """
    questions = []
    for location, values in records:
        if "added" in values:
            continue
        cells = {column: unescape_formula(cell) for column, cell in values.items()}
        if GRADE_KEY_COLUMN in values:  # `correct` is then a verdict on one model's answer, not a label in the data.
            cells.pop("correct", None)
        questions.append(parse_question(Record(location, cells), dataset_name))
    return questions


def write_grades_table(
    output_directory: Path,
    extraction: ExtractionResult,
    grades: Sequence[Grade],
    saved_table: GradesTable,
    correction_records: Iterable[Record],
) -> None:
    """Replace grades.csv atomically, preserving the user's edits.

    Args:
        saved_table: The current content of the file. Its edits are merged into the new rows.
        correction_records: Rows of any grades table. The corrected ones that are not part of this run are appended.

    Raises:
        DataError: A cell that comes from the input data was edited in `saved_table`.
    """
    rows = list(map(_build_row, extraction.questions, extraction.answers, grades, strict=True))
    keys_in_run = set(map(_get_answers_key, rows))
    unmatched_records = _merge_saved_rows(rows, saved_table)
    unmatched_corrections = extract_corrections(unmatched_records)
    latest_corrections = {
        key: (correction, record) for key, correction, record in _iter_corrections(correction_records)
    }
    retained_rows = [record.values for record in unmatched_records] + [
        {column: cell for column, cell in record.values.items() if column in GRADES_COLUMNS}
        for key, (correction, record) in latest_corrections.items()
        if key not in keys_in_run and unmatched_corrections.get(key) != correction
    ]
    rows += [{column: unescape_formula(cell) for column, cell in row.items()} for row in retained_rows]
    _write_rows(output_directory / GRADES_FILE_NAME, rows, saved_table.header)


def _write_rows(path: Path, rows: Sequence[GradesRow], saved_header: dict[str, str]) -> None:
    columns = dict.fromkeys([*_GENERATED_COLUMNS, *saved_header, *(column for row in rows for column in row)])
    header = [column if column in _GENERATED_COLUMNS else saved_header.get(column, column) for column in columns]
    write_spreadsheet(path, header, ([row.get(column) for column in columns] for row in rows))


def write_spreadsheet(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Replace the CSV file `path` atomically, with cells that a spreadsheet doesn't evaluate as formulas."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(header)
    writer.writerows(map(escape_formula, row) for row in rows)
    with write_atomically(path) as file:
        file.write(buffer.getvalue().encode("utf-8-sig"))  # Excel detects UTF-8 only by its byte order mark.


def _restore_reference(saved_reference: str, originals: Sequence[str]) -> str:
    if saved_reference in originals:
        return saved_reference
    return next((original for original in originals if is_lossy_encoding(original, saved_reference)), saved_reference)


def _build_row(question: Question, answers: ModelAnswers | None, grade: Grade) -> GradesRow:
    row: GradesRow = {
        "question": question.text,
        "correct": question.correct,
        "subject": question.subject,
        "relation": question.relation,
        "set": question.dataset_name,
        "invented": question.invented or None,
        "unknowable": question.is_unknowable or None,
        "held_out": question.held_out,
        "added": question.style,
    }
    if answers:
        verdict_codes = "".join(_VERDICT_CODES[verdict] for verdict in grade.uncorrected_verdicts)
        row[GRADE_KEY_COLUMN] = f"{verdict_codes}-{compute_answers_key(answers)}-{compute_digest(question.answers)}"
        row |= {"answers": json.dumps(grade.references, ensure_ascii=False), "label": grade.label}
        row |= zip(_ANSWER_COLUMNS, answers.answers, strict=False)
        row |= zip(_VERDICT_COLUMNS, grade.verdicts, strict=False)
    return row | {CHECKSUMS_COLUMN: compute_checksums(row)}


def _merge_saved_rows(rows: list[GradesRow], saved_table: GradesTable) -> list[Record]:
    """Copy the edits in `saved_table` into `rows`, and return the edited or added records that match no row."""
    # Paraphrases of a question can share an answers key, so a match on the question too takes precedence.
    row_by_answers_key = {key: row for row in reversed(rows) if (key := _get_answers_key(row))}
    row_by_key_and_question = {
        (key, get_question_hash(row)): row for row in rows for key in (_get_answers_key(row), None)
    }
    unmatched_records = []
    ineffective_edit_locations = []
    for record in saved_table.records:
        answers_key = _get_answers_key(record.values)
        user_cells = {
            column: unescape_formula(cell) for column, cell in record.values.items() if column not in _GENERATED_COLUMNS
        }
        row = row_by_key_and_question.get((answers_key, get_question_hash(record.values)))
        if not row and answers_key:
            row = row_by_answers_key.get(answers_key)
        if row:
            edited_cells = merge_edits(row, record, saved_table.header, _ANSWER_COLUMNS if answers_key else ())
            if edited_cells:
                ineffective_edit_locations.append(record.location)
            # Duplicates of a row can have different values in a user's column; keep both.
            row |= edited_cells | {
                column: cell if row.get(column, cell) == cell else f"{row[column]}\n{cell}"
                for column, cell in user_cells.items()
            }
        elif not record.values.keys() & {GRADE_KEY_COLUMN, CHECKSUMS_COLUMN, "set"}:  # The user added the row.
            unmatched_records.append(record)
            ineffective_edit_locations.append(record.location)
        elif user_cells or find_changed_columns(record.values, saved_table.header):
            unmatched_records.append(record)
    if ineffective_edit_locations:
        logger.warning(
            "Edits in %d rows are preserved but don't affect the run (first: %s)",
            len(ineffective_edit_locations),
            ineffective_edit_locations[0],
        )
    return unmatched_records


def _get_answers_key(row: GradesRow) -> str | None:
    return str(row[GRADE_KEY_COLUMN]).lower().split("-")[1] if GRADE_KEY_COLUMN in row else None


def name_unnamed_columns(columns: list[str]) -> list[str]:
    return [column or f"unnamed_{number}" for number, column in enumerate(columns, 1)]


def _iter_corrections(records: Iterable[Record]) -> Iterator[tuple[str, Correction, Record]]:
    """Yield the answers key, correction and record of each row that differs from what its grade key records."""
    remedy = "Corrections can't be detected without it: restore the value, or delete the row"
    for record in records:
        if GRADE_KEY_COLUMN not in record.values:
            if "model_answer" in record.values:
                raise DataError(f"{record.location}: {GRADE_KEY_COLUMN!r} is empty. {remedy}")
            continue
        match = _GRADE_KEY_PATTERN.fullmatch(str(record.values[GRADE_KEY_COLUMN]).strip().lower())
        if not match:
            raise DataError(f"{record.location}: {GRADE_KEY_COLUMN!r} is malformed. {remedy}")
        original_codes, answers_key, original_references_hash = match.groups()
        changed_verdicts = {}
        for index, (original_code, column) in enumerate(zip(original_codes, _VERDICT_COLUMNS, strict=False)):
            verdict = parse_boolean_cell(record, column)
            if verdict is not None and _VERDICT_CODES[verdict] != original_code:
                changed_verdicts[index] = verdict
        references = parse_question(record, "").answers
        has_changed_references = compute_digest(references) != original_references_hash
        correction = Correction(changed_verdicts, references if has_changed_references else None)
        if correction.verdicts or correction.references:
            yield answers_key, correction, record
