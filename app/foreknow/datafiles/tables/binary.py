"""Readers for the binary table formats: Parquet files and Excel workbooks."""

import io
import re
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime, timedelta
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from foreknow.datafiles.text_files import convert_read_errors, read_bytes
from foreknow.errors import DataError

_PARQUET_BATCH_ROWS = 20_000
_MAX_SHEET_ROWS = 2**20  # Excel's limit
_MAX_UNCOMPRESSED_BYTES = 2**30
_NUMERIC_DATE_FORMAT = re.compile(r"(?<![dm])[dm]{1,2}\W+[dm]{1,2}\W+y+", re.IGNORECASE)
_YEAR_FORMAT = re.compile(r"yy+", re.IGNORECASE)


class Sheet(NamedTuple):
    """A sheet of a workbook, or a Parquet file, whose first row then contains the column names."""

    position_prefix: str  # for error messages: "sheet Quiz, "
    rows: Iterable[Sequence[Any]]  # A workbook omits trailing empty cells.
    column_count: int


def read_sheets(path: Path) -> list[Sheet]:
    """Read each sheet of `path`. The rows of a Parquet file are read in batches, during the iteration over them.

    Raises:
        DataError: If the file is unreadable or corrupt, or the `tables` extra is not installed.
    """
    if path.suffix.lower() == ".parquet":
        rows = _stream_parquet_rows(path)
        columns = next(rows)
        return [Sheet("", chain([columns], rows), len(columns))]
    data = read_bytes(path)
    with _convert_format_errors(path):
        return _read_workbook(data)


@contextmanager
def _convert_format_errors(path: Path) -> Iterator[None]:
    suffix = path.suffix.lower()
    try:
        yield
    except ImportError as error:
        raise DataError(f"Reading {suffix} files requires the `tables` extra; install foreknow[tables]") from error
    except Exception as error:  # Neither library has a base class for its errors.
        raise DataError(f"{path} is not a readable {suffix} file: {error}") from error


@contextmanager
def _open_temporary_copy(path: Path) -> Iterator[BinaryIO]:
    with convert_read_errors(path), path.open("rb") as file, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        yield copy


def _stream_parquet_rows(path: Path) -> Iterator[Sequence[Any]]:
    # polars maps its input into memory, so overwriting the original meanwhile would kill this process with SIGBUS.
    with _open_temporary_copy(path) as file, _convert_format_errors(path):
        import polars

        try:
            table = polars.scan_parquet(file)
            yield table.collect_schema().names()
            # A slice is decoded alone, even if its row group has a million rows.
            for offset in count(0, _PARQUET_BATCH_ROWS):
                batch = table.slice(offset, _PARQUET_BATCH_ROWS).collect()
                yield from batch.iter_rows()
                if batch.height < _PARQUET_BATCH_ROWS:
                    return
        except polars.exceptions.PanicException as error:  # It derives from BaseException, not Exception.
            raise ValueError(str(error)) from error


def _read_workbook(data: bytes) -> list[Sheet]:
    import openpyxl

    if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()) > _MAX_UNCOMPRESSED_BYTES:
        raise ValueError(f"it decompresses to over {_MAX_UNCOMPRESSED_BYTES} bytes; save it as CSV")
    sheets = []
    with (
        warnings.catch_warnings(action="ignore", category=UserWarning),  # about features that saving would drop
        closing(openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)) as workbook,
    ):
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # Some writers declare too small a range, which would drop cells.
            rows = sheet.iter_rows()
            formatted_rows = [list(map(_format_cell, row)) for row in islice(rows, _MAX_SHEET_ROWS)]
            sheets.append(Sheet(f"sheet {sheet.title}, ", formatted_rows, max(map(len, formatted_rows), default=0)))
            if next(rows, None) is not None:
                raise ValueError(f"sheet {sheet.title} has a row number above {_MAX_SHEET_ROWS}")
    return sheets


def _format_cell(cell: Any) -> str | None:
    """Return the text that Excel displays, but with four-digit years, and with all-numeric dates in ISO 8601 order."""
    from openpyxl.utils.escape import unescape
    from xlfmt import format_value  # type: ignore[import-untyped]

    value = cell.value
    if value is None or cell.data_type == "e":  # an error value, such as #N/A
        return None
    if isinstance(value, str):
        return unescape(value)
    if type(value) is int and cell.number_format == "General":  # This format rounds at 12 or more digits.
        return str(value)
    if isinstance(value, datetime) and value.year < 1900:  # Excel shows ####; other programs allow these.
        return value.date().isoformat()
    number_format = _YEAR_FORMAT.sub("yyyy", _NUMERIC_DATE_FORMAT.sub("yyyy-mm-dd", cell.number_format))
    return str(format_value(value / timedelta(days=1) if isinstance(value, timedelta) else value, number_format))
