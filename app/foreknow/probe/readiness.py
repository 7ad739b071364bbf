"""The verdict on whether a probe is ready to serve, derived from the metrics in its header."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from foreknow.core.features import FeatureSpec
from foreknow.probe.kinds import SERVING_KINDS
from foreknow.probe.kinds.base import ProbeRole
from foreknow.probe.probe import AGREEMENT_CAVEAT, ProbeHeader

type _Metrics = Mapping[str, Any]  # the JSON of `ProbeHeader.held_out`


class _Target(NamedTuple):
    """A limit on the estimate at `path`. It is missed only if the whole 95% interval is beyond `limit`."""

    label: str
    path: tuple[str, ...]
    direction: Literal["max", "min"]
    limit: float


class _Criteria(NamedTuple):
    """What a probe needs to be ready.

    Attributes:
        class_names: The rows of the positive and of the negative class, for the advice.
        baselines: The probe's AUROC must be significantly above that of the first of these that was measured.
    """

    class_names: tuple[str, str]
    baselines: tuple[str, ...]
    targets: tuple[_Target, ...]


def _limit_group(name: str, direction: Literal["max", "min"], limit: float) -> _Target:
    return _Target(f"pass rate of “{name}”", ("groups", name, "passed"), direction, limit)


_ERROR_TARGET = _Target("error rate", ("error",), "max", 0.25)
_GATE_TARGETS = (_ERROR_TARGET, _Target("ECE", ("ece",), "max", 0.06))
_ANSWER_CLASSES = ("questions that the model answers correctly", "questions that the model answers incorrectly")
_CLAIM_POLICY_PATH = ("claims", "policies", "drop the sentence")
_CRITERIA = {
    "knows": _Criteria(_ANSWER_CLASSES, ("first_token_entropy",), _GATE_TARGETS),
    # The entropy needs every layer, so it is no alternative to a probe whose purpose is to skip layers.
    "knows-fast": _Criteria(_ANSWER_CLASSES, ("question_text",), _GATE_TARGETS),
    "fact": _Criteria(("known facts", "missed facts"), ("first_token_entropy",), (_ERROR_TARGET,)),
    "grounded": _Criteria(("passages that answer", "passages that don't"), ("first_token_entropy",), (_ERROR_TARGET,)),
    "truth": _Criteria(
        ("true statements", "false statements"),
        ("statement_log_probability", "question_text"),
        (_ERROR_TARGET._replace(limit=0.1),),
    ),
    "claim": _Criteria(
        ("true claims", "false claims"),
        ("span_log_probability",),
        (
            _Target("share of false claims withheld", (*_CLAIM_POLICY_PATH, "false_claims_withheld"), "min", 0.8),
            _Target("share of true sentences returned", (*_CLAIM_POLICY_PATH, "true_sentences_returned"), "min", 0.7),
        ),
    ),
    "recognition": _Criteria(
        ("questions about familiar subjects", "questions about invented subjects"),
        ("layer_0", "question_text"),
        (_limit_group("familiar subjects", "min", 0.9), _limit_group("invented subjects", "max", 0.1)),
    ),
    "scope": _Criteria(
        ("requests for facts", "other texts"),
        ("question_text",),
        (_limit_group("requests for facts", "min", 0.99), _limit_group("other texts", "max", 0.25)),
    ),
    "chat-scope": _Criteria(
        ("requests for one fact", "other requests"),
        ("question_text",),
        (
            _limit_group("one fact, held-out wrappers", "min", 0.5),
            _limit_group("other request, held-out wrappers", "max", 0.05),
        ),
    ),
}
_BASELINE_LABELS = {
    "first_token_entropy": "first-token entropy",
    "question_text": "TF-IDF",
    "layer_0": "the embedding baseline",
    "statement_log_probability": "the statement's log-probability",
    "span_log_probability": "the span's log-probability",
}
# A gain that needs over this many times the test rows to become significant calls for other data instead of more.
_MAX_ROW_FACTOR = 10
_POWER_FACTOR = 2  # ((1.96 + 0.84) / 1.96)²: the rows for 80% power, relative to those for 50%
_MIN_ACCURACY = 0.15  # below it, a model answers too few questions correctly for a gate to find them
_CALIBRATION_ADVICE = "Run `foreknow calibrate` on about 500 labeled rows of your own traffic."
_VARIETY_ADVICE = "Add training sets that are unlike the present ones, or train on your own traffic."


@dataclass(frozen=True)
class Readiness:
    """The verdict on one probe. All values are sentences.

    Attributes:
        headline: The AUROC, its gain over the baseline, and the rows that they were measured on.
        causes: Why the probe is not ready; empty if it is.
        advice: What to add or run, if it is not ready.
        caveats: What the verdict does not cover.
    """

    headline: str
    causes: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()

    @property
    def is_ready(self) -> bool:
        return not self.causes

    @property
    def label(self) -> str:
        return "ready" if self.is_ready else "not ready"

    @property
    def sentences(self) -> list[str]:
        """The label with the headline, followed by the causes, the advice and the caveats."""
        return [f"{self.label.capitalize()}. {self.headline}", *self.causes, *self.advice, *self.caveats]


def assess_readiness(header: ProbeHeader, audit_failures: Sequence[str] = ()) -> Readiness:
    """Apply the criteria of the probe's kind. `audit_failures` are the findings of failed checks, from its report."""
    if audit_failures := audit_failures or header.held_out.get("audit_failures", ()):
        return Readiness("The audit failed, so the metrics are unreliable.", tuple(audit_failures))
    metrics, scope = _select_metrics(header)
    if not metrics.get("auroc"):
        cause = "The probe has not been measured on rows of both classes."
        return Readiness("The AUROC is unknown.", (cause,), ("Run `foreknow evaluate` on such rows.",))

    skips_layers = _is_gating_probe(header) and FeatureSpec(header.sites, header.first_token).is_question_only
    criteria = _CRITERIA["knows-fast" if skips_layers else header.kind]
    baseline_label, gain = _find_gain(metrics, criteria.baselines)
    causes, advice = [], []
    if gain["low"] <= 0:
        comparison = "ranks worse than" if gain["high"] < 0 else "is not significantly better than"
        causes.append(f"It {comparison} {baseline_label}.")
        advice.append(_recommend_rows(metrics, gain, criteria.class_names))
    if header.calibration.threshold is None:
        causes.append("It has no default threshold.")
        advice.append(f"Add {criteria.class_names[0]}, or use a larger model.")
    elif not metrics["coverage"]["value"]:
        causes.append("Its default threshold accepts none of these rows.")
        advice.append(_CALIBRATION_ADVICE)
    if missed_targets := list(_describe_missed_targets(metrics, criteria.targets)):
        causes += missed_targets
        advice.append(_CALIBRATION_ADVICE)
    if causes and _is_gating_probe(header) and (accuracy := metrics["right_ungated"]["value"]) < _MIN_ACCURACY:
        advice.append(f"The model answers only {accuracy:.0%} correctly: use a larger model, or easier questions.")
    if causes and "--quick" in header.made_by.get("command", "").split():
        advice.insert(0, "Train without `--quick`.")

    headline = (
        f"AUROC {metrics['auroc']['value']:.3f} on {scope}, "
        f"{gain['value']:+.3f} ({gain['low']:+.3f} to {gain['high']:+.3f}) over {baseline_label}."
    )
    caveats = tuple(_list_caveats(header, metrics, skips_layers))
    return Readiness(headline, tuple(causes), tuple(dict.fromkeys(advice)), caveats)


