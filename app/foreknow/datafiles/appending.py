"""Atomic appends to a file that is shared by several threads or processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from filelock import lock_descriptor


@contextmanager
def open_for_append(path: Path, permissions: int = 0o666) -> Iterator[FileIO]:
    """Open `path` unbuffered and hold an exclusive lock on it. `permissions` applies to a new file."""
    with FileIO(path, "a+", opener=lambda name, flags: os.open(name, flags, permissions)) as file:
        with suppress(OSError):  # Pipes on macOS and some network file systems have no locks.
            lock_descriptor(file.fileno(), poll_interval=0.001)  # Closing the file releases the lock.
        yield file


def append_atomically(file: FileIO, data: bytes) -> None:
    """Append all of `data` to `file`. The caller must exclude other writers, as `open_for_append` does.

    Raises:
        OSError: If a write fails. The file is first truncated to its original size, if it supports truncation.
    """
    original_size = os.fstat(file.fileno()).st_size
    try:
        while data:
            data = data[os.write(file.fileno(), data) :]
    except OSError:
        with suppress(OSError):
            file.truncate(original_size)
        raise
