"""Serializes decision log rows, and appends them so that a partial row can't corrupt the next one."""

import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from foreknow.datafiles.appending import append_atomically, open_for_append
from foreknow.datafiles.tables.damaged_logs import TIMESTAMP_PATTERN
from foreknow.service.decision_log import csv_format

_CSV_ROW_START_PATTERN = re.compile(f"\n{TIMESTAMP_PATTERN},".encode())
_INITIAL_TAIL_BYTES = 4096
_MAX_OPEN_ATTEMPTS = 20  # Some network file systems have no stable inode numbers.


@contextmanager
def open_log(path: Path) -> Iterator[io.FileIO]:
    """Open and lock the log for appending. A new file is readable only by its owner."""
    for attempt_number in count(1):
        with open_for_append(path, 0o600) as file:
            # The previous holder of the lock may have replaced the file, to add columns.
            is_replaced = path.is_file() and not os.path.samestat(os.fstat(file.fileno()), path.stat())
            if not is_replaced or attempt_number == _MAX_OPEN_ATTEMPTS:
                yield file
                return


def append_row(path: Path, row: Mapping[str, Any]) -> None:
    """Append `row` as CSV or JSON Lines. `path` is reopened for each row, so the log can be rotated at any time.

    A failed write is rolled back. A partial row that a crash left is terminated, so it corrupts no other row. A CSV
    row has the columns of the file's header, whichever release wrote that.
    """
    with open_log(path) as file:
        file_size = os.fstat(file.fileno()).st_size
        if _is_csv(path):
            columns = csv_format.read_columns(file, list(row))
            prefix = _get_csv_prefix(file, file_size, csv_format.encode_header(row))
            data = prefix + csv_format.encode_row(map(row.get, columns))
        else:
            is_terminated = not file_size or _read_tail(file, file_size, 1) == b"\n"
            data = (b"" if is_terminated else b"\n") + json.dumps(row, ensure_ascii=False).encode() + b"\n"
        append_atomically(file, data)


def add_missing_columns(path: Path, row: Mapping[str, Any]) -> None:
    """Add the columns of `row` that a CSV log lacks, if `row` has a value in one of them."""
    if not _is_csv(path) or not path.is_file():
        return
    with open_log(path) as file:
        columns = csv_format.read_columns(file, list(row))
        missing_columns = [column for column in row if column not in columns]
        if any(row[column] for column in missing_columns):
            csv_format.add_columns(path, missing_columns)


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def _get_csv_prefix(file: io.FileIO, file_size: int, header: bytes) -> bytes:
    """Return the bytes to write before the next row: the rest of `header`, or the terminator of a partial row."""
    if not file_size:
        return header
    byte_count = _INITIAL_TAIL_BYTES
    while True:  # Read further back until the tail contains the start of the last row.
        rows = _CSV_ROW_START_PATTERN.split(_read_tail(file, file_size, byte_count))
        if len(rows) > 1 or byte_count >= file_size:
            break
        byte_count *= 8
    last_row = rows[-1]
    if len(rows) == 1 and header.startswith(last_row):
        return header[file_size:]
    if last_row.count(b'"') % 2:  # The row ends inside a quoted cell.
        return b'"\r\n'
    if last_row.endswith(b"\n"):
        return b""
    return b"\n" if last_row.endswith(b"\r") else b"\r\n"


def _read_tail(file: io.FileIO, file_size: int, byte_count: int) -> bytes:
    file.seek(max(0, file_size - byte_count))
    return file.readall()
