"""File reading with encoding detection, and with errors that include the path."""

import codecs
import io
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import chardet

from foreknow.errors import DataError

# Unicode and Windows code pages only: given all of its encodings, chardet misdetects short Windows-1252 files.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256"),
    *("cp874", "cp932", "cp949", "gb18030", "big5hkscs"),
)
_MIN_CONFIDENCE = 0.1  # required if the decoded text differs from the Windows-1252 decoding
_BLOCK_BYTES = 2**20


@contextmanager
def convert_read_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` from reading `path` to a `DataError`."""
    try:
        yield
    except OSError as error:
        raise DataError(f"Can't read {path}: {error.strerror}") from error


def read_bytes(path: Path) -> bytes:
    """Read `path`, converting an `OSError` to a `DataError`."""
    with convert_read_errors(path):
        return path.read_bytes()


def read_text(path: Path) -> str:
    """Read `path` and decode it with `decode_text`."""
    return decode_text(read_bytes(path), path)


def decode_text(data: bytes, path: Path) -> str:
    """Detect the encoding of `data`, the content of `path`, and decode it with universal newlines.

    Raises:
        DataError: If `data` is invalid in the detected encoding, or the encoding is ambiguous.
    """
    encoding = _detect_encoding(data, path)
    try:
        return io.StringIO(data.decode(encoding), newline=None).read()
    except UnicodeDecodeError as error:
        raise _build_decoding_error(path, error) from error


def stream_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a seekable file without their terminators, in bounded memory.

    The encoding is detected as in `decode_text`, but from the first block that is not ASCII.
    """
    with convert_read_errors(path), path.open("rb") as file:
        blocks = iter(partial(file.read, _BLOCK_BYTES), b"")
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")  # NUL: UTF-16
        encoding = _detect_encoding(sample + file.read(_BLOCK_BYTES), path)
        file.seek(0)
        line_count = 0
        try:
            with io.TextIOWrapper(file, encoding) as lines:
                for line in lines:
                    line_count += 1
                    yield line.removesuffix("\n")
        except UnicodeDecodeError as error:
            raise _build_decoding_error(path, error, line_count) from error


def _detect_encoding(data: bytes, path: Path) -> str:
    """Return the encoding of `data`, which may end inside a character."""
    if data.startswith(BOM_UTF8):
        return "utf-8-sig"  # chardet ignores a BOM if invalid bytes follow, which would corrupt the valid characters.
    detection = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False)
    encoding = detection["encoding"] or "utf-8"
    if detection["confidence"] < _MIN_CONFIDENCE:
        with suppress(UnicodeDecodeError):  # The caller reports the line.
            if not data.decode("cp1252", "replace").startswith(codecs.getincrementaldecoder(encoding)().decode(data)):
                raise DataError(f"{path}: the text is not UTF-8, and its encoding is ambiguous; save the file as UTF-8")
    return encoding


def _build_decoding_error(path: Path, error: UnicodeDecodeError, previous_line_count: int = 0) -> DataError:
    line_number = previous_line_count + error.object.count(b"\n", 0, error.start) + 1
    return DataError(f"{path}, line {line_number}: the text is not UTF-8; save the file as UTF-8")
