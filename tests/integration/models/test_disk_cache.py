"""The array cache returns what was created, whatever happens to its files, and the weight hashes are never stale."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from foreknow.datafiles.file_signature import FileSignature
from foreknow.errors import ModelError
from foreknow.models import checkpoint as checkpoint_module
from foreknow.models import disk_cache, weights
from foreknow.models.checkpoint import Checkpoint
from foreknow.models.disk_cache import load_or_create_arrays
from tests.support.file_limits import limit_file_size

ARRAYS = {"weight": np.arange(-50, 50, dtype=np.int8).reshape(4, 25), "scales": np.ones(3, np.float32)}
SECONDS_PER_DAY = 24 * 3600
KILLED_WRITER = """
import os, signal, numpy
from foreknow.models.disk_cache import load_or_create_arrays
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
load_or_create_arrays("test", "key", lambda: {"weight": numpy.zeros(1000)})
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """The directory of the namespace `test`, in an empty cache."""
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets/foreknow/arrays/test"


@pytest.fixture
def weight_file(model_directory, tmp_path):
    """The weight file of a mutable copy of the tiny Llama checkpoint."""
    return Path(shutil.copytree(model_directory(), tmp_path / "model")) / "model.safetensors"


def assert_arrays_equal(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


def is_cache_hit(key="key", arrays=ARRAYS):
    create_arrays = Mock(return_value=arrays)
    assert_arrays_equal(load_or_create_arrays("test", key, create_arrays), arrays)
    return not create_arrays.called


def age_entries(directory, day_count):
    for path in directory.glob("*.arrays"):
        os.utime(path, (0, path.stat().st_mtime - day_count * SECONDS_PER_DAY))


def modify_last_weight(path):
    """Flip a sign bit in place, and keep the file's size, inode and mtime."""
    original = path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        last_byte = file.read(1)[0]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last_byte ^ 0x80]))
    os.utime(path, ns=(original.st_atime_ns, original.st_mtime_ns))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(
        st.text(max_size=4),
        numpy_strategies.arrays(
            st.sampled_from(["i1", "u1", "<i4", ">i4", "<f2", "<f4", "?"]),
            numpy_strategies.array_shapes(min_dims=0, min_side=0),
        ).flatmap(lambda array: st.sampled_from([array, array.T, np.atleast_1d(array)[::-2]])),
        max_size=4,
    ),
    st.uuids(),
)
def test_arrays_round_trip_aligned_and_read_only(arrays, key):
    create_arrays = Mock(return_value=arrays)
    for _ in range(2):
        loaded_arrays = load_or_create_arrays("test", f"{key}{arrays}", create_arrays)
        assert_arrays_equal(loaded_arrays, arrays)
        for array in loaded_arrays.values():
            assert array.ctypes.data % 64 == 0 and array.flags.c_contiguous and not array.flags.writeable
    assert create_arrays.call_count <= 1


def test_writing_and_reading_copy_no_array():
    arrays = {"weight": np.ones(8_000_000, np.int8)}
    tracemalloc.start()
    try:
        loaded_arrays = load_or_create_arrays("test", "key", lambda: arrays)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2_000_000
    assert not np.shares_memory(loaded_arrays["weight"], arrays["weight"])


def test_files_are_private(cache_directory):
    assert not is_cache_hit("../key")
    assert [stat.S_IMODE(path.stat().st_mode) for path in cache_directory.iterdir()] == [0o600, 0o600]


def test_corrupted_or_truncated_entry_is_rebuilt(cache_directory):
    assert not is_cache_hit()
    [path] = cache_directory.glob("*.arrays")
    content = path.read_bytes()
    for offset in range(0, len(content), 13):
        for corrupted in content[:offset], content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]:
            path.write_bytes(corrupted)
            assert not is_cache_hit()
            assert is_cache_hit()


def test_concurrent_callers_create_once():
    def create_slowly():
        time.sleep(0.1)
        return ARRAYS

    create_arrays = Mock(side_effect=create_slowly)
    with ThreadPoolExecutor(4) as executor:
        for arrays in executor.map(lambda _: load_or_create_arrays("test", "key", create_arrays), range(4)):
            assert_arrays_equal(arrays, ARRAYS)
    assert create_arrays.call_count == 1


def test_killed_writer_leaves_no_entry_lock_or_partial_file(cache_directory):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER]).returncode == -signal.SIGKILL
    assert len(list(cache_directory.glob(".*.partial"))) == 1
    assert not is_cache_hit()
    assert sorted(path.suffix for path in cache_directory.iterdir()) == ["", ".arrays"]


