"""Probe files contain no hashes of training rows, yet calibration by the same user still excludes those rows."""

import shutil
import stat

import pytest

from foreknow.datafiles.questions import read_questions
from foreknow.errors import DataError
from foreknow.probe.file import load_probes
from foreknow_training.datasets.keys import is_held_out
from foreknow_training.model_selection.probe_dataset import hash_questions
from tests.support.servers import invoke_cli
from tests.support.training_runs import write_rows


@pytest.fixture
def fitted_questions(trained_directory):
    return [
        question for question in read_questions(trained_directory.parent / "two.jsonl") if not is_held_out(question)
    ]


@pytest.fixture
def switch_user(monkeypatch, tmp_path):
    """A function that switches to an empty user cache directory."""
    return lambda: monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "home"))


def run_calibration(probe, questions, directory):
    data_path = write_rows(
        directory / "rows.jsonl", [{"question": question.text, "correct": True} for question in questions]
    )
    invoke_cli("calibrate", "--probe", probe, "--data", data_path, "--out", directory / "out")


def test_shareable_files_contain_no_fitted_row_hashes(trained_directory, fitted_questions, tmp_path):
    invoke_cli("export", trained_directory, "--out", tmp_path / "exported.joblib")
    for path in [*trained_directory.glob("*.safetensors"), tmp_path / "exported.joblib"]:
        content = path.read_bytes()
        assert not any(value.tobytes() in content for value in hash_questions(fitted_questions).ravel())
    assert {stat.S_IMODE(path.stat().st_mode) for path in (trained_directory / ".fitted-rows").iterdir()} == {0o600}


def test_calibration_excludes_fitted_rows_after_copy_or_export(trained_directory, fitted_questions, tmp_path):
    invoke_cli("export", trained_directory, "--out", tmp_path / "exported.joblib")
    invoke_cli("import", tmp_path / "exported.joblib", "--out", tmp_path / "imported")
    for probe in (
        shutil.copy(trained_directory / "knows.safetensors", tmp_path / "renamed.safetensors"),
        tmp_path / "imported",
    ):
        with pytest.raises(DataError, match="new to the probe"):
            run_calibration(probe, fitted_questions, tmp_path)


def test_calibration_excludes_fitted_rows_without_user_cache(
    trained_directory, fitted_questions, tmp_path, switch_user
):
    switch_user()
    with pytest.raises(DataError, match="new to the probe"):
        run_calibration(trained_directory, fitted_questions, tmp_path)


def test_calibration_warns_if_fitted_row_hashes_are_unavailable(
    trained_directory, fitted_questions, tmp_path, switch_user, caplog
):
    switch_user()
    shared_path = tmp_path / "knows.safetensors"
    shutil.copy(trained_directory / shared_path.name, shared_path)
    assert not len(load_probes(shared_path)[0].fitted_row_hashes)
    with pytest.raises(DataError, match="needs 10 subjects"):
        run_calibration(shared_path, fitted_questions[:5], tmp_path)
    assert "none can be left out" in caplog.text