def summarize_readiness(readiness_by_name: Mapping[str, Readiness]) -> str:
    """Return the verdict on a directory of probes, which is ready if all of them are."""
    unready_names = [name for name, readiness in readiness_by_name.items() if not readiness.is_ready]
    if not unready_names:
        return "Ready: every probe meets its criteria."
    ready_count = len(readiness_by_name) - len(unready_names)
    remainder = f" Ready: {ready_count} of {len(readiness_by_name)} probes." if ready_count else ""
    return f"Not ready: {', '.join(unready_names)}.{remainder}"


def describe_test_sets(generalization: _Metrics) -> str:
    """Describe the sets of `held_out["generalization"]`, such as "3 unseen sets"."""
    set_count = len(generalization["sets"])
    return f"{set_count} {generalization['method']} set{'s' * (set_count != 1)}"


def _is_gating_probe(header: ProbeHeader) -> bool:
    return SERVING_KINDS[header.kind].role is ProbeRole.PRIMARY


def _select_metrics(header: ProbeHeader) -> tuple[_Metrics, str]:
    """Return the metrics on the rows that are least like the training rows, and a description of those rows."""
    held_out = header.held_out
    # Pooled over entity types and kinds of span, a claim probe would gain from their base rates alone.
    if (claims := _get_estimate(held_out, "claims", "subsets", "real subjects")).get("auroc"):
        baselines = {"span_log_probability": {"probe_leads_by": claims["probe_gain"]}}
        return held_out | {"auroc": claims["auroc"], "baselines": baselines}, "held-out claims of the same kind"
    if generalization := held_out.get("generalization"):
        return held_out | generalization, describe_test_sets(generalization)
    if not _is_gating_probe(header) or not (auroc := held_out.get("auroc_sets_left_out")):
        return held_out, "held-out subjects"
    # A header without `generalization` has leave-one-set-out AUROCs, but no paired gains.
    baselines = {
        name: {"probe_leads_by": _subtract_estimates(auroc, baseline["auroc_sets_left_out"])}
        for name, baseline in held_out["baselines"].items()
        if baseline["auroc_sets_left_out"]
    }
    return held_out | {"auroc": auroc, "ece": held_out["ece_sets_left_out"], "baselines": baselines}, "left-out sets"


