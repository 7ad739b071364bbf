"""The metric types load the stored JSON, and serialize back to it unchanged."""

import json
from pathlib import Path

import pytest
from pydantic import ValidationError

from foreknow_training.metrics.bootstrap import Estimate
from foreknow_training.metrics.diagnostics import CrossValidationAurocs
from foreknow_training.metrics.held_out import HeldOutMetrics
from foreknow_training.reporting.schema import Report

REPORT_PATHS = sorted((Path(__file__).parents[4] / "probes").glob("*/report.json"))
ESTIMATE_JSON = {"value": 0.5, "low": 0.25, "high": 0.75}


@pytest.fixture(params=REPORT_PATHS, ids=lambda path: path.parent.name)
def report_json(request):
    return json.loads(request.param.read_bytes())


@pytest.fixture
def held_out_json():
    return json.loads(REPORT_PATHS[0].read_bytes())["probes"]["knows"]["held_out"]


def test_bundled_report_round_trips_with_the_same_keys_and_values(report_json):
    # The bundled reports order the keys of some entries differently. Comparing text distinguishes 0 from 0.0.
    serialized_json = Report.from_json(report_json).to_json()
    assert json.dumps(serialized_json, sort_keys=True) == json.dumps(report_json, sort_keys=True)


def test_bundled_held_out_metrics_round_trip_in_the_same_key_order(report_json):
    for entry in report_json["probes"].values():
        assert json.dumps(HeldOutMetrics.from_json(entry["held_out"]).to_json()) == json.dumps(entry["held_out"])


def test_null_pairs_differ_from_absent_pairs(held_out_json):
    metrics = HeldOutMetrics.from_json(held_out_json)
    assert "pairs" not in metrics.to_json()
    assert metrics.replace_fields(pairs=None, label_agreement=None).to_json() == held_out_json | {"pairs": None}


def test_undefined_cross_validation_aurocs_are_omitted():
    aurocs = CrossValidationAurocs(auroc=0.5, within_relation_auroc=None, left_out_sets_auroc=0.25)
    assert aurocs.to_json() == {"auroc": 0.5, "auroc_sets_left_out": 0.25}


def test_from_json_ignores_unknown_keys():
    assert Estimate.from_json(ESTIMATE_JSON | {"median": 0.5}).to_json() == ESTIMATE_JSON


def test_replace_fields_rejects_unknown_fields():
    with pytest.raises(ValidationError, match="median"):
        Estimate.from_json(ESTIMATE_JSON).replace_fields(median=0.5)
