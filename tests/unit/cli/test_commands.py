"""The options and the output of the inference commands, on the fake backend."""

import json

import pytest
import uvicorn

from foreknow.core.features import ActivationSite
from foreknow.errors import DataError, InvalidRequestError
from foreknow.probe.file import save_probe
from tests.support.fake_backend import MODEL_NAME, FakeBackend, create_fake_gate, make_fake_probe
from tests.support.servers import invoke_cli


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    """Make the commands load a service on the returned `FakeBackend`, whose `config` is their `ServiceConfig`."""
    backend = FakeBackend()

    def load_fake_service(config):
        backend.config = config
        options = {"limits": config.limits, "threshold": config.threshold, "max_error": config.max_error}
        return create_fake_gate(backend, ("knows", "truth"), **options, **vars(config.routes)).service

    monkeypatch.setattr("foreknow.service.startup.load_service", load_fake_service)
    return backend


@pytest.fixture
def skip_serving(monkeypatch):
    """Make `serve` return when startup is complete."""
    monkeypatch.setattr(uvicorn.Server, "run", lambda server, sockets: None)
    monkeypatch.setattr("gc.freeze", lambda: None)


@pytest.mark.parametrize(
    ("options", "expected_stdout", "expected_stderr"),
    [
        ([], "Paris\n", "(score 0.80, threshold 0.50)\n"),
        (["--threshold", 1], "I don't know.\n", "(score 0.80, threshold 1.00)\n"),
    ],
)
def test_ask_answers_or_abstains_by_threshold(options, expected_stdout, expected_stderr):
    result = invoke_cli("ask", "Who?", *options)
    assert (result.stdout, result.stderr) == (expected_stdout, expected_stderr)


@pytest.mark.parametrize(
    ("arguments", "expected"), [(["ask", "Who?"], False), (["verify", "It is."], False), (["serve", "--port", 0], True)]
)
@pytest.mark.usefixtures("skip_serving")
def test_only_serve_warms_up(backend, arguments, expected):
    invoke_cli(*arguments)
    assert backend.config.warms_up is expected


def test_ask_reports_truncated_answer(backend):
    backend.answer = "0123456789"
    result = invoke_cli("ask", "Who?", "--max-tokens", 3)
    assert (result.stdout, result.stderr) == ("012\n", "(score 0.80, threshold 0.50, truncated at --max-tokens)\n")


def test_ask_prints_result_as_json():
    result = json.loads(invoke_cli("ask", "Who?", "--json").stdout)
    assert (result["action"], result["answer"], result["model"]) == ("answered", "Paris", MODEL_NAME)


def test_score_prints_one_line_per_question_in_order(backend, tmp_path):
    scores = {"Why is the sky blue?": 0.9, "Who?": 0.2, "한국?": 0.6}
    backend.scores = lambda question: {"knows": scores.get(question, 0.5)}
    questions = list(scores) * 10
    (tmp_path / "questions.txt").write_text("\n".join(questions), encoding="utf-8")
    result = invoke_cli("score", tmp_path / "questions.txt")
    rows = list(map(json.loads, result.stdout.splitlines()))
    assert [row["question"] for row in rows] == questions
    assert [row["score"] for row in rows] == pytest.approx(list(scores.values()) * 10)
    assert "30/30" in result.stderr


def test_score_reports_line_number_of_overlong_row_before_scoring(backend, tmp_path):
    (tmp_path / "questions.txt").write_text("Who?\n" + "Why " * 4000)
    with pytest.raises(DataError, match="line 2: The prompt has"):
        invoke_cli("score", tmp_path / "questions.txt")
    assert backend.requests == []


def test_inspect_shows_model_and_activation_sites(tmp_path):
    sites = (ActivationSite("prompt_end", 1), ActivationSite("prompt_end", 2))
    save_probe(make_fake_probe(), tmp_path)
    probe_path = save_probe(make_fake_probe(name="two_layers", sites=sites), tmp_path)
    output = invoke_cli("inspect", probe_path).stdout
    assert "layers 1, 2" in output
    assert MODEL_NAME in output
    headers = json.loads(invoke_cli("inspect", tmp_path, "--json").stdout)
    assert headers.keys() == {"knows", "two_layers"}
    assert headers["two_layers"]["sites"] == [["prompt_end", 1, 0], ["prompt_end", 2, 0]]


@pytest.mark.usefixtures("skip_serving")
def test_serve_reads_options_from_arguments_and_environment(backend, monkeypatch):
    monkeypatch.setenv("FOREKNOW_MAX_QUESTIONS", "8")
    monkeypatch.setenv("FOREKNOW_THRESHOLD", "0.1")
    startup_output = invoke_cli("serve", "--port", 0, "--dtype", "fp32", "--threshold", 0.5).stderr
    assert (backend.config.limits.max_questions, backend.config.dtype, backend.config.threshold) == (8, "fp32", 0.5)
    assert "0.5 answers 50% of 2 calibration questions, and 0% of those wrongly" in startup_output
    assert "Serving on http://127.0.0.1:" in startup_output


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--host", "0.0.0.0"], "--without-key"),
        (["--api-key", " "], "not empty"),
        (["--allowed-host", "https://chat.example.org"], "one host name"),
    ],
)
@pytest.mark.usefixtures("skip_serving")
def test_serve_rejects_unsafe_or_invalid_access_options(options, expected_message):
    with pytest.raises(InvalidRequestError, match=expected_message):
        invoke_cli("serve", "--port", 0, *options)