def test_error_in_create_arrays_propagates_and_stores_nothing():
    create_arrays = Mock(side_effect=OSError("unreadable"))
    with pytest.raises(OSError, match="unreadable"):
        load_or_create_arrays("test", "key", create_arrays)
    assert create_arrays.call_count == 1
    with pytest.raises(TypeError, match="'names' has dtype object"):
        load_or_create_arrays("test", "key", lambda: {"names": np.array([{}])})
    assert not is_cache_hit()


def test_full_disk_returns_created_arrays(cache_directory, caplog):
    create_arrays = Mock(return_value={"weight": np.ones(100_000)})
    with limit_file_size(500_000):
        assert load_or_create_arrays("test", "key", create_arrays) is create_arrays.return_value
    assert create_arrays.call_count == 1
    assert [path.name for path in cache_directory.iterdir()] == ["lock"]
    assert "Set HF_ASSETS_CACHE" in caplog.text


def test_unwritable_cache_serves_hits_and_creates_misses(monkeypatch):
    assert not is_cache_hit()
    raise_read_only_error = Mock(side_effect=OSError("Read-only file system"))
    monkeypatch.setattr(disk_cache.FileLock, "acquire", raise_read_only_error)
    monkeypatch.setattr(os, "utime", raise_read_only_error)
    assert is_cache_hit()
    assert not is_cache_hit("other") and not is_cache_hit("other")


def test_file_in_place_of_cache_directory_returns_created_arrays(tmp_path):
    (tmp_path / "assets").touch()
    assert not is_cache_hit() and not is_cache_hit()


def test_write_deletes_entries_unused_for_30_days(cache_directory):
    mapped_arrays = load_or_create_arrays("test", "unused", lambda: ARRAYS)
    assert not is_cache_hit("used")
    age_entries(cache_directory, 20)
    assert is_cache_hit("used")
    age_entries(cache_directory, 20)
    assert not is_cache_hit("new")
    assert is_cache_hit("used") and not is_cache_hit("unused")
    assert_arrays_equal(mapped_arrays, ARRAYS)


def test_namespace_takes_at_most_half_of_free_space(cache_directory, monkeypatch):
    def get_disk_usage(directory):
        return Mock(free=50_000 - sum(path.stat().st_size for path in directory.iterdir()))

    monkeypatch.setattr(shutil, "disk_usage", get_disk_usage)
    arrays = {"weight": np.ones(10_000, np.int8)}
    for key in "first", "second", "first", "third":
        is_cache_hit(key, arrays)
        age_entries(cache_directory, 1)
    for _ in range(2):
        assert not is_cache_hit("oversized", {"weight": np.ones(30_000, np.int8)})
    assert [is_cache_hit(key, arrays) for key in ("first", "third", "second")] == [True, True, False]


def test_weight_hashes_are_cached_until_file_changes(weight_file, monkeypatch):
    load_state_dict = Mock(wraps=weights.load_state_dict)
    monkeypatch.setattr(weights, "load_state_dict", load_state_dict)
    original_hashes = Checkpoint(str(weight_file.parent)).weight_hashes
    assert Checkpoint(str(weight_file.parent)).weight_hashes == original_hashes
    assert load_state_dict.call_count == 1
    modify_last_weight(weight_file)
    assert Checkpoint(str(weight_file.parent)).weight_hashes.values != original_hashes.values


@pytest.mark.parametrize(
    ("owner", "function_name"),
    [(weights, "load_state_dict"), (checkpoint_module, "find_dropped_tensors")],
    ids=["hashing", "loading"],
)
def test_load_model_rejects_concurrent_write(weight_file, monkeypatch, owner, function_name):
    original_function = getattr(owner, function_name)

    def call_and_modify_weights(*arguments):
        result = original_function(*arguments)
        modify_last_weight(weight_file)
        return result

    monkeypatch.setattr(owner, function_name, call_and_modify_weights)
    with pytest.raises(ModelError, match=r"model\.safetensors changed while the model was loading"):
        Checkpoint(str(weight_file.parent)).load_model(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("change_file", [modify_last_weight, Path.unlink])
def test_load_model_rejects_change_after_hashing(weight_file, change_file):
    checkpoint = Checkpoint(str(weight_file.parent))
    assert checkpoint.weight_hashes
    change_file(weight_file)
    with pytest.raises(ModelError, match=r"model\.safetensors"):
        checkpoint.load_model(torch.device("cpu"), torch.float32)


def test_hashes_cover_write_within_timestamp_resolution(weight_file, monkeypatch):
    def modify_during_delay(seconds):
        assert seconds == 2
        modify_last_weight(weight_file)

    original_hashes = Checkpoint(str(weight_file.parent)).weight_hashes
    monkeypatch.setattr(weights, "get_file_signature", lambda _: FileSignature(1, 1, 10**9, 10**9))
    monkeypatch.setattr(weights, "time", Mock(sleep=modify_during_delay))
    assert Checkpoint(str(weight_file.parent)).weight_hashes.values != original_hashes.values
