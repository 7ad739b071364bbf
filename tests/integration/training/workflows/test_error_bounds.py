"""`max_error` on trained probes, and the `calibrate` and `evaluate` commands."""

import re

import numpy as np
import pytest

from foreknow import Gate
from foreknow.errors import DataError, ForeknowError, InvalidRequestError
from foreknow.models.checkpoint import Checkpoint
from foreknow.probe.file import load_probes, save_probe
from foreknow.probe.probe import ErrorBound, ErrorBounds
from foreknow_training.datasets.decision_logs.reader import LogReader, LogSample
from foreknow_training.datasets.keys import is_held_out
from foreknow_training.workflows.data_sources import load_dataset
from foreknow_training.workflows.train import train_probes
from tests.support.mock_servers import build_chat_handler, run_mock_server
from tests.support.servers import invoke_cli, run_server_subprocess, run_server_thread
from tests.support.training_runs import read_report, write_rows

KNOWN_QUESTION = "Who painted BCDFGK?"
UNKNOWN_QUESTION = "Which year BCDFGK?"


def test_max_error_selects_the_threshold_over_http(trained_directory):
    (probe,) = load_probes(trained_directory / "knows.safetensors")
    steps = probe.header.error_bounds.steps
    with run_server_subprocess("--probe", trained_directory, FOREKNOW_MAX_ERROR="0.3") as client:

        def post_question(path="/score", **fields):
            return client.post(path, json={"question": KNOWN_QUESTION, **fields}).json()

        assert "% for greedy answers" in client.startup_output
        assert post_question()["threshold"] == min(step.threshold for step in steps if step.error <= 0.3)
        assert client.get("/info").json()["probes"]["knows"]["threshold"] == post_question()["threshold"]
        response = post_question("/generate", max_error=0.99)
        assert (response["threshold"], response["action"], response["promise"]["max_error"]) == (0, "answered", 0.99)
        assert response["promise"]["holds_for"].startswith(
            "greedy answers, on data like the held-out subjects of one.jsonl"
        )
        assert post_question(threshold=0.1)["promise"] is None

        error = post_question(max_error=0.001)["error"]
        assert error["param"] == "max_error"
        lowest_bound = float(re.search(r"can promise is (\S+)", error["message"])[1])
        assert post_question(max_error=lowest_bound)["promise"]["error_bound"] <= lowest_bound
        for fields in ({"max_error": lowest_bound - 0.001}, {"max_error": 0.5, "threshold": 0.5}, {"max_error": 25}):
            assert post_question(**fields)["error"]["param"] == "max_error"


def test_promise_is_set_only_for_gated_greedy_answers_to_the_probe_prompt(trained_directory):
    with (
        run_mock_server(build_chat_handler("Maas")) as fallback_server,
        Gate(probe=trained_directory, dtype="fp32", max_error=0.3, fallback=fallback_server.url) as gate,
        run_server_thread(gate) as client,
    ):
        greedy_result = gate.generate(KNOWN_QUESTION)
        assert greedy_result.promise
        assert gate.generate(UNKNOWN_QUESTION, on_unsure="abstain").promise
        chat_response = client.post(
            "/v1/chat/completions", json={"messages": [{"role": "user", "content": KNOWN_QUESTION}], "max_tokens": 1}
        )
        results = [
            chat_response.json()["foreknow"],
            dict(gate.generate(KNOWN_QUESTION, temperature=0.7)),
            dict(next(gate.stream(KNOWN_QUESTION, temperature=0.7))),
            dict(gate.generate(KNOWN_QUESTION, max_tokens=1)),
            dict(gate.generate(UNKNOWN_QUESTION, on_unsure="answer")),
            dict(gate.generate(UNKNOWN_QUESTION, on_unsure="escalate")),
        ]
    assert [(result["promise"], result["threshold"]) for result in results] == [(None, greedy_result.threshold)] * 6


def test_max_error_is_rejected_for_a_probe_that_ranks_at_chance(trained_directory, example_rows, tmp_path, caplog):
    # Six of every seven rows are correct, independent of their score.
    rows = [
        {"question": row["question"], "correct": index % 7 > 0} for index, row in enumerate(example_rows[1000:1140])
    ]
    data_path, probe_path = write_rows(tmp_path / "log.jsonl", rows), trained_directory / "knows.safetensors"
    invoke_cli("calibrate", "--probe", probe_path, "--data", data_path, "--out", tmp_path / "out", "--dtype", "fp32")
    with pytest.raises(InvalidRequestError, match="no better than chance"):
        Gate(probe=tmp_path / "out", max_error=0.5)
    (calibrated_probe,) = load_probes(tmp_path / "out")
    assert (calibrated_probe.header.error_bounds, calibrated_probe.header.calibration.threshold) == (None, None)
    assert "no better than chance" in caplog.text

    # A probe file from an earlier release can contain bounds for such a probe.
    steps = [ErrorBound(threshold=0, error=0.25, coverage=1)]
    legacy_bounds = ErrorBounds(data="log.jsonl", subjects=140, numeric_mode="fp32", steps=steps)
    legacy_path = save_probe(calibrated_probe.replace_header(error_bounds=legacy_bounds), tmp_path / "released")
    with pytest.raises(InvalidRequestError, match="no better than chance"):
        Gate(probe=legacy_path, max_error=0.5)


