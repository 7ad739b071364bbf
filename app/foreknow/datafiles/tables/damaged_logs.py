"""Removal of the partial rows that a crash or a full disk leaves in a decision log, so that the rest can be read."""

import json
import logging
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

TIMESTAMP_PATTERN = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}\+00:00"  # the first column of every row

_LOG_DETECTION_BYTES = 2**20
_JSON_ROW_START = b'{"time": "'
_JSON_FRAGMENT = re.compile(rb'[^\n](?:(?!\{"time": ")[^\n])*+')
_CSV_HEADER = re.compile(rb"(time,question,[\w,]*,from_memory,[\w,]*,history)(,[^\r\n]*)?\r?\n")
_CSV_ROW_START = re.compile(f"{TIMESTAMP_PATTERN},".encode())
_UNTERMINATED_CELL = rb'"(?:[^"]++|"")*+'
_CELL = rb'(?:%s"|(?!")[^,\r\n]*+)' % _UNTERMINATED_CELL
_TRUNCATED_LIST_CELL = rb'(?="\[\{)%s(?<!\])"' % _UNTERMINATED_CELL  # The next append added the closing quote.


def remove_partial_rows(data: bytes, path: Path) -> bytes:
    """Remove the partial rows from `data`, the content of `path`, preserving line numbers. Logs a warning for each.

    A file that is not a decision log is returned unchanged. Operates on bytes, because a partial row may end inside a
    UTF-8 character.
    """
    start = len(BOM_UTF8) if data.startswith(BOM_UTF8) else 0
    header = _CSV_HEADER.match(data, start)
    partial_row_spans = _find_partial_csv_rows(data, header) if header else _find_partial_json_rows(data, start)
    kept_segments, position, line_number = [], 0, 1
    for row_start, row_end in partial_row_spans:
        line_number += data.count(b"\n", position, row_start)
        warn_of_partial_row(f"{path}, line {line_number}")
        newline_count = data.count(b"\n", row_start, row_end)
        kept_segments += [data[position:row_start], b"\n" * newline_count]
        position, line_number = row_end, line_number + newline_count
    return b"".join([*kept_segments, data[position:]])


def may_be_decision_log(path: Path) -> bool:
    """Return whether the start of `path` has a decision log's column name and timestamp format."""
    with path.open("rb") as file:
        data = file.read(_LOG_DETECTION_BYTES)
    return b"from_memory" in data and bool(re.search(TIMESTAMP_PATTERN.encode(), data))


def is_decision_log(path: Path) -> bool:
    """Return whether `path` is a readable file that starts as the server writes a log, whatever its name."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                line = file.readline(_LOG_DETECTION_BYTES).removeprefix(BOM_UTF8)
            return bool(_CSV_HEADER.match(line)) or (line.startswith(_JSON_ROW_START) and b'"from_memory": ' in line)
    return False


def is_merged_log_row(columns: Sequence[str], cells: Sequence[Any]) -> bool:
    """Return whether a spreadsheet saved a partial row and the next row as one row that overflows the header."""
    overflows_header = any(cell and not any(columns[index : index + 1]) for index, cell in enumerate(cells))
    return overflows_header and any(re.search(TIMESTAMP_PATTERN, str(cell)) for cell in cells[1:])


def warn_of_partial_row(location: str) -> None:
    """Log that the partial row at `location` was skipped."""
    logger.warning("%s: skipped a partially written row of the decision log", location)


def _find_partial_json_rows(data: bytes, start: int) -> Iterator[tuple[int, int]]:
    """Yield the byte span of each truncated row, if `data` is a JSON Lines decision log."""
    first_fragment = _JSON_FRAGMENT.match(data, start) if b'"from_memory": ' in data else None
    if first_fragment and _is_json_row_start(first_fragment[0]):
        for fragment in _JSON_FRAGMENT.finditer(data, start):
            row = fragment[0].rstrip(b"\r")
            if _is_json_row_start(row) and _is_truncated_json(row):
                yield fragment.span()


def _is_json_row_start(fragment: bytes) -> bool:
    return bool(fragment) and _JSON_ROW_START.startswith(fragment[: len(_JSON_ROW_START)])


def _is_truncated_json(row: bytes) -> bool:
    """Return whether `row` is JSON that ends prematurely.

    False for a syntax error before the last token, such as a mistyped label, which the table reader must report.
    """
    try:
        json.loads(row.decode(errors="replace"))
    except json.JSONDecodeError as error:
        return error.msg.startswith("Unterminated") or not re.search("[,}]", error.doc[error.pos :])
    except ValueError, RecursionError:
        pass
    return False


def _find_partial_csv_rows(data: bytes, header: re.Match[bytes]) -> Iterator[tuple[int, int]]:
    """Yield the byte span of each truncated row of a CSV decision log."""
    comma_count, added_column_count = header[1].count(b","), (header[2] or b"").count(b",")
    # At most one timestamp; the logged cells, ending with `history` (a list or empty); then claims and added cells.
    complete_row = re.compile(
        rb'[^,\r\n]{0,29}(?:,%s){%d}(?:(?<=[,\]])|(?<=\]"))(?:,(?!%s)%s){0,%d}(?:\r\n?|\n|\Z)'
        % (_CELL, comma_count, _TRUNCATED_LIST_CELL, _CELL, added_column_count)
    )
    partial_row = re.compile(
        rb"(?=\d)(?:%s,){0,%d}(?:%s|%s)[\r\n]*" % (_CELL, comma_count + added_column_count, _CELL, _UNTERMINATED_CELL)
    )
    position = header.end()
    while position < len(data):
        if row := complete_row.match(data, position):
            position = row.end()
            continue
        next_row = _CSV_ROW_START.search(data, position + 1)
        end = next_row.start() if next_row else len(data)
        if partial_row.fullmatch(data, position, end):
            yield position, end
        position = end
