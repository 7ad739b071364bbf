"""Tests of the serving behavior of each probe kind."""

import pytest

from foreknow.probe.kinds import SERVING_KINDS
from foreknow.probe.kinds.base import ProbeRole
from foreknow.protocol.schemas import Signals
from tests.support.fake_backend import FakeBackend, create_fake_gate, make_fake_probe


def test_signals_schema_has_a_field_for_each_auxiliary_kind():
    auxiliary_kinds = {kind for kind, serving_kind in SERVING_KINDS.items() if serving_kind.role is ProbeRole.AUXILIARY}
    assert auxiliary_kinds == Signals.model_fields.keys()


@pytest.mark.parametrize(
    ("kind", "threshold", "expected_description"),
    [
        ("knows", 0.1, "answers 100% of 2 calibration questions, and 50% of those wrongly"),
        ("knows", None, "abstains on everything"),
        ("recognition", 0.5, "accepts 100.0% of familiar subjects and 0.0% of synthetic ones"),
        ("fact", None, "does not affect routing"),
        ("truth", 0.75, "gives verdicts on 50% of 2 calibration statements, 0% of them incorrect"),
        ("truth", None, "every result is unsure"),
        ("scope", 0.1, "accepts 100.0% of factual questions and 100.0% of other texts"),
        ("grounded", 0.5, "accepts 100% of the passages that answer and 0% of the others"),
    ],
)
def test_describe_threshold_reports_rates_on_calibration_rows(kind, threshold, expected_description):
    assert expected_description in make_fake_probe(kind, threshold=threshold).describe_threshold()


@pytest.mark.parametrize(
    ("scores", "expected_in_scope", "expected_reason"),
    [
        ({"knows": 0.9, "recognition": 0.1, "scope": 0.9}, True, None),
        ({"knows": 0.1, "recognition": 0.1, "scope": 0.9}, True, "unknown_subject"),
        ({"knows": 0.1, "recognition": 0.9, "scope": 0.9, "fact": 0.1}, True, "missing_fact"),
        ({"knows": 0.1, "recognition": 0.9, "scope": 0.1}, False, None),
    ],
)
def test_auxiliary_kinds_set_scope_and_abstention_reason(scores, expected_in_scope, expected_reason):
    with create_fake_gate(FakeBackend(scores=scores), ("knows", "fact", "recognition", "scope")) as gate:
        result = gate.score("Who?")
    assert (result.in_scope, result.reason) == (expected_in_scope, expected_reason)
