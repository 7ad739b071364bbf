"""Pins the public interfaces and stored formats of the release (commit ec29a9d).

That commit wrote every file in `golden/`. A failure here is a backward-incompatible change: fix the code rather than
the file, unless the changelog documents the upgrade step. Added keys do not fail these tests.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest

from foreknow import Gate
from foreknow.probe.file import load_probes, save_probe
from foreknow_training.workflows.data_sources import load_dataset
from tests.contract import released_surface
from tests.support.paths import GOLDEN
from tests.support.servers import invoke_cli, run_server_thread

MODEL_DIRECTORY, PROBE_DIRECTORY = GOLDEN / "model", GOLDEN / "probes"
LOGGED_QUESTIONS = ["Who wrote Hamlet?", "where was marie curie born", "=1+1 is what?"]


def load_golden(name):
    return json.loads((GOLDEN / f"{name}.json").read_text(encoding="utf-8"))


def select_released_keys(actual, expected):
    """Drop from `actual` the dictionary keys that were added since `expected`, at any depth."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: select_released_keys(actual[key], value) for key, value in expected.items() if key in actual}
    return actual


def assert_matches_golden(actual, name):
    expected = load_golden(name)
    assert select_released_keys(actual, expected) == expected


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


@pytest.fixture(scope="module")
def client():
    with Gate(MODEL_DIRECTORY, PROBE_DIRECTORY, device="cpu", dtype="fp32") as gate, run_server_thread(gate) as client:
        yield client


def test_openapi_document_matches_release(client):
    assert_matches_golden(released_surface.describe_openapi(client.get("/openapi.json").json()), "openapi")


def test_cli_commands_and_options_match_release():
    commands = released_surface.describe_commands()
    for kind_option in (commands[command]["--kind"] for command in ("train", "evaluate", "calibrate")):
        kind_option["usage"] = kind_option["usage"].replace("|claim|chat-scope", "").replace("|all", "")  # added since
    assert commands["serve"]["--cache-mb"]["default"] == "None"  # see test_python_api_matches_release
    commands["serve"]["--cache-mb"]["default"] = "1024"
    for parameters in commands.values():  # A probe may now be an hf:// URI, and every path is a valid string.
        for name in parameters.keys() & {"--probe", "probe"}:
            parameters[name]["usage"] = parameters[name]["usage"].replace("[str]", "[Path]").replace("<str>", "<path>")
    assert_matches_golden(commands, "commands")
    for command, parameters in load_golden("commands").items():
        help_text = invoke_cli(command, "--help").stdout
        assert all(name in help_text for name in parameters if name.startswith("--"))


def test_python_api_matches_release(client):
    python_api = released_surface.describe_python_api()
    # The default is now None, which on a CPU resolves to the released value.
    python_api["Limits"]["cache_mb"] = client.get("/info").json()["limits"]["cache_mb"]
    assert_matches_golden(python_api, "python_api")


def test_metric_names_types_and_labels_match_release(client):
    client.post("/score", json={"questions": ["Who?"] * 100})  # the drift gauge needs 100 scores
    assert_matches_golden(released_surface.describe_metrics(client.get("/metrics").text), "metrics")


def test_split_and_subject_hashes_match_release():
    assert_matches_golden(released_surface.describe_split(), "split")


def test_scores_features_and_answers_match_release(client):
    for question, expected in load_golden("results").items():
        scores = {probe: client.gate.score(question, probe=probe).score for probe in expected["scores"]}
        assert scores == pytest.approx(expected["scores"], abs=1e-3)
        assert list(client.gate.features([question])[0][::97]) == pytest.approx(expected["features"], abs=2e-3)
        assert client.gate.generate(question, threshold=0, max_tokens=6).answer == expected["answer"]
        body = {"messages": [{"role": "user", "content": question}], "on_unsure": "answer", "max_tokens": 6}
        response = client.post("/v1/chat/completions", json=body).json()
        assert response["choices"][0]["message"]["content"] == expected["chat_reply"]


def test_probe_files_load_and_round_trip_without_loss(tmp_path):
    originals = load_probes(PROBE_DIRECTORY)
    for original in originals:
        (reloaded,) = load_probes(save_probe(original, tmp_path))
        for name in ("calibration_scores", "calibration_labels", "fitted_row_hashes"):
            assert getattr(reloaded, name).tolist() == getattr(original, name).tolist() != []
    for directory in (PROBE_DIRECTORY, tmp_path):
        assert_matches_golden(json.loads(invoke_cli("inspect", directory, "--json").stdout), "probe_headers")


def test_evaluate_reuses_stored_answers_and_preserves_corrections(tmp_path):
    output_directory = shutil.copytree(GOLDEN / "run", tmp_path / "run")
    arguments = ("--data", GOLDEN / "questions.csv", "--out", output_directory, "--dtype", "fp32", "--sample", 0)
    invoke_cli("evaluate", "--model", MODEL_DIRECTORY, "--probe", PROBE_DIRECTORY, *arguments)
    # A changed hash would append a row for each question, and so would the two rows that the probes were fitted on.
    assert (output_directory / "answers.jsonl").read_bytes() == (GOLDEN / "run/answers.jsonl").read_bytes()
    actual_rows, expected_rows = (read_rows(run / "grades.csv") for run in (output_directory, GOLDEN / "run"))
    assert expected_rows[0]["correct"] == "True" and expected_rows[0]["grade_key"].startswith("n")  # a correction
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        assert actual["grade_key"].startswith(expected.pop("grade_key"))
        assert list(actual)[: len(expected)] == list(expected)
        del expected["label"]  # follows the correction
        assert {column: actual[column] for column in expected} == expected


@pytest.mark.parametrize("name", ["decisions.jsonl", "decisions.csv"])
def test_decision_log_accepts_new_rows_and_loads_as_labeled_data(tmp_path, name):
    log_path = Path(shutil.copy(GOLDEN / name, tmp_path))
    with Gate(MODEL_DIRECTORY, PROBE_DIRECTORY, device="cpu", dtype="fp32", log=log_path, shadow=True) as gate:
        result = gate.generate("Why?", max_tokens=1)
    *released_rows, new_row = read_rows(log_path)
    expected_rows = read_rows(GOLDEN / name)
    assert list(map(select_released_keys, released_rows, expected_rows, strict=True)) == expected_rows
    assert list(new_row)[: len(expected_rows[0])] == list(expected_rows[0])
    assert (new_row["question"], new_row["id"]) == ("Why?", result.id)
    assert None not in new_row  # `csv.DictReader`'s key for cells without a column
    labeled_path = tmp_path / "labeled.jsonl"
    labeled_path.write_text("\n".join(json.dumps(row | {"correct": True}) for row in released_rows))
    assert [question.text for question in load_dataset([labeled_path]).questions] == LOGGED_QUESTIONS
