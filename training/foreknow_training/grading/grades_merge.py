"""Three-way merge of a run's generated grades.csv rows with the user's edits outside the correction columns."""

from collections.abc import Iterable
from typing import Any

from foreknow.datafiles.tables.reader import Record, unescape_formula
from foreknow.errors import DataError
from foreknow.text.normalization import normalize_unicode
from foreknow_training.datasets.keys import compute_digest
from foreknow_training.grading.spreadsheet_values import is_spreadsheet_conversion

type GradesRow = dict[str, Any]

# Records the grader's verdicts and hashes of the row's answers and references, so that corrections can be detected.
GRADE_KEY_COLUMN = "grade_key"
# A hash of each generated cell as written, which distinguishes a user's edit from a change in the data or the grader.
CHECKSUMS_COLUMN = "checksums"
# Checksums are stored in this order, so a new column must be the last.
_CHECKSUMMED_COLUMNS = (
    *("question", "subject", "relation", "set", "invented", "held_out", "added"),
    *("label", "answers", "correct", "unknowable"),
)


def compute_checksums(row: GradesRow) -> str:
    """Compute the value of `CHECKSUMS_COLUMN` for a generated row."""
    return "-".join(_hash_cell(row, column) for column in _CHECKSUMMED_COLUMNS)


def get_question_hash(row: GradesRow) -> str:
    """Return the hash of the question as generated, which identifies the row even after that cell is edited."""
    return _parse_checksums(row).get("question") or _hash_cell(row, "question")


def find_changed_columns(row: GradesRow, present_columns: Iterable[str]) -> list[str]:
    """Return the `present_columns` whose cells don't match their checksums, except for correction columns."""
    checksums = _parse_checksums(row)
    return [
        column
        for column in present_columns
        if column in checksums
        and not _is_correction_column(row, column)
        and checksums[column] != _hash_cell(row, column)
    ]


def merge_edits(
    generated_row: GradesRow, saved_record: Record, present_columns: Iterable[str], answer_columns: Iterable[str]
) -> GradesRow:
    """Return the cells to set on `generated_row` to preserve the edits in `saved_record`, its previous version.

    Args:
        present_columns: The columns of the saved file. A deleted column doesn't count as an edit.
        answer_columns: The columns with the model's answers. Edits to them are preserved.

    Raises:
        DataError: A cell that comes from the input data was edited, which the run would have ignored.
    """
    saved_row = saved_record.values
    for column in find_changed_columns(saved_row, present_columns):
        if _is_cell_edited(generated_row, saved_row, column):
            remedy = "edit 'correct' instead" if column == "label" else "make the same change in the --data file"
            raise DataError(
                f"{saved_record.location}: {column!r} was edited to {_normalize_cell(saved_row, column)!r}, which has "
                f"no effect in this file. Restore {_normalize_cell(generated_row, column)!r}, or {remedy}"
            )
    edited_cells = {
        column: saved_row[column]
        for column in answer_columns
        if column in saved_row and _is_cell_edited(generated_row, saved_row, column)
    }
    # Without checksums an edit is indistinguishable from a change in the data, so both values are kept.
    if CHECKSUMS_COLUMN not in saved_row:
        edited_cells |= {
            f"previous_{column}": saved_row[column]
            for column in _CHECKSUMMED_COLUMNS
            if column != "label"  # derived from the verdicts
            and not _is_correction_column(saved_row, column)
            and column in saved_row
            and _is_cell_edited(generated_row, saved_row, column)
        }
    return edited_cells


def _is_correction_column(row: GradesRow, column: str) -> bool:
    """Return whether editing this cell corrects a grade. A row without a grade key takes its label from the data."""
    return GRADE_KEY_COLUMN in row and column in ("answers", "correct")


def _is_cell_edited(generated_row: GradesRow, saved_row: GradesRow, column: str) -> bool:
    return not is_spreadsheet_conversion(_normalize_cell(generated_row, column), _normalize_cell(saved_row, column))


def _parse_checksums(row: GradesRow) -> dict[str, str]:
    hashes = str(row[CHECKSUMS_COLUMN]).strip().split("-") if CHECKSUMS_COLUMN in row else []
    return dict(zip(_CHECKSUMMED_COLUMNS, hashes, strict=False))


def _hash_cell(row: GradesRow, column: str) -> str:
    hash_length = 12 if column == "question" else 4  # The question's hash also identifies the row.
    return compute_digest(_normalize_cell(row, column))[:hash_length]


def _normalize_cell(row: GradesRow, column: str) -> str:
    """Return the cell as unescaped text, with normalized Unicode, whitespace and Boolean case."""
    cell = row.get(column)
    text = "" if cell is None else " ".join(normalize_unicode(str(unescape_formula(cell))).split())
    return text.lower() if text.lower() in ("true", "false") else text
