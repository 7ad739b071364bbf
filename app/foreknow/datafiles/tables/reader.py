"""A lenient table reader that detects the format, encoding, delimiter and header row of a file."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from foreknow.datafiles.tables.binary import read_sheets
from foreknow.datafiles.tables.damaged_logs import (
    is_decision_log,
    is_merged_log_row,
    may_be_decision_log,
    remove_partial_rows,
    warn_of_partial_row,
)
from foreknow.datafiles.tables.public_datasets import flatten_squad
from foreknow.datafiles.text_files import convert_read_errors, decode_text, read_bytes, stream_lines
from foreknow.errors import DataError

type _Row = tuple[str, Sequence[Any]]  # the position in the file, such as "line 3", and the cells

_BINARY_SUFFIXES = (".parquet", ".xlsx")
_PLAIN_TEXT_SUFFIXES = (".txt", "")
_TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", *_PLAIN_TEXT_SUFFIXES)
_SUPPORTED_FORMATS = ".jsonl, .json, .csv, .tsv, .txt, .parquet or .xlsx"
_DECISION_LOG_COLUMNS = ("id", "time", "score")  # Another table may have several columns with such a name.
_DELIMITERS = ",;\t|"
_SINGLE_COLUMN_DELIMITER = "\x1f"  # a control character, so that no line is split
_HEADER_SEARCH_ROWS = 30  # Titles and notes may precede the header.
_MAX_BUFFERED_BYTES = 2**23  # A larger text file is streamed.
_JSON_BATCH_LINES = 100
_CODE_FENCE = re.compile(r"(?m)\A\s*```\w*$|^```\s*\Z")  # around a table that was pasted from a chat
_FORMULA_PREFIX = re.compile(r"'*[=+\-@\t\r]")
csv.field_size_limit(2**31 - 1)  # A corpus may have a whole article in one cell.


class Record(NamedTuple):
    """One data row of a table."""

    location: str  # the file and the line or row, for error messages
    values: dict[str, Any]  # the non-empty cells, by normalized column name


class TableReader:
    """Reads a CSV, TSV, plain text, JSON, JSON Lines, Parquet or Excel file into `Record` objects.

    Args:
        path: The file to read. Its suffix selects the format.
        required_column: The column that every row must have. It also identifies the header row.
        optional_columns: The other columns to read.
        keep_all_columns: Whether to also read the scalar cells of all remaining named columns.
        skip_empty_rows: Whether to skip a row whose `required_column` cell is empty, instead of raising an error.
        rename_columns: Maps the normalized names of a header to the names to use.

    Attributes:
        header: The original spelling of each column name, by normalized name. Set while reading; stays empty for
            JSON and for plain text without a header.
    """

    def __init__(
        self,
        path: Path,
        required_column: str,
        optional_columns: Collection[str],
        keep_all_columns: bool = False,
        skip_empty_rows: bool = False,
        rename_columns: Callable[[list[str]], list[str]] = list,
    ) -> None:
        self.header: dict[str, Any] = {}
        self._path = path
        self._required_column = required_column
        self._known_columns = {required_column, *optional_columns}
        self._keep_all_columns = keep_all_columns
        self._skip_empty_rows = skip_empty_rows
        self._rename_columns = rename_columns

    def read_records(self) -> list[Record]:
        """Return all rows of `iterate_records`."""
        return list(self.iterate_records())

    def iterate_records(self) -> Iterator[Record]:
        """Yield the non-blank data rows. Only a workbook, a decision log or one JSON document is held in memory whole.

        Raises:
            DataError: If the file is unreadable or malformed. The message gives the line or row.
        """
        suffix = self._path.suffix.lower()
        if suffix in _BINARY_SUFFIXES:
            return self._read_binary_table(suffix)
        if suffix not in _TEXT_SUFFIXES and self._path.is_file():
            if not is_decision_log(self._path):
                raise DataError(f"{self._path}: can't read {suffix} files; use {_SUPPORTED_FORMATS}")
            suffix = ""  # The suffix of a rotated log, such as ".1", doesn't give its format.
        lines = self._read_lines()
        first_lines = list(islice(lines, _HEADER_SEARCH_ROWS))
        is_plain_text = suffix in _PLAIN_TEXT_SUFFIXES
        if "json" in suffix or (is_plain_text and "\n".join(first_lines).lstrip().startswith(('{"', "[{"))):
            return self._parse_json(chain(first_lines, lines))
        header = self._detect_header(first_lines)
        return self._parse_delimited_text(chain(first_lines, lines), header, is_header_optional=is_plain_text)

    def _read_lines(self) -> Iterator[str]:
        with convert_read_errors(self._path):
            if self._path.stat().st_size > _MAX_BUFFERED_BYTES and not may_be_decision_log(self._path):
                return stream_lines(self._path)
        text = decode_text(remove_partial_rows(read_bytes(self._path), self._path), self._path)
        return iter(_CODE_FENCE.sub("", text).split("\n"))

    def _parse_json(self, lines: Iterator[str]) -> Iterator[Record]:
        """Parse JSON or JSON Lines: any sequence of objects and arrays of objects."""
        for line_number, document in self._decode_json_documents(lines):
            try:
                value = flatten_squad(document)
            except (KeyError, TypeError, AttributeError) as error:
                raise self._build_error(f"line {line_number}", f"not SQuAD's layout ({error!r})") from error
            if isinstance(value, dict) and len(value) == 1:
                [wrapped_value] = value.values()
                if isinstance(wrapped_value, list):  # {"questions": [...]}
                    value = wrapped_value
            if isinstance(value, list):
                for item_number, item in enumerate(value, 1):
                    yield from self._parse_json_item(f"item {item_number}", item)
            else:
                yield from self._parse_json_item(f"line {line_number}", value)

    def _decode_json_documents(self, lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
        """Yield the first line number and the value of each top-level JSON document in `lines`."""
        decoder = json.JSONDecoder()
        text, start, line_number = "", 0, 1  # `text[start:]` is not decoded yet, and starts in line `line_number`.
        while True:
            while text[start : start + 1].isspace():
                line_number += text[start] == "\n"
                start += 1
            try:
                document, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                # No token spans lines, so an incomplete document fails at the end of `text`. Doubling the number of
                # lines keeps the time for a long document linear.
                line_count = max(_JSON_BATCH_LINES, text.count("\n", start))
                if error.pos == len(text) and (next_lines := list(islice(lines, line_count))):
                    text, start = text[start:] + "\n".join(next_lines) + "\n", 0
                    continue
                if start == len(text):
                    return
                line_number += text.count("\n", start, min(error.pos, len(text) - 1))
                raise self._build_error(f"line {line_number}", f"not valid JSON ({error.msg})") from error
            except (ValueError, RecursionError) as error:
                message = "JSON nested too deeply, or an integer with too many digits"
                raise self._build_error(f"line {line_number}", message) from error
            yield line_number, document
            line_number += text.count("\n", start, end)
            start = end

    def _parse_json_item(self, position: str, item: Any) -> Iterator[Record]:
        if isinstance(item, str):
            item = {self._required_column: item}
        if not isinstance(item, dict):
            raise self._build_error(position, f"expected an object with a {self._required_column!r} field")
        yield from self._parse_row(position, self._normalize_header(item), list(item.values()))

    def _parse_delimited_text(
        self, lines: Iterator[str], detected_header: tuple[int, str] | None, is_header_optional: bool
    ) -> Iterator[Record]:
        """Parse CSV or TSV. If an optional header is absent, each line is one value of the required column."""
        if detected_header:
            header_index, delimiter = detected_header
            rows = self._split_lines(islice(lines, header_index, None), header_index + 1, delimiter)
            _, header = next(rows)
            yield from self._parse_rows(header, rows)
        elif is_header_optional:
            for line_number, line in enumerate(lines, 1):
                yield from self._parse_row(f"line {line_number}", [self._required_column], [line])
        else:
            raise self._build_missing_header_error(line for line in lines if line.strip())

    def _detect_header(self, lines: list[str]) -> tuple[int, str] | None:
        """Return the line index and the delimiter that give the most known columns. The first wins a tie.

        A statistical sniffer such as clevercsv splits a single column of questions at its commas, and is misled by a
        title above the header.
        """
        best_score, best_header = 0, None
        for index, line in enumerate(lines):
            for delimiter in _DELIMITERS:
                score = self._score_header([cell.strip().strip('"') for cell in line.split(delimiter)])
                if score > best_score:
                    best_score = score
                    best_header = index, delimiter if delimiter in line else _SINGLE_COLUMN_DELIMITER
        return best_header

    def _split_lines(self, lines: Iterable[str], line_number: int, delimiter: str) -> Iterator[_Row]:
        """Split `lines`, which start at `line_number`, into rows of cells. A quoted cell may span several lines."""
        row_lines: list[str] = []

        def record_line(line: str) -> str:
            row_lines.append(line)
            return line + "\n"

        reader = csv.reader(map(record_line, lines), delimiter=delimiter, skipinitialspace=True, strict=True)
        while True:
            position = f"line {line_number}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if len(row_lines) > 1 or "expected after" not in str(error):
                    raise self._build_error(position, f"can't be split into cells: {error}") from error
                # In a line such as `"Hey Jude" was sung by whom?`, the quotes are part of the text.
                cells = row_lines[0].split(delimiter)
            if cells is None:
                return
            yield position, cells
            line_number += len(row_lines)
            row_lines.clear()

    def _read_binary_table(self, suffix: str) -> Iterator[Record]:
        """Read a Parquet file, or every sheet of a workbook that has a header."""
        first_row_number = 1 if suffix == ".xlsx" else 0  # A Parquet file's column names are not a numbered row.
        searched_rows: list[Sequence[Any]] = []
        has_header = False
        for sheet in read_sheets(self._path):
            sheet_rows = iter(sheet.rows)
            first_rows = list(islice(sheet_rows, _HEADER_SEARCH_ROWS))
            searched_rows += first_rows
            scores = list(map(self._score_header, first_rows))
            if not any(scores):
                continue
            has_header = True
            header_index = scores.index(max(scores))
            header = first_rows[header_index]
            padding = [None] * (sheet.column_count - len(header))
            rows = (
                (f"{sheet.position_prefix}row {row_number}", cells)
                for row_number, cells in enumerate(chain(first_rows, sheet_rows), first_row_number)
            )
            yield from self._parse_rows([*header, *padding], islice(rows, header_index + 1, None))
        if not has_header:
            raise self._build_missing_header_error(", ".join(map(str, cells)) for cells in searched_rows if any(cells))

    def _parse_rows(self, header: Sequence[Any], rows: Iterable[_Row]) -> Iterator[Record]:
        """Convert the `rows` below `header`, skipping repeated headers, which concatenated files contain."""
        columns = self._normalize_header(header)
        self.header = dict(zip(columns, header, strict=True))
        has_log_columns = "from_memory" in columns
        header_cells = list(filter(None, header))
        for position, cells in rows:
            if has_log_columns and is_merged_log_row(columns, cells):
                warn_of_partial_row(f"{self._path}, {position}")
            elif not all(map(_is_empty, cells[len(header) :])):
                raise self._build_error(
                    position,
                    f"{len(cells)} cells but {len(header)} columns; quote any cell that contains the delimiter",
                )
            elif list(filter(None, cells)) != header_cells:
                yield from self._parse_row(position, columns, cells)

    def _parse_row(self, position: str, columns: Sequence[str], cells: Sequence[Any]) -> Iterator[Record]:
        """Yield the record of one row, or nothing if the row is blank or skipped."""
        if all(map(_is_empty, cells)):
            return
        values: dict[str, Any] = {}
        for column, cell in zip(columns, cells, strict=False):
            is_extra_scalar = self._keep_all_columns and column and not isinstance(cell, list | dict)
            is_log_column = column in _DECISION_LOG_COLUMNS and "from_memory" in columns
            if not (column in self._known_columns or is_extra_scalar or is_log_column) or _is_empty(cell):
                continue
            if values.setdefault(column, cell) != cell:
                raise self._build_error(position, f"two columns are named {column!r}, and their values differ")
        if self._required_column not in values:
            if self._skip_empty_rows and self._required_column in columns:
                return
            raise self._build_error(position, f"{self._required_column!r} is missing or empty")
        yield Record(f"{self._path}, {position}", values)

    def _normalize_header(self, header: Iterable[Any]) -> list[str]:
        return self._rename_columns(list(map(normalize_column_name, header)))

    def _score_header(self, cells: Sequence[Any]) -> int:
        """Count the known column names in `cells`, or return 0 if the required column is not among them."""
        columns = set(self._normalize_header(cells))
        return len(columns & self._known_columns) if self._required_column in columns else 0

    def _build_error(self, position: str, message: str) -> DataError:
        return DataError(f"{self._path}, {position}: {message}")

    def _build_missing_header_error(self, non_blank_lines: Iterator[str]) -> DataError:
        message = f"{self._path} has no column named {self._required_column!r}"
        if (first_line := next(non_blank_lines, None)) is not None:
            message += f"; it starts with {first_line[:80]!r}"
        return DataError(message)


def normalize_column_name(cell: Any) -> str:
    """Convert a header cell to snake case: "Held out" becomes "held_out"."""
    return re.sub(r"[\s-]+", "_", str(cell or "").strip().lower())


def escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula (CSV injection)."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) else cell


def unescape_formula(cell: Any) -> Any:
    """Invert `escape_formula`."""
    return cell.removeprefix("'") if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) else cell


def _is_empty(cell: Any) -> bool:
    is_nan = cell != cell
    return cell is None or is_nan or (isinstance(cell, str) and not cell.strip())