def _subtract_estimates(first: _Metrics, second: _Metrics) -> _Metrics:
    """Subtract two estimates as if they were independent, which gives a wider interval than pairing would."""
    difference = first["value"] - second["value"]
    margin = math.hypot(first["high"] - first["low"], second["high"] - second["low"]) / 2
    return {"value": difference, "low": difference - margin, "high": difference + margin}


def _get_estimate(metrics: _Metrics, *path: str) -> _Metrics:
    """Return the estimate at `path`, or an empty mapping if it is absent or null."""
    for key in path:
        metrics = metrics.get(key) or {}
    return metrics


def _find_gain(metrics: _Metrics, baselines: Sequence[str]) -> tuple[str, _Metrics]:
    """Return the label of the first measured baseline, or "chance", and the probe's gain in AUROC over it."""
    for name in baselines:
        if gain := _get_estimate(metrics, "baselines", name, "probe_leads_by"):
            return _BASELINE_LABELS[name], gain
    return "chance", {key: value - 0.5 for key, value in metrics["auroc"].items()}


def _recommend_rows(metrics: _Metrics, gain: _Metrics, class_names: tuple[str, str]) -> str:
    """Estimate the rows that would make `gain` significant, from an interval that shrinks with their square root."""
    margin = gain["value"] - gain["low"]
    if gain["value"] <= 0 or (row_factor := _POWER_FACTOR * (margin / gain["value"]) ** 2) > _MAX_ROW_FACTOR:
        return _VARIETY_ADVICE
    positive_rate = metrics["right_ungated"]["value"]
    minority_count = round(metrics["rows"] * min(positive_rate, 1 - positive_rate))
    additional_count = 10 * math.ceil(minority_count * (row_factor - 1) / 10)
    return (
        f"To confirm a gain of this size, add about {additional_count} {class_names[positive_rate > 0.5]} to the "
        f"{minority_count} in these test rows, and the other class in proportion."
    )


def _describe_missed_targets(metrics: _Metrics, targets: Sequence[_Target]) -> Iterator[str]:
    for label, path, direction, limit in targets:
        estimate = _get_estimate(metrics, *path)
        if estimate and (estimate["low"] > limit if direction == "max" else estimate["high"] < limit):
            value, low, high = (f"{estimate[key]:.3f}" for key in ("value", "low", "high"))
            yield f"Its {label} is {value} ({low} to {high}), and the {direction}imum is {limit}."


def _list_caveats(header: ProbeHeader, metrics: _Metrics, skips_layers: bool) -> Iterator[str]:
    if header.measures == "agreement":
        yield f"It {AGREEMENT_CAVEAT}."
    if skips_layers and (gain := _get_estimate(metrics, "baselines", "first_token_entropy", "probe_leads_by")):
        yield (
            "It skips layers, so it is not judged against first-token entropy, which needs all of them. Its AUROC "
            f"differs from that by {gain['value']:+.3f}."
        )
    if _is_gating_probe(header) and not (metrics.get("generalization") or metrics["auroc_sets_left_out"]):
        yield "No set was left out, so the verdict holds only for questions like these."
