"""Tests that `write_atomically` replaces a file completely or not at all."""

import stat

import pytest

from foreknow.datafiles.atomic_write import write_atomically
from tests.support.file_limits import limit_file_size


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_bytes(b"old")
    return path


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_interrupted_write_keeps_old_content_and_leaves_no_temporary_file(path):
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert read_directory(path.parent) == {"rows.csv": b"old"}


def test_full_disk_keeps_old_content_and_leaves_no_temporary_file(path):
    with limit_file_size(5), pytest.raises(OSError, match="too large"), write_atomically(path) as file:
        file.write(b"longer than the limit")
    assert read_directory(path.parent) == {"rows.csv": b"old"}


def test_concurrent_writers_do_not_mix_their_content(path):
    with write_atomically(path) as first_file:
        first_file.write(b"first")
        with write_atomically(path) as second_file:
            second_file.write(b"second")
        assert path.read_bytes() == b"second"
    assert read_directory(path.parent) == {"rows.csv": b"first"}


def test_permissions_follow_the_umask_unless_they_are_restricted(path):
    default_mode = path.stat().st_mode
    with write_atomically(path):
        pass
    assert path.stat().st_mode == default_mode
    with write_atomically(path, 0o600) as file:
        file.write(b"private")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
