"""The verdict on a probe, from the metrics in its header."""

import json
from pathlib import Path

import pytest

from foreknow.core.features import ActivationSite
from foreknow.probe import readiness
from foreknow.probe.kinds import SERVING_KINDS
from foreknow.probe.probe import ProbeHeader
from foreknow.probe.readiness import Readiness, assess_readiness, summarize_readiness
from tests.support.fake_backend import make_fake_probe

REPORT_PATHS = sorted((Path(__file__).parents[3] / "probes").glob("*/report.json"))


def make_estimate(value, margin=0.02):
    return {"value": value, "low": value - margin, "high": value + margin}


def make_metrics(entropy_gain=0.05, **values):
    """Make the metrics of a `knows` probe that is ready unless the arguments change that."""
    values = {"auroc": 0.8, "ece": 0.03, "coverage": 0.3, "error": 0.2, "right_ungated": 0.4} | values
    gains = {"first_token_entropy": entropy_gain, "question_text": 0.2}
    return {key: None if value is None else make_estimate(value) for key, value in values.items()} | {
        "rows": 1000,
        "auroc_sets_left_out": None,
        "baselines": {name: {"probe_leads_by": make_estimate(gain)} for name, gain in gains.items()},
    }


def make_header(unseen_metrics, token="prompt_end", **fields):
    """Make a header whose pooled metrics are ready, so that only `unseen_metrics` can make it unready."""
    held_out = make_metrics() | {"generalization": unseen_metrics | {"method": "unseen", "sets": ["a", "b"]}}
    return make_fake_probe(held_out=held_out, sites=(ActivationSite(token, 1),), **fields).header


@pytest.mark.parametrize("values", [{}, {"error": 0.26}, {"ece": 0.07}])
def test_probe_is_ready_unless_it_misses_a_target_significantly(values):
    verdict = assess_readiness(make_header(make_metrics(**values)))
    assert verdict.sentences == [
        "Ready. AUROC 0.800 on 2 unseen sets, +0.050 (+0.030 to +0.070) over first-token entropy."
    ]


@pytest.mark.parametrize(
    ("values", "expected_cause", "expected_advice"),
    [
        # The margin is twice the gain, so 80% power needs 2 * 2² times the 400 rows of the smaller class.
        ({"entropy_gain": 0.01}, "not significantly better than first-token", "about 2800 questions that the model"),
        ({"entropy_gain": 0.001}, "not significantly better than first-token", "training sets that are unlike"),
        ({"entropy_gain": -0.05}, "ranks worse than first-token entropy", "training sets that are unlike"),
        ({"error": 0.28}, "error rate is 0.280 (0.260 to 0.300), and the maximum is 0.25", "foreknow calibrate"),
        ({"ece": 0.09}, "ECE is 0.090", "foreknow calibrate"),
        ({"coverage": 0, "error": None, "right_ungated": 0.1}, "accepts none", "only 10% correctly: use a larger"),
    ],
)
def test_unready_probe_has_a_cause_and_advice(values, expected_cause, expected_advice):
    verdict = assess_readiness(make_header(make_metrics(**values)))
    (cause,) = verdict.causes
    assert expected_cause in cause
    assert expected_advice in " ".join(verdict.advice)


def test_probe_without_threshold_metrics_or_passed_audit_is_not_ready():
    assert assess_readiness(make_header(make_metrics(), threshold=None)).causes == ("It has no default threshold.",)
    assert assess_readiness(make_header(make_metrics()), ["Labels leak."]).causes == ("Labels leak.",)
    assert not assess_readiness(make_fake_probe(held_out=make_metrics() | {"audit_failures": ["A"]}).header).is_ready
    assert "foreknow evaluate" in assess_readiness(make_fake_probe().header).advice[0]


def test_unready_quick_run_is_told_to_train_in_full():
    header = make_header(make_metrics(entropy_gain=0), made_by={"command": "foreknow train --quick --out out"})
    assert assess_readiness(header).advice[0] == "Train without `--quick`."


def test_probe_that_skips_layers_need_not_beat_entropy_but_states_the_difference():
    verdict = assess_readiness(make_header(make_metrics(entropy_gain=-0.05), token="question_end"))
    assert verdict.is_ready
    assert "over TF-IDF" in verdict.headline
    assert "differs from that by -0.050" in verdict.caveats[0]


def test_header_without_generalization_is_judged_by_its_left_out_aurocs():
    held_out = make_metrics(ece_sets_left_out=0.03)
    held_out["auroc_sets_left_out"] = make_estimate(0.85)
    for baseline in held_out["baselines"].values():
        baseline["auroc_sets_left_out"] = make_estimate(0.84)
    verdict = assess_readiness(make_fake_probe(held_out=held_out, first_token=True).header)
    assert verdict.headline == "AUROC 0.850 on left-out sets, +0.010 (-0.018 to +0.038) over first-token entropy."
    assert not verdict.is_ready


@pytest.mark.parametrize("report_path", REPORT_PATHS, ids=lambda path: path.parent.name)
def test_bundled_probes_have_every_metric_that_their_criteria_name(report_path):
    for name, entry in json.loads(report_path.read_bytes())["probes"].items():
        assert "over chance" not in assess_readiness(ProbeHeader.model_validate(entry)).headline
        for target in readiness._CRITERIA[name].targets:
            assert target.path[-1] in readiness._get_estimate(entry["held_out"], *target.path[:-1])


def test_claim_probe_is_judged_within_kinds_of_claim():
    subset = {"auroc": make_estimate(0.7), "probe_gain": make_estimate(0)}
    held_out = make_metrics() | {"claims": {"subsets": {"real subjects": subset}}}
    verdict = assess_readiness(make_fake_probe("claim", held_out=held_out).header)
    assert verdict.headline.startswith("AUROC 0.700")
    assert verdict.causes == ("It is not significantly better than the span's log-probability.",)


def test_every_kind_has_criteria():
    assert SERVING_KINDS.keys() <= readiness._CRITERIA.keys()


def test_directory_is_ready_only_if_every_probe_is():
    ready, unready = Readiness(""), Readiness("", ("A cause.",))
    assert summarize_readiness({"knows": ready}).startswith("Ready")
    assert summarize_readiness({"knows": ready, "claim": unready}) == "Not ready: claim. Ready: 1 of 2 probes."
