"""Simulation of a full disk through `RLIMIT_FSIZE`."""

import resource
from contextlib import contextmanager


@contextmanager
def limit_file_size(byte_count):
    """Make writes beyond `byte_count` bytes of any file fail after a partial write, as they do on a full disk."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
