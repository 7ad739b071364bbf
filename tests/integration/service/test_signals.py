"""Serving of the probe kinds other than `knows`: `signals` and `verify`, on a tiny model."""

import json

import pytest

from foreknow import Gate, Limits
from foreknow.core.prompt import PromptConfig
from foreknow.errors import InvalidRequestError, ProbeError
from foreknow.probe.file import save_probe
from tests.support.models import tiny_models
from tests.support.servers import invoke_cli, run_server_thread

TEXTS = ["Who?", "Where is Peru?", "hi", "Why " * 40, "한국?", "Jupiter", "1989 wall", "The Night Watch"]


def make_probe_of_kind(model, kind, **options):
    return tiny_models.make_random_probe(model, kind, **options).replace_header(kind=kind)


@pytest.fixture(scope="module")
def signal_probe_directory(model_directory, tmp_path_factory):
    """One probe of each other kind. `early` exits after layer 1 of the question, where only `scope` is computable."""
    directory, model = tmp_path_factory.mktemp("signal_probes"), model_directory()
    statement_prompt = PromptConfig(system="True?", as_question=False, as_statement=True)
    for probe in (
        make_probe_of_kind(model, "scope", layers=[1], end_position="question_end", threshold=0.0),
        make_probe_of_kind(model, "recognition", layers=[2], end_position="question_end"),
        make_probe_of_kind(model, "fact", layers=[1]),
        make_probe_of_kind(model, "truth", layers=[3], threshold=0.7, scale=0.1).replace_header(
            prompt=statement_prompt
        ),
    ):
        save_probe(probe, directory)
    return directory


@pytest.fixture(scope="module")
def signal_gate(probe_directory, signal_probe_directory):
    with Gate(probe=[probe_directory(), signal_probe_directory], device="cpu", dtype="fp32") as gate:
        yield gate


def profile_score(gate, **options):
    """Score one question, and return its score and the counts of engine steps, prompt tokens and layer calls."""
    backend, layer_calls = gate.service.backend, []
    layers = backend.model_runner.model.model.layers
    hooks = [layer.register_forward_pre_hook(lambda *_: layer_calls.append(1)) for layer in layers]
    initial_stats = backend.get_stats()
    result = gate.score("Where is Peru?", **options)
    for hook in hooks:
        hook.remove()
    stats = backend.get_stats()
    prompt_token_count = stats.prompt_token_count - initial_stats.prompt_token_count
    return result.score, stats.step_count - initial_stats.step_count, prompt_token_count, len(layer_calls)


@pytest.mark.parametrize("probe", ["knows", "early"])
def test_signals_add_no_steps_tokens_or_layer_calls(gate, signal_gate, probe):
    assert profile_score(signal_gate, probe=probe) == pytest.approx(profile_score(gate, probe=probe))


def test_signal_equals_its_probe_score_or_is_null_after_early_exit(signal_gate):
    signals = signal_gate.score("Who?").signals.model_dump()
    for kind, score in signals.items():
        probe = signal_gate.probes[kind]
        logit = probe.compute_logit(signal_gate.features(["Who?"], probe=kind)[0])
        assert score == pytest.approx(probe.header.calibration.compute_scores(logit))
    early_exit_result = signal_gate.score("Who?", probe="early", threshold=1)
    assert early_exit_result.signals.model_dump() == {
        "recognition": None,
        "fact": None,
        "scope": pytest.approx(signals["scope"]),
    }
    assert early_exit_result.reason is None


def test_truth_probe_is_servable_alone(signal_gate, signal_probe_directory):
    with Gate(probe=signal_probe_directory / "truth.safetensors", device="cpu", dtype="fp32", threshold=0.1) as gate:
        assert gate.verify("It is.") == signal_gate.verify("It is.")


def test_gate_rejects_signal_probe_that_cannot_be_computed(
    model_directory, probe_directory, signal_probe_directory, tmp_path
):
    with pytest.raises(ProbeError, match=r"(?s)kind `knows`, and none is loaded.*foreknow train --model"):
        Gate(probe=signal_probe_directory)
    probe = make_probe_of_kind(model_directory(), "scope").replace_header(prompt=PromptConfig(system="Other."))
    save_probe(probe, tmp_path)
    with pytest.raises(ProbeError, match="same --system"):
        Gate(probe=[probe_directory(), tmp_path])


def test_verify_command_matches_python_api(signal_gate, signal_probe_directory, tmp_path):
    options = ("--probe", signal_probe_directory / "truth.safetensors", "--dtype", "fp32")
    assert invoke_cli("verify", "It is.", *options).stdout == signal_gate.verify("It is.").verdict + "\n"
    (tmp_path / "statements.csv").write_text("Statement;label\n" + "\n".join(f"{text};" for text in TEXTS))
    output = invoke_cli("verify", "--file", tmp_path / "statements.csv", *options).stdout
    expected_scores = [result.score for result in signal_gate.verify(TEXTS)]
    assert [json.loads(line)["score"] for line in output.splitlines()] == pytest.approx(expected_scores, abs=1e-4)
    with pytest.raises(InvalidRequestError, match="exactly one of a statement and --file"):
        invoke_cli("verify", *options)


def test_verify_endpoint_matches_python_api_and_validates_requests(
    signal_gate, probe_directory, signal_probe_directory
):
    probes = [probe_directory(), signal_probe_directory]
    with Gate(probe=probes, dtype="fp32", limits=Limits(max_questions=8)) as gate, run_server_thread(gate) as client:
        expected = signal_gate.verify("It is.").model_dump()
        response = client.post("/verify", json={"statement": "It is."}).json()
        assert response == expected | {"score": pytest.approx(expected["score"], abs=1e-4)}
        results = client.post("/verify", json={"statements": TEXTS}).json()["results"]
        expected_scores = [result.score for result in signal_gate.verify(TEXTS)]
        assert [result["score"] for result in results] == pytest.approx(expected_scores, abs=1e-4)
        assert None not in client.post("/score", json={"question": "Who?"}).json()["signals"].values()
        assert client.get("/info").json()["probes"]["truth"]["threshold"] == 0.7
        for body, param in (
            ({"statement": " "}, "statement"),
            ({"question": "It is."}, "question"),
            ({"statement": "a", "statements": ["a"]}, "statement"),
            ({"statement": "a", "threshold": 0.4}, "threshold"),
            ({"statement": "a", "probe": "knows"}, "probe"),
            ({"statements": ["a"] * 9}, "statements"),
            ({"statement": "so " * 2000}, "statement"),
            ({"statements": ["a", "so " * 2000]}, "statements[1]"),
        ):
            response = client.post("/verify", json=body)
            assert (response.status_code, response.json()["error"]["param"]) == (422, param)
