"""The file of marks beside a decision log: its name, its row format, and reading it."""

import gzip
import logging
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import AwareDatetime, BaseModel, ValidationError

from foreknow.datafiles.text_files import convert_read_errors
from foreknow.errors import DataError

logger = logging.getLogger(__name__)

_FEEDBACK_SUFFIX = ".feedback.jsonl"


class Mark(BaseModel):
    """One line of a feedback file. The field names are a stored format."""

    time: AwareDatetime
    id: str
    correct: bool
    answers: list[str] | None = None


def get_feedback_path(log_path: Path) -> Path:
    """Return the file to which the server appends the marks of `log_path`."""
    return log_path.with_suffix(_FEEDBACK_SUFFIX)


def is_feedback_file(path: Path) -> bool:
    """Return whether `path` has the name of a feedback file, with or without a suffix from log rotation."""
    return _FEEDBACK_SUFFIX in path.name and not path.name.startswith(".")


def read_latest_marks(directories: Iterable[Path]) -> dict[str, Mark]:
    """Read all feedback files in `directories`, and return the latest mark for each reply ID.

    Raises:
        DataError: A directory or a file is unreadable.
    """
    marks: list[Mark] = []
    for directory in directories:
        with convert_read_errors(directory):
            paths = sorted(filter(is_feedback_file, directory.iterdir()))
        for path in paths:
            marks += _read_marks(path)
    return {mark.id: mark for mark in sorted(marks, key=lambda mark: mark.time)}


def _read_marks(path: Path) -> Iterator[Mark]:
    """Yield the marks of one file. An invalid line, such as a crash leaves, is skipped with a warning."""
    invalid_line_numbers = []
    with convert_read_errors(path), gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        try:
            for line_number, line in enumerate(file, 1):
                try:
                    yield Mark.model_validate_json(line)
                except ValidationError:
                    if line.strip():
                        invalid_line_numbers.append(line_number)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DataError(f"Can't decompress {path}: {error}") from error
    if invalid_line_numbers:
        logger.warning(
            "%s: skipped %d lines that are not complete marks (first: line %d)",
            path,
            len(invalid_line_numbers),
            invalid_line_numbers[0],
        )
