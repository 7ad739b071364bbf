"""A cache of NumPy arrays on disk, which processes share through memory mapping.

An entry is one file: the arrays' data, each at an aligned offset; a JSON index; the index's size; and a checksum of
all of these. An entry is never modified, only replaced or deleted, so readers take no lock. safetensors is not used
because it neither aligns each array nor detects corruption.
"""

import json
import logging
import mmap
import os
import shutil
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock, Timeout
from huggingface_hub import cached_assets_path

from foreknow.datafiles.atomic_write import delete_partial_files, write_atomically

logger = logging.getLogger(__name__)

type NamedArrays = dict[str, np.ndarray[Any, Any]]

_FORMAT_VERSION = 1  # Part of an entry's file name.
_ENTRY_SUFFIX = ".arrays"
_ALIGNMENT_BYTES = 64
_INDEX_SIZE = struct.Struct("<Q")
_CHECKSUM_BYTES = 16
_MAX_UNUSED_SECONDS = 30 * 24 * 3600
_LOCK_WARNING_SECONDS = 5


def load_or_create_arrays(namespace: str, key: str, create_arrays: Callable[[], NamedArrays]) -> NamedArrays:
    """Return the arrays stored under `key`. If the entry is missing or corrupted, create and store them first.

    Args:
        namespace: A directory name. One process at a time creates an entry in a namespace, and the others wait, so
            `create_arrays` must not call this function with the same `namespace`.
        key: Must cover every input of `create_arrays`, including the version of its algorithm.
        create_arrays: Returns arrays of numeric or boolean dtypes. If it raises, nothing is stored.

    Returns:
        Read-only, C-contiguous, 64-byte-aligned views of the memory-mapped entry. If the entry can't be stored, as on
        a full or read-only disk, the result of `create_arrays` itself.
    """
    file_name = xxhash.xxh3_128_hexdigest(json.dumps([_FORMAT_VERSION, key]).encode()) + _ENTRY_SUFFIX
    created_arrays = None
    with ExitStack() as stack:
        try:
            path = cached_assets_path("foreknow", "arrays", namespace) / file_name
            if (stored_arrays := _read_entry(path)) is not None:
                return stored_arrays
            stack.enter_context(_acquire_lock(path.parent))
            if (stored_arrays := _read_entry(path)) is not None:  # The previous lock holder created it.
                return stored_arrays
        except (OSError, ValueError) as error:  # `cached_assets_path` raises ValueError if a parent is a file.
            _log_cache_failure(namespace, error)
        else:
            created_arrays = create_arrays()
            try:
                _evict_entries(path, sum(array.nbytes for array in created_arrays.values()))
                _write_entry(path, created_arrays)
            except OSError as error:
                _log_cache_failure(namespace, error)
            else:
                return _read_entry(path) or created_arrays
    return create_arrays() if created_arrays is None else created_arrays


def _acquire_lock(directory: Path) -> AbstractContextManager[object]:
    """Acquire the write lock of `directory`. Return a context manager that releases it."""
    lock = FileLock(directory / "lock", mode=0o600)
    try:
        return lock.acquire(timeout=_LOCK_WARNING_SECONDS)
    except Timeout:
        logger.warning("Waiting for another process that is writing to %s", directory)
    return lock.acquire()


def _read_entry(path: Path) -> NamedArrays | None:
    """Map the entry at `path` and record its use. Return None if it is missing, unreadable or corrupted."""
    try:
        with path.open("rb") as file:
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError, ValueError:  # An empty file can't be mapped.
        return None
    payload, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    if xxhash.xxh3_128_digest(payload) != checksum:
        return None
    with suppress(OSError):  # An entry on a read-only disk is still valid.
        os.utime(path)
    index_end = len(payload) - _INDEX_SIZE.size
    (index_size,) = _INDEX_SIZE.unpack(payload[index_end:])
    index = json.loads(bytes(payload[index_end - index_size : index_end]))
    return {name: np.ndarray(shape, dtype, payload, offset) for name, (shape, dtype, offset) in index.items()}


def _write_entry(path: Path, arrays: NamedArrays) -> None:
    checksum = xxhash.xxh3_128()
    with write_atomically(path, permissions=0o600) as file:
        for chunk in _serialize_arrays(arrays):
            checksum.update(chunk)
            file.write(chunk)
        file.write(checksum.digest())


def _serialize_arrays(arrays: NamedArrays) -> Iterator[bytes | memoryview]:
    """Yield an entry's content without its checksum. Only non-contiguous arrays are copied, one at a time."""
    index, offset = {}, 0
    for name, array in arrays.items():
        if array.dtype.kind not in "biufc":
            raise TypeError(f"The array {name!r} has dtype {array.dtype}; expected a numeric or boolean dtype")
        index[name] = array.shape, array.dtype.str, offset
        padding = bytes(-array.nbytes % _ALIGNMENT_BYTES)
        yield array.ravel().view(np.uint8).data
        yield padding
        offset += array.nbytes + len(padding)
    index_json = json.dumps(index).encode()
    yield index_json + _INDEX_SIZE.pack(len(index_json))


def _evict_entries(new_path: Path, new_size: int) -> None:
    """Delete partial files, expired entries, and the least recently used entries that exceed the size limit.

    The limit of a namespace, with the new entry, is half of the disk space that would be free without the namespace.
    The caller must hold the write lock. A process that has mapped a deleted entry is unaffected.

    Raises:
        OSError: `new_size` alone exceeds the limit.
    """
    directory = new_path.parent
    delete_partial_files(directory)
    new_path.unlink(missing_ok=True)  # a corrupted entry
    entries = {path: path.stat() for path in directory.glob(f"*{_ENTRY_SUFFIX}")}
    size_limit = (shutil.disk_usage(directory).free + sum(entry.st_size for entry in entries.values())) // 2
    if new_size > size_limit:
        raise OSError(f"{new_size} bytes would take more than half of the free space in {directory}")
    total_size = new_size
    for path, entry in sorted(entries.items(), key=lambda item: item[1].st_mtime_ns, reverse=True):
        total_size += entry.st_size
        if total_size > size_limit or time.time() - entry.st_mtime > _MAX_UNUSED_SECONDS:
            path.unlink(missing_ok=True)


def _log_cache_failure(namespace: str, error: Exception) -> None:
    logger.warning(
        "Can't cache %s, so each start recomputes them: %s. Set HF_ASSETS_CACHE to change the cache directory",
        namespace,
        error,
    )
