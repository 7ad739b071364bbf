"""Append-only on-disk store of probe features, with one fixed-size record per question."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from foreknow.core.features import ActivationSite, FeatureSpec, FloatArray, ProbeFeatures
from foreknow.datafiles.appending import append_atomically
from foreknow.datafiles.atomic_write import write_atomically
from foreknow_training.datasets.keys import compute_digest

_KEY_BYTES = 16
_MAX_FP16_EXPONENT = 15
_FEATURE_SPEC_ADAPTER = TypeAdapter(FeatureSpec)


class FeatureSizes(NamedTuple):
    """The lengths of a hidden state, and of the two parts of `ProbeFeatures.first_token_features`."""

    hidden_size: int
    statistic_count: int
    embedding_size: int


class ActivationStore:
    """The features `feature_spec` of one model and prompt, by key.

    There is one file for each `FeatureSpec` that was ever written under `path_prefix`, and the store reads all that
    include `feature_spec`. So a kind reuses the records of any other kind that stored more.

    Attributes:
        model_sites: The sites that depth fractions refer to, of which `sites` is a subset.
    """

    def __init__(
        self, path_prefix: Path, feature_spec: FeatureSpec, sizes: FeatureSizes, model_sites: Sequence[ActivationSite]
    ) -> None:
        self.feature_spec = feature_spec
        self.sites = feature_spec.sites
        self.model_sites = tuple(model_sites)
        self.hidden_size = sizes.hidden_size
        self._path_prefix = path_prefix
        self._sizes = sizes
        self._files: dict[FeatureSpec, _RecordFile] = {}
        self._index_by_key: dict[str, int] = {}
        self._locations: list[tuple[_RecordFile, int]] = []  # each record's file and byte offset
        for spec_path in sorted(path_prefix.parent.glob(f"{path_prefix.name}-*.json")):
            stored_spec = _FEATURE_SPEC_ADAPTER.validate_json(spec_path.read_bytes())
            if includes_features(stored_spec, feature_spec):
                self._open_file(stored_spec)

    def __contains__(self, key: str) -> bool:
        return key in self._index_by_key

    def add_record(self, key: str, probe_features: ProbeFeatures, feature_spec: FeatureSpec | None = None) -> None:
        """Append a record, unless `key` has one. It is written at once, so an interrupted run can resume.

        Args:
            feature_spec: What `probe_features` was extracted with, if that is a superset of `self.feature_spec`.
        """
        if key not in self:
            feature_spec = feature_spec or self.feature_spec
            file = self._files.get(feature_spec) or self._open_file(feature_spec)
            self._index_record(key, file, file.append_record(key, probe_features))

    def get_record_indices(self, keys: Iterable[str]) -> NDArray[np.intp]:
        return np.array([self._index_by_key[key] for key in keys], np.intp)

    def read_features(self, feature_spec: FeatureSpec, record_indices: NDArray[np.intp]) -> FloatArray:
        """Read the features that `feature_spec` selects from the given records.

        Returns:
            An array of shape (len(record_indices), feature_count), laid out like `ProbeFeatures.to_vector()`.

        Raises:
            ValueError: `feature_spec` selects a feature that is not stored.
        """
        if not includes_features(self.feature_spec, feature_spec):
            raise ValueError(f"The activation store has {self.feature_spec}, which does not include {feature_spec}")
        feature_count = len(feature_spec.sites) * self.hidden_size
        if feature_spec.uses_first_token:
            feature_count += self._sizes.statistic_count + self._sizes.embedding_size
        features = np.empty((len(record_indices), feature_count), np.float32)
        locations = [self._locations[index] for index in record_indices.tolist()]
        for file in self._files.values():
            rows = [row for row, (row_file, _) in enumerate(locations) if row_file is file]
            start = 0
            for block in file.read_blocks(feature_spec, [locations[row][1] for row in rows]):
                features[rows, start : start + block.shape[1]] = block
                start += block.shape[1]
        return features

    def _open_file(self, feature_spec: FeatureSpec) -> _RecordFile:
        name = f"{self._path_prefix.name}-{compute_digest(feature_spec.sites, feature_spec.uses_first_token)}"
        spec_path = self._path_prefix.with_name(f"{name}.json")
        if not spec_path.exists():
            with write_atomically(spec_path) as spec_file:
                spec_file.write(_FEATURE_SPEC_ADAPTER.dump_json(feature_spec))
        file = self._files[feature_spec] = _RecordFile(spec_path.with_suffix(".bin"), feature_spec, self._sizes)
        for key, offset in file.iter_keys():
            self._index_record(key, file, offset)
        return file

    def _index_record(self, key: str, file: _RecordFile, offset: int) -> None:
        self._index_by_key.setdefault(key, len(self._locations))
        self._locations.append((file, offset))


class _RecordFile:
    """Records of a key, a compressed vector for each site, fp32 first-token statistics and a compressed embedding."""

    def __init__(self, path: Path, feature_spec: FeatureSpec, sizes: FeatureSizes) -> None:
        self._path = path
        self._sites = feature_spec.sites
        self._sizes = sizes if feature_spec.uses_first_token else sizes._replace(statistic_count=0, embedding_size=0)
        self._state_dtype = _get_compressed_dtype(sizes.hidden_size)
        self._embedding_dtype = _get_compressed_dtype(self._sizes.embedding_size)
        self._statistics_dtype = np.dtype(("<f4", (self._sizes.statistic_count,)))
        self._statistics_offset = _KEY_BYTES + len(self._sites) * self._state_dtype.itemsize
        self._embedding_offset = self._statistics_offset + self._statistics_dtype.itemsize
        self._record_bytes = self._embedding_offset + self._embedding_dtype.itemsize

    def iter_keys(self) -> Iterator[tuple[str, int]]:
        """Yield the key and byte offset of each record."""
        with self._path.open("a+b", buffering=0) as file:
            # A process that was killed during a write leaves a partial last record.
            size = file.truncate(file.tell() // self._record_bytes * self._record_bytes)
            for offset in range(0, size, self._record_bytes):
                file.seek(offset)
                yield file.read(_KEY_BYTES).decode(), offset

    def append_record(self, key: str, features: ProbeFeatures) -> int:
        """Write a record, and return its byte offset."""
        statistics, embedding = np.split(features.first_token_features, [self._sizes.statistic_count])
        arrays = compress_vectors(features.hidden_states), statistics.astype("<f4"), compress_vectors(embedding)
        with self._path.open("ab", buffering=0) as file:
            offset = file.tell()
            append_atomically(file, key.encode() + b"".join(array.tobytes() for array in arrays))
        return offset

    def read_blocks(self, feature_spec: FeatureSpec, record_offsets: Sequence[int]) -> Iterator[FloatArray]:
        """Yield the consecutive column blocks of `feature_spec`, each with a row for each of `record_offsets`."""
        for site in feature_spec.sites:
            site_offset = _KEY_BYTES + self._sites.index(site) * self._state_dtype.itemsize
            yield decompress_vectors(self._read_field(record_offsets, site_offset, self._state_dtype))
        if feature_spec.uses_first_token:
            yield self._read_field(record_offsets, self._statistics_offset, self._statistics_dtype)
            yield decompress_vectors(self._read_field(record_offsets, self._embedding_offset, self._embedding_dtype))

    def _read_field(self, record_offsets: Sequence[int], field_offset: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        # The file is read rather than memory-mapped, because mapped pages accumulate in the resident set.
        buffer = np.empty((len(record_offsets), dtype.itemsize), np.uint8)
        with self._path.open("rb", buffering=0) as file:
            for record_offset, row in zip(record_offsets, buffer, strict=True):
                file.seek(record_offset + field_offset)
                file.readinto(row.data)
        return np.ndarray(len(record_offsets), dtype, buffer)


def compress_vectors(vectors: FloatArray) -> NDArray[np.void]:
    """Convert each vector along the last axis to fp16 `values` and an fp32 `scale`.

    The scale keeps massive activations within the range of fp16, which has three more bits of precision than bf16.
    """
    _, exponents = np.frexp(np.abs(vectors).max(-1, initial=0))
    compressed = np.empty(vectors.shape[:-1], _get_compressed_dtype(vectors.shape[-1]))
    compressed["scale"] = np.exp2(exponents - _MAX_FP16_EXPONENT)  # A power of two adds no rounding error.
    compressed["values"] = vectors / compressed["scale"][..., None]
    return compressed


def decompress_vectors(compressed: NDArray[np.void]) -> FloatArray:
    """Invert `compress_vectors`."""
    return np.asarray(compressed["values"] * compressed["scale"][..., None], np.float32)


def includes_features(feature_spec: FeatureSpec, other: FeatureSpec) -> bool:
    """Return whether `feature_spec` selects every feature that `other` does."""
    return set(other.sites) <= set(feature_spec.sites) and other.uses_first_token <= feature_spec.uses_first_token


def merge_feature_specs(*feature_specs: FeatureSpec) -> FeatureSpec:
    """Return the union of `feature_specs`, with sorted sites so that equal sets of features share a file."""
    sites = sorted({site for feature_spec in feature_specs for site in feature_spec.sites})
    return FeatureSpec(tuple(sites), any(feature_spec.uses_first_token for feature_spec in feature_specs))


def _get_compressed_dtype(vector_size: int) -> np.dtype[np.void]:
    return np.dtype([("scale", "<f4"), ("values", "<f2", (vector_size,))])
