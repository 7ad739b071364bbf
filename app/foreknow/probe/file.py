"""Reads and writes probe files: arrays and a JSON header in a safetensors file, so that loading executes no code."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from foreknow.datafiles.atomic_write import write_atomically
from foreknow.errors import ProbeError
from foreknow.probe.fitted_rows import hash_layers, load_fitted_rows, save_fitted_rows
from foreknow.probe.probe import FORMAT_VERSION, DenseLayer, Probe, ProbeHeader

PROBE_FILE_SUFFIX = ".safetensors"
HEADER_KEY = "foreknow"
# The stored names of `Probe.calibration_scores`, `.calibration_labels` and `.fitted_row_hashes`, in field order.
ARRAY_NAMES = ("calibration_scores", "calibration_right", "seen")


def get_shareable_arrays(probe: Probe) -> dict[str, NDArray[Any]]:
    """Return the arrays of `probe` by stored name, with the private `fitted_row_hashes` replaced by an empty array."""
    arrays = probe.calibration_scores, probe.calibration_labels, probe.fitted_row_hashes[:0]
    return dict(zip(ARRAY_NAMES, arrays, strict=True))


def save_probe(probe: Probe, directory: Path) -> Path:
    """Write `probe` to `directory` and return the file's path. `save_fitted_rows` stores its row hashes separately."""
    path = directory / (probe.name + PROBE_FILE_SUFFIX)
    arrays = get_shareable_arrays(probe)
    for layer_index, layer in enumerate(probe.layers):
        arrays |= {f"{field_name}.{layer_index}": array for field_name, array in layer._asdict().items()}
    contiguous_arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        save_fitted_rows(probe.fitted_row_hashes, hash_layers(probe.layers), directory)
        with write_atomically(path) as file:
            file.write(save(contiguous_arrays, {HEADER_KEY: probe.header.model_dump_json()}))
    except OSError as error:
        raise ProbeError(f"Can't write {path}: {error.strerror}") from error
    return path


def load_probes(path: Path) -> list[Probe]:
    """Load one probe file, or every probe file in a directory. Raises `ProbeError` if none exists or one is invalid."""
    files = sorted(path.glob("*" + PROBE_FILE_SUFFIX)) if path.is_dir() else [path]
    if not files:
        raise ProbeError(f"There is no probe file (*{PROBE_FILE_SUFFIX}) in {path}", "probe")
    return [_load_probe_file(file) for file in files]


def read_probe_header(path: Path) -> ProbeHeader:
    """Read the header of a probe file, without its arrays. Raises `ProbeError` if it is invalid."""
    with _open_probe_file(path) as (_, header):
        return header


@contextmanager
def _open_probe_file(path: Path) -> Iterator[tuple[safe_open, ProbeHeader]]:
    """Yield the open file and its header. A read or validation error, also in the block, raises `ProbeError`."""
    try:
        with safe_open(path, framework="numpy") as file:
            yield file, _parse_header((file.metadata() or {}).get(HEADER_KEY))
    except (OSError, SafetensorError, ValueError) as error:
        raise ProbeError(f"Can't load the probe {path}: {error}", "probe") from error


def _load_probe_file(path: Path) -> Probe:
    with _open_probe_file(path) as (file, header):
        layer_count = max(1, (len(file.keys()) - len(ARRAY_NAMES)) // len(DenseLayer._fields))
        layers = tuple(
            DenseLayer(*(file.get_tensor(f"{field_name}.{layer_index}") for field_name in DenseLayer._fields))
            for layer_index in range(layer_count)
        )
        probe = Probe(path.stem, header, layers, *map(file.get_tensor, ARRAY_NAMES))
        _validate_layers(layers, max(probe.serving_kind.min_output_count, 1 + len(probe.extra_output_names)))
    if len(probe.fitted_row_hashes):  # Older files embed the hashes.
        return probe
    return replace(probe, fitted_row_hashes=load_fitted_rows(hash_layers(layers), path.parent))


def _validate_layers(layers: Sequence[DenseLayer], output_size: int) -> None:
    """Raise `ValueError` unless `layers` are finite and their shapes chain to `output_size` logits."""
    for weights, bias in reversed(layers):
        if not weights.shape[:-1] == bias.shape == (output_size,):
            raise ValueError(
                f"a layer has weights of shape {weights.shape} and a bias of shape {bias.shape}; "
                f"expected output size {output_size}"
            )
        if not (np.isfinite(weights).all() and np.isfinite(bias).all()):
            raise ValueError("its weights contain NaN or infinity")
        output_size = weights.shape[1]


def _parse_header(header_json: str | None) -> ProbeHeader:
    fields = None if header_json is None else json.loads(header_json)
    if not isinstance(fields, dict):
        raise ValueError("it is a safetensors file, but not a foreknow probe")
    version = fields.get("format_version")
    if version != FORMAT_VERSION:
        raise ValueError(f"it has format version {version}, expected {FORMAT_VERSION}; upgrade foreknow")
    try:
        return ProbeHeader.model_validate(fields)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}") from error
