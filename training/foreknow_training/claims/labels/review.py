"""Reads and writes claims.csv, the table of a run's spans and labels that users can review and correct."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from foreknow.datafiles.questions import parse_boolean_cell, parse_text_cell
from foreknow.datafiles.tables.reader import Record, TableReader, unescape_formula
from foreknow.errors import DataError
from foreknow_training.claims.labels.span_label import LabelSource, SourcedLabel, SpanLabel
from foreknow_training.claims.replies import LocatedSpan, Reply
from foreknow_training.grading.grades_csv import name_unnamed_columns, write_spreadsheet
from foreknow_training.grading.spreadsheet_values import is_spreadsheet_conversion

REVIEW_FILE_NAME = "claims.csv"
# The automatic label's code and the span's key. A `label` that differs from that code is a correction.
_KEY_COLUMN = "span_key"
_KEY_PATTERN = re.compile(r"([tfnu])-([0-9a-f]{16})")
_TEXT_COLUMNS = ("prompt", "sentence", "span", "kind")
_GENERATED_COLUMNS = (*_TEXT_COLUMNS, "label", "labeled_by", _KEY_COLUMN)
_LABEL_BY_SPELLING = {spelling: label for label in SpanLabel for spelling in (label.display_name, label.lower())}


class ReviewTable:
    """The content of claims.csv in an output directory. A missing file gives an empty table.

    Attributes:
        corrections: The labels that the user changed, by span key. Later rows override earlier ones.

    Raises:
        DataError: A row's label or key is malformed.
    """

    def __init__(self, output_directory: Path) -> None:
        self._path = output_directory / REVIEW_FILE_NAME
        reader = TableReader(
            self._path, _KEY_COLUMN, _GENERATED_COLUMNS, keep_all_columns=True, rename_columns=name_unnamed_columns
        )
        self._records = reader.read_records() if self._path.exists() else []
        self._header = reader.header
        self.corrections = {
            _parse_key(record)[1]: label for record in self._records if (label := _get_correction(record))
        }

    def write_rows(self, replies: Sequence[Reply], labels: Mapping[str, SourcedLabel]) -> None:
        """Replace the file with a row for each span, and keep every edit. `labels` are the automatic ones, by key.

        Saved rows that are not part of this run, and duplicates, stay at the end.
        """
        last_records = {_parse_key(record)[1]: record for record in self._records}
        rows = []
        merged_locations = set()
        for reply in replies:
            for located_span in reply.spans:
                key = reply.compute_span_key(located_span.span)
                row = _build_row(reply, located_span, key, labels[key])
                if record := last_records.get(key):
                    row |= _find_edits(row, record)
                    merged_locations.add(record.location)
                rows.append(row)
        rows += [_get_cells(record) for record in self._records if record.location not in merged_locations]
        columns = dict.fromkeys([*_GENERATED_COLUMNS, *self._header])
        header = [column if column in _GENERATED_COLUMNS else self._header[column] for column in columns]
        write_spreadsheet(self._path, header, ([row.get(column) for column in columns] for row in rows))


def _build_row(reply: Reply, located_span: LocatedSpan, key: str, label: SourcedLabel) -> dict[str, Any]:
    return {
        "prompt": "\n".join(message.content for message in reply.prompt.messages),
        "sentence": located_span.mark_span(),
        "span": located_span.span.text,
        "kind": located_span.span.kind,
        "label": label.label.display_name,
        "labeled_by": label.source,
        _KEY_COLUMN: f"{label.label.lower()}-{key}",
    }


def _find_edits(generated_row: Mapping[str, Any], record: Record) -> dict[str, Any]:
    """Return the cells of `record` that the user typed."""

    def is_edited(column: str, cell: Any) -> bool:
        if column in _TEXT_COLUMNS:
            return not is_spreadsheet_conversion(generated_row[column], str(cell))
        if column in ("label", _KEY_COLUMN):
            return _get_correction(record) is not None
        return column != "labeled_by" or cell not in get_args(LabelSource.__value__)

    return {column: cell for column, cell in _get_cells(record).items() if is_edited(column, cell)}


def _get_cells(record: Record) -> dict[str, Any]:
    return {column: unescape_formula(cell) for column, cell in record.values.items()}


def _parse_key(record: Record) -> tuple[SpanLabel, str]:
    if not (match := _KEY_PATTERN.fullmatch(str(record.values[_KEY_COLUMN]).strip().lower())):
        raise DataError(f"{record.location}: {_KEY_COLUMN!r} is malformed. Restore the value, or delete the row")
    return SpanLabel(match[1].upper()), match[2]


def _get_correction(record: Record) -> SpanLabel | None:
    """Return the label of `record` if it differs from the automatic one. An empty cell restores that one."""
    automatic_label, _ = _parse_key(record)
    if not (spelling := parse_text_cell(record, "label")):
        return None
    if not (label := _LABEL_BY_SPELLING.get(spelling.lower())):
        try:
            label = SpanLabel.from_boolean(bool(parse_boolean_cell(record, "label")))
        except DataError:
            names = ", ".join(label.display_name for label in SpanLabel)
            raise DataError(f"{record.location}: 'label' must be one of {names}, not {spelling!r}") from None
    return label if label != automatic_label else None
