"""Atomic replacement of a file's content."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

_PARTIAL_SUFFIX = ".partial"


@contextmanager
def write_atomically(path: Path, permissions: int = 0o666) -> Iterator[BinaryIO]:
    """Open a temporary file, and rename it to `path` if the block succeeds. Otherwise `path` is left unchanged.

    Args:
        path: The file to create or replace. Its directory must exist.
        permissions: The file's mode, before the umask is applied.
    """
    temporary_path = path.with_name(f".{uuid4().hex}{_PARTIAL_SUFFIX}")
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, permissions)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # After a power loss, the new name must not refer to unwritten data.
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def delete_partial_files(directory: Path) -> None:
    """Delete the temporary files that killed writers left in `directory`. No writer may be active there."""
    for path in directory.glob(f".*{_PARTIAL_SUFFIX}"):
        path.unlink(missing_ok=True)
