"""The threshold that applies to a request, and the error bound that comes with it."""

import math

import pytest

from foreknow.errors import InvalidRequestError
from foreknow.probe.probe import ErrorBound, ErrorBounds
from tests.support.fake_backend import DEFAULT_SCORE, make_fake_probe

ERROR_BOUNDS = ErrorBounds(
    data="trivia",
    subjects=300,
    numeric_mode="fp32",
    steps=(ErrorBound(0, 0.5, 1), ErrorBound(0.7, 0.2, 0.5), ErrorBound(0.9, 0.1, 0.2)),
)


def test_score_equal_to_threshold_is_answered(gate):
    score = gate.score("Who?").score
    accepted, rejected = (gate.generate("Who?", threshold=value) for value in (score, math.nextafter(score, 1)))
    forced = gate.generate("Who?", threshold=1, on_unsure="answer")
    assert [(result.action, result.verdict, result.answer) for result in (accepted, rejected, forced)] == [
        ("answered", "knows", "Paris"),
        ("abstained", "doesnt_know", None),
        ("answered", "doesnt_know", "Paris"),
    ]


def test_threshold_precedence_is_request_then_gate_then_probe(gate, create_gate):
    assert gate.score("Who?").threshold == 0.5
    strict_gate = create_gate(threshold=0.9)
    assert [strict_gate.score("Who?", threshold=threshold).threshold for threshold in (None, 0)] == [0.9, 0]


def test_probe_without_threshold_scores_but_abstains(create_gate):
    gate = create_gate(make_fake_probe(name="custom", threshold=None))
    result = gate.generate("Who?")
    assert (result.action, result.threshold, result.probe) == ("abstained", None, "custom")
    assert result.score == pytest.approx(DEFAULT_SCORE)
    assert gate.generate("Who?", threshold=0).action == "answered"
    describe_threshold = gate.probes["custom"].describe_threshold
    assert "abstains on everything" in describe_threshold()
    assert "100% of 2 calibration questions, and 50% of those wrongly" in describe_threshold(0)


def test_max_error_selects_the_lowest_threshold_whose_bound_meets_it(create_gate):
    gate = create_gate(make_fake_probe(error_bounds=ERROR_BOUNDS), max_error=0.3)
    results = [gate.score("Who?", max_error=max_error) for max_error in (None, 0.5, 0.2, 0.19)]
    assert [(result.threshold, result.promise.error_bound) for result in results] == [
        (0.7, 0.2),
        (0, 0.5),
        (0.7, 0.2),
        (0.9, 0.1),
    ]
    assert gate.score("Who?", threshold=0.7).promise is None
    with pytest.raises(InvalidRequestError, match=r"the lowest rate that it can promise is 0\.1$"):
        gate.score("Who?", max_error=0.05)


@pytest.mark.parametrize(
    ("scores", "options", "expected"),
    [
        ({}, {}, True),
        ({}, {"max_tokens": 20}, True),
        ({"knows": 0.1}, {}, True),
        ({"knows": 0.1}, {"on_unsure": "answer"}, False),
        ({"scope": 0.1}, {}, False),
        ({}, {"temperature": 0.5}, False),
        ({}, {"max_tokens": 1}, False),
    ],
)
def test_promise_requires_the_conditions_of_its_measurement(create_gate, backend, scores, options, expected):
    backend.scores = scores
    gate = create_gate(make_fake_probe(error_bounds=ERROR_BOUNDS), "scope", max_error=0.3)
    assert (gate.generate("Who?", **options).promise is not None) == expected


def test_only_the_default_probe_must_meet_the_max_error_of_the_gate(create_gate):
    gate = create_gate(make_fake_probe(name="other"), make_fake_probe(error_bounds=ERROR_BOUNDS), max_error=0.3)
    assert {name: info["threshold"] for name, info in gate.info()["probes"].items()} == {"knows": 0.7, "other": None}
    with pytest.raises(InvalidRequestError, match="has no error bounds"):
        gate.score("Who?", probe="other")
