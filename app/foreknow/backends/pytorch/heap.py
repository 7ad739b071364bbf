"""Returning freed heap memory to the operating system."""

import ctypes
import sys
import time

_TRIM_INTERVAL_SECONDS = 10


class HeapTrimmer:
    """Calls glibc's `malloc_trim`. Batches of varying size fragment the heap, so the process would grow for hours."""

    def __init__(self) -> None:
        self._malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
        self._next_trim_time = 0.0

    def trim_if_due(self) -> None:
        """Trim the heap, unless that was done recently or the C library has no `malloc_trim`."""
        if self._malloc_trim and time.monotonic() >= self._next_trim_time:
            self._malloc_trim(0)
            self._next_trim_time = time.monotonic() + _TRIM_INTERVAL_SECONDS