def test_unattainable_max_error_fails_before_the_model_loads(trained_directory, monkeypatch):
    monkeypatch.setattr(Checkpoint, "load_model", lambda *_: pytest.fail("the weights were loaded"))
    with pytest.raises(InvalidRequestError, match="the lowest rate that it can promise"):
        Gate(probe=trained_directory, max_error=0.001)


def test_calibrate_on_a_labeled_log_changes_only_the_calibration_and_bounds(trained_directory, example_rows, tmp_path):
    # In this log, half of the answers that the probe accepts are incorrect.
    log_rows = [
        {"question": row["question"], "answer": "?", "correct": index % 4 == 0}
        for index, row in enumerate(example_rows)
    ]
    rows_from_training_data, new_rows = log_rows[60:160], log_rows[1000:]
    log_path = write_rows(tmp_path / "log.jsonl", rows_from_training_data + new_rows)
    _, original_probe = load_probes(trained_directory)
    invoke_cli("calibrate", "--probe", trained_directory, "--data", log_path, "--out", tmp_path)
    _, calibrated_probe = load_probes(tmp_path)

    np.testing.assert_equal(calibrated_probe.layers, original_probe.layers)
    bounds = calibrated_probe.header.error_bounds
    assert bounds.data == "log.jsonl"
    assert 310 < bounds.subjects < 350  # the 300 new subjects, and the 30% of the others that training held out
    assert min(step.error for step in bounds.steps) > 0.45
    assert min(step.error for step in original_probe.header.error_bounds.steps) < 0.3
    with Gate(probe=tmp_path) as gate:
        scores = [result.score for result in gate.score([row["question"] for row in new_rows[::2]])]
    assert np.mean(scores) == pytest.approx(0.5, abs=0.08)
    assert not (tmp_path / "answers.jsonl").exists()


@pytest.mark.usefixtures("fast_training")
def test_calibrate_rejects_training_rows_and_too_few_subjects(trained_directory, example_rows, tmp_path):
    training_rows = [
        {"question": question.text, "correct": True}
        for question in load_dataset([trained_directory.parent / "two.jsonl"]).questions
        if not is_held_out(question)
    ]
    for rows, expected_message in ((training_rows, "new to the probe"), (example_rows[1000:1010], "needs 10 subjects")):
        data_path = write_rows(tmp_path / "a.jsonl", rows)
        with pytest.raises(DataError, match=expected_message):
            invoke_cli("calibrate", "--probe", trained_directory, "--data", data_path, "--out", tmp_path)


@pytest.mark.usefixtures("fast_training")
def test_evaluate_writes_a_full_report_and_no_probe(trained_directory, example_rows, tmp_path):
    def run_evaluate(rows, output_directory):
        data_path, probe_path = write_rows(tmp_path / "new.jsonl", rows), trained_directory / "knows.safetensors"
        options = ("--sample", 40, "--dtype", "fp32", "--out", output_directory)
        invoke_cli("evaluate", "--probe", probe_path, "--data", data_path, *options)

    run_evaluate(example_rows[1000:1120], tmp_path / "out")
    report, training_report = read_report(tmp_path / "out"), read_report(trained_directory)
    metrics = report["probes"]["knows"]["held_out"]
    assert (metrics["method"], metrics["rows"]) == ("new data", 120)
    assert metrics["auroc"]["value"] > 0.9
    assert metrics["baselines"].keys() == training_report["probes"]["knows"]["held_out"]["baselines"].keys()
    assert report["runs"]["knows"]["layer_map"].keys() == training_report["runs"]["knows"]["layer_map"].keys()
    assert not list((tmp_path / "out").glob("*.safetensors"))

    with pytest.raises(ForeknowError, match="give another --out"):
        run_evaluate(example_rows[1000:1120], trained_directory)

    run_evaluate(example_rows[1001:1007:2], tmp_path / "single_class")
    assert "the AUROC is undefined" in (tmp_path / "single_class" / "report.html").read_text()


@pytest.mark.parametrize("is_biased", [False, True])
def test_training_writes_error_bounds_only_for_a_random_sample(make_options, example_rows, monkeypatch, is_biased):
    monkeypatch.setattr(LogReader, "check_sample", lambda *_, **__: LogSample(is_biased))
    rows = [row | {"held_out": index >= 80} for index, row in enumerate(example_rows[:160])]
    assert {probe.header.error_bounds is None for probe in train_probes(make_options(rows))} == {is_biased}
