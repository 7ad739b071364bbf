"""Detection of a write to a file from the file's metadata."""

import os
from typing import NamedTuple

# A second write within a file system's timestamp resolution leaves the timestamps unchanged. FAT's is the coarsest.
MAX_TIMESTAMP_RESOLUTION_NS = 2 * 10**9
_CLOCK_TICK_NS = 20 * 10**6  # an upper bound on the update interval of the clock that kernels use for timestamps


class FileSignature(NamedTuple):
    """The metadata that a write changes. `cp -p` and `rsync` restore `mtime_ns`, but never `ctime_ns`."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @property
    def resolution_ns(self) -> int:
        """An upper bound on the time after a write during which another write can leave the signature unchanged."""
        has_subsecond_timestamps = self.mtime_ns % 10**9 or self.ctime_ns % 10**9
        return _CLOCK_TICK_NS if has_subsecond_timestamps else MAX_TIMESTAMP_RESOLUTION_NS


def get_file_signature(stat_result: os.stat_result) -> FileSignature:
    return FileSignature(stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns)
