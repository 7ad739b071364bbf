"""Tests of the errors that `lock_output_directory` reports."""

import errno

import pytest
from filelock import Timeout

from foreknow.errors import ForeknowError
from foreknow_training.workflows.common import lock_output_directory


def test_lock_reports_a_directory_that_cannot_be_created(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ForeknowError, match="Can't write to"), lock_output_directory(tmp_path / "file"):
        pass


def test_lock_reports_a_failed_write_to_the_directory(tmp_path):
    with pytest.raises(ForeknowError, match="Can't write to"), lock_output_directory(tmp_path):
        (tmp_path / "activations").write_text("")


def test_lock_reports_a_full_disk(tmp_path):
    with pytest.raises(ForeknowError, match=r"Can't write to .* No space left"), lock_output_directory(tmp_path):
        raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    "error",
    [
        FileNotFoundError(errno.ENOENT, "No such file or directory", "model/config.json"),
        ConnectionResetError(errno.ECONNRESET, "Connection reset by peer"),
        Timeout("another.lock"),
    ],
)
def test_lock_propagates_an_unrelated_os_error_and_is_released(tmp_path, error):
    with pytest.raises(type(error)), lock_output_directory(tmp_path):
        raise error
    with lock_output_directory(tmp_path):
        pass
