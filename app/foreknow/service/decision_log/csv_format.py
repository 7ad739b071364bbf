"""Encodes the rows of a CSV decision log, and adds columns to a log that an earlier release started."""

import csv
import io
import json
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from foreknow.datafiles.atomic_write import write_atomically
from foreknow.datafiles.tables.reader import escape_formula, normalize_column_name

_MAX_HEADER_BYTES = 4096


def encode_row(cells: Iterable[Any]) -> bytes:
    """Encode one row with its terminator. A list becomes JSON, and no cell can be evaluated as a formula."""
    buffer = io.StringIO()
    csv.writer(buffer).writerow(
        escape_formula(json.dumps(cell, ensure_ascii=False) if isinstance(cell, list) else cell) for cell in cells
    )
    return buffer.getvalue().encode()


def encode_header(columns: Iterable[str]) -> bytes:
    return "\ufeff".encode() + encode_row(columns)  # Excel detects UTF-8 only by the BOM.


def read_columns(file: io.FileIO, default_columns: Sequence[str]) -> Sequence[str]:
    """Return the columns in the header of `file`, or `default_columns` if it has no complete header of a log."""
    if not os.fstat(file.fileno()).st_size:
        return default_columns
    file.seek(0)
    data = file.read(_MAX_HEADER_BYTES)
    if encode_header(default_columns).startswith(data):
        return default_columns
    header = next(csv.reader(data.decode("utf-8-sig", errors="replace").splitlines()), [])
    columns = list(map(normalize_column_name, header))
    return columns if "question" in columns else default_columns


def add_columns(path: Path, columns: Sequence[str]) -> None:
    """Atomically replace the log with a copy whose header ends in `columns`, and whose rows end in empty cells.

    All existing bytes, the mode and the owner are kept. The caller must exclude other writers.
    """
    file_status = path.stat()
    # Latin-1 maps each byte to one character, so even a row that ends inside a UTF-8 sequence is copied unchanged.
    with path.open(encoding="latin-1", newline="") as source, write_atomically(path.resolve(), 0o600) as target:
        if os.name == "posix":
            os.fchown(target.fileno(), file_status.st_uid, file_status.st_gid)
        os.fchmod(target.fileno(), stat.S_IMODE(file_status.st_mode))
        rows = _split_rows(source)
        header_text, column_count = next(rows)
        target.write(_append_cells(header_text, columns))
        for text, cell_count in rows:
            is_complete = cell_count == column_count
            target.write(_append_cells(text, [""] * len(columns) if is_complete else []))


def _split_rows(lines: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Yield the original text and the cell count of each CSV row, which may span several `lines`."""
    row_lines: list[str] = []

    def record_lines() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    for cells in csv.reader(record_lines()):
        yield "".join(row_lines), len(cells)
        row_lines.clear()


def _append_cells(row_text: str, cells: Sequence[str]) -> bytes:
    content = row_text.rstrip("\r\n")
    return (",".join([content, *cells]) + row_text[len(content) :]).encode("latin-1")
