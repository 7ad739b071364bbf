"""Stores the hashes of a probe's training rows outside the shareable probe file, as they allow membership inference.

There are two copies: one in the probe's directory, which survives moving that directory, and one in the user's cache,
which survives copying the probe file alone.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash
from huggingface_hub import cached_assets_path
from numpy.typing import NDArray

from foreknow.datafiles.atomic_write import write_atomically
from foreknow.probe.probe import DenseLayer

_DIRECTORY_NAME = ".fitted-rows"


def hash_layers(layers: Iterable[DenseLayer]) -> str:
    """Hash a probe's weights, which identify it across renaming and recalibration."""
    return xxhash.xxh3_128_hexdigest(b"".join(array.tobytes() for layer in layers for array in layer))


def save_fitted_rows(hashes: NDArray[np.uint64], weights_hash: str, probe_directory: Path | None) -> None:
    """Store `hashes` with owner-only permissions. Raises `OSError` if `probe_directory` is not writable."""
    if not len(hashes):
        return
    if probe_directory:
        _write_hashes(hashes, probe_directory / _DIRECTORY_NAME / weights_hash)
    with suppress(OSError):  # A container's home directory may be read-only.
        _write_hashes(hashes, _get_cache_directory() / weights_hash)


def load_fitted_rows(weights_hash: str, probe_directory: Path | None) -> NDArray[np.uint64]:
    """Return the stored hashes, or an empty array if none are readable, as for another user's probe."""
    with suppress(OSError, ValueError):
        if probe_directory:
            return np.fromfile(probe_directory / _DIRECTORY_NAME / weights_hash, "<u8")
    with suppress(OSError, ValueError):
        return np.fromfile(_get_cache_directory() / weights_hash, "<u8")
    return np.zeros(0, np.uint64)


def _get_cache_directory() -> Path:
    return cached_assets_path("foreknow", "fitted-rows")


def _write_hashes(hashes: NDArray[np.uint64], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with write_atomically(path, permissions=0o600) as file:
        file.write(hashes.astype("<u8").tobytes())
