"""Conversion of the probes' scores to `signals`, `reason`, `in_scope` and the verdict of `verify`."""

import pytest

from foreknow.errors import InvalidRequestError
from tests.support.fake_backend import make_fake_probe


def test_each_signal_is_the_score_of_its_probe(create_gate, backend):
    signals = {"recognition": 0.2, "fact": 0.3, "scope": 0.6}
    backend.scores = signals | {"knows": 0.9}
    result = create_gate("scope", "knows", "fact", "recognition").score("Who?")
    assert result.signals.model_dump() | {"knows": result.score} == pytest.approx(backend.scores)


@pytest.mark.parametrize(
    ("scores", "expected_reason"),
    [
        ({"knows": 0.1, "recognition": 0.49}, "unknown_subject"),
        ({"knows": 0.1, "recognition": 0.5}, "missing_fact"),
        ({"knows": 0.9, "recognition": 0.1}, None),
        ({"knows": 0.9, "recognition": 0.9}, None),
        ({"knows": 0.1, "scope": 0.1}, None),
    ],
)
def test_reason_is_set_only_for_an_unknown_fact(create_gate, backend, scores, expected_reason):
    backend.scores = scores
    gate = create_gate("knows", "recognition", "scope")
    assert gate.score("Who?").reason == gate.generate("Who?").reason == expected_reason


def test_signal_without_threshold_decides_nothing(create_gate, backend):
    backend.scores = {"knows": 0.1, "recognition": 0.1, "scope": 0.1}
    gate = create_gate("knows", *(make_fake_probe(kind, threshold=None) for kind in ("recognition", "scope")))
    result = gate.score("Who?")
    assert (result.reason, result.in_scope) == (None, True)


def test_out_of_scope_text_is_gated_by_generate_but_not_in_a_chat(create_gate, backend, run_chat):
    backend.scores = {"knows": 0.1, "scope": 0.1}
    gate = create_gate("knows", "scope")
    results = gate.generate("hi"), run_chat(gate, ("user", "hi"))
    assert [(result.in_scope, result.action) for result in results] == [(False, "abstained"), (False, "answered")]


@pytest.mark.parametrize(("score", "verdict"), [(0.8, "true"), (0.2, "false")])
def test_verify_applies_threshold_to_both_classes(create_gate, backend, score, verdict):
    backend.scores = {"truth": score}
    gate = create_gate(make_fake_probe("truth", threshold=0.7))
    results = [gate.verify("It is.", threshold=threshold) for threshold in (None, 0.8 - 1e-6, 0.8 + 1e-6)]
    assert [result.verdict for result in results] == [verdict, verdict, "unsure"]


def test_verify_normalizes_the_statement(create_gate, backend):
    create_gate("truth").verify(["jupiter", "Jupiter."])
    assert backend.requests[0].prompt == backend.requests[1].prompt


def test_each_method_requires_probe_of_its_kind(gate, create_gate):
    with pytest.raises(InvalidRequestError, match=r"(?s)kind `truth`.*foreknow train --model .* --kind all"):
        gate.verify("It is.")
    with pytest.raises(InvalidRequestError, match="not of the kind `knows`; the probes are knows, early"):
        create_gate(make_fake_probe(name="early"), "knows", "truth").score("Who?", probe="truth")
    with pytest.raises(InvalidRequestError, match="kind `knows`, and none is loaded"):
        create_gate("truth").score("Who?")
