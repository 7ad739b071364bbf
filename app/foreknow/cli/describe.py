"""Formats probes and scores for the terminal."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from foreknow.probe.bundled import get_trained_config
from foreknow.probe.kinds.base import ProbeRole
from foreknow.probe.probe import Probe
from foreknow.probe.readiness import assess_readiness, describe_test_sets, summarize_readiness

type _TableRow = tuple[str, str]  # a label and a value

_AUROC_COLUMN_TITLES = {
    "auroc": "pooled",
    "auroc_within_relations": "within relations",
    "auroc_sets_left_out": "leave one dataset out",
}


def format_probe(probe: Probe) -> str:
    """Return a summary line for the probe's threshold, followed by a table of its verdict and its header."""
    headline, *details = assess_readiness(probe.header).sentences
    rows = [("verdict", headline), *(("", sentence) for sentence in details)]
    metrics = probe.header.held_out
    if generalization := metrics.get("generalization"):
        rows += _iterate_generalization_rows(probe, generalization)
    rows += _iterate_metadata_rows(probe)
    if metrics:
        rows += _iterate_metric_rows(probe, metrics)
        rows += _iterate_auroc_rows(metrics)
    for key, label in (("command", "created by"), ("calibrated_on", "calibrated on")):
        if key in probe.header.made_by:
            rows.append((label, probe.header.made_by[key]))
    return "\n".join([probe.describe_threshold(), *(f"  {label:<28} {value}" for label, value in rows)])


def format_verdicts(probes: Sequence[Probe]) -> str:
    """Return the verdict on all of `probes`, then each probe's, with the causes and the advice if it is not ready."""
    readiness_by_name = {probe.name: assess_readiness(probe.header) for probe in probes}
    lines = [summarize_readiness(readiness_by_name)]
    for name, readiness in readiness_by_name.items():
        lines.append(f"  {name:<12} {readiness.label:<10} {readiness.headline}")
        lines += [f"{'':<26}{' '.join(sentences)}" for sentences in (readiness.causes, readiness.advice) if sentences]
    return "\n".join(lines)


def _iterate_generalization_rows(probe: Probe, metrics: dict[str, Any]) -> Iterator[_TableRow]:
    yield describe_test_sets(metrics), f"{', '.join(metrics['sets'])} ({metrics['rows']} rows)"
    yield "  mean AUROC", _format_auroc(metrics["auroc"])
    for name, baseline in metrics["baselines"].items():
        gain = f"the probe's gain {_format_estimate(baseline['probe_leads_by'], '+.3f')}"
        yield f"    {name.replace('_', ' ')}", _format_columns([_format_auroc(baseline["auroc"]), gain])
    yield "  ECE", f"{_format_auroc(metrics['ece'])} pooled, {_format_auroc(metrics['mean_ece'])} mean"
    rate_labels = probe.serving_kind.get_headline_rates(probe.header.measures == "agreement")
    for key, label in (rate_labels | {"right_kept": "recall"}).items():
        yield f"  {label}", _format_rate(metrics[key])


def _iterate_metadata_rows(probe: Probe) -> Iterator[_TableRow]:
    header = probe.header
    yield "kind", f"{header.kind} (format {header.format_version}, trained in {header.numeric_mode})"
    if int8_check := header.int8:
        outcome = "passed" if int8_check.passed else "failed"
        effect = f"mean score shift {int8_check.mean_shift:.3f}, AUROC loss {int8_check.auroc_cost:.3f}"
        yield "int8 check", f"{outcome} on {int8_check.rows} training rows: {effect}"
    yield "model", header.model.name
    for field_name, value in header.model.fingerprint:
        yield f"  {field_name.replace('_', ' ')}", value
    yield "  config.json", "compared with the model's" if get_trained_config(header.model) else "not recorded"
    yield "prompt", f"{header.prompt.system!r}, and {len(header.prompt.examples)} examples"
    for token in dict.fromkeys(site.token for site in header.sites):
        layers = (
            f"{site.layer} (loop {site.loop})" if site.loop else str(site.layer)
            for site in header.sites
            if site.token == token
        )
        yield f"features at {token}", f"layers {', '.join(layers)}"
    if header.first_token:
        is_span_probe = probe.serving_kind.role is ProbeRole.CLAIM_CHECK
        yield (
            "features",
            "the span's token statistics" if is_span_probe else "the distribution of the first answer token",
        )
    if header.span_kinds:
        yield "withholds text for", ", ".join(header.span_kinds)
    for output_name in probe.extra_output_names:
        yield f"{output_name} threshold", f"{probe.get_output_threshold(output_name):.3g}"
    if bounds := header.error_bounds:
        min_error = min(step.error for step in bounds.steps)
        yield "max_error", f"{min_error:.1%} or higher, on data like {bounds.data} ({bounds.subjects} subjects)"


def _iterate_metric_rows(probe: Probe, metrics: dict[str, Any]) -> Iterator[_TableRow]:
    serving_kind = probe.serving_kind
    yield "held-out metrics", f"{metrics['rows']} rows ({metrics['method']}), with 95% confidence intervals"
    for key, label in serving_kind.get_headline_rates(probe.header.measures == "agreement").items():
        yield f"  {label}", _format_rate(metrics[key])
    if claim_metrics := metrics.get("claims"):
        served_policy, *_ = claim_metrics["policies"].values()
        for key in ("false_claims_withheld", "true_sentences_returned"):
            yield f"  {key.replace('_', ' ')}", _format_rate(served_policy[key])
    if generalization := metrics.get("generalization"):
        for name, subset in metrics["sets"].items():
            if name not in generalization["sets"]:
                rates = f"coverage {_format_rate(subset['coverage'])}, error rate {_format_rate(subset['error'])}"
                yield f"  {name}", f"AUROC {_format_auroc(subset['auroc'])}, {rates}"
    for name, group in metrics["unanswerable"].items():
        yield f"  {serving_kind.abstention_rate_label}", f"{_format_rate(group['abstained'])} on {name}"
    for name, group in metrics.get("groups", {}).items():
        yield "  pass rate", f"{_format_rate(group['passed'])} on {name}"
    if pair_metrics := metrics.get("pairs"):
        yield "  AUROC within a subject", _format_auroc(pair_metrics["auroc"])
    for name, shortcut in metrics.get("shortcuts", {}).items():
        shortcut_auroc, stratified_auroc = _format_auroc(shortcut["alone"]), _format_auroc(shortcut["held_fixed"])
        yield f"  {name}", f"AUROC {shortcut_auroc} alone; the probe's, stratified by it, {stratified_auroc}"
    if grade_metrics := metrics.get("against_grades"):
        yield "  labels match grades", _format_rate(grade_metrics["labels_match"])
        yield "  AUROC against grades", _format_auroc(grade_metrics["auroc"])


def _iterate_auroc_rows(metrics: dict[str, Any]) -> Iterator[_TableRow]:
    """Yield a table with one row for the probe and one for each baseline."""
    keys = [key for key in _AUROC_COLUMN_TITLES if metrics[key]]
    yield "AUROC", _format_columns(_AUROC_COLUMN_TITLES[key] for key in keys)
    for name, method_metrics in {"this probe": metrics, **metrics["baselines"]}.items():
        cells = [_format_auroc(method_metrics[key]) for key in keys]
        if method_metrics["rows"] < metrics["rows"]:  # An expensive baseline runs on a sample.
            cells.append(f"on {method_metrics['rows']} rows")
        yield f"  {name.replace('_', ' ')}", _format_columns(cells)


def _format_columns(cells: Iterable[str]) -> str:
    return "".join(f"{cell:<26}" for cell in cells).rstrip()


def _format_rate(estimate: dict[str, Any] | None) -> str:
    return _format_estimate(estimate, ".1%")


def _format_auroc(estimate: dict[str, Any] | None) -> str:
    return _format_estimate(estimate, ".3f")


def _format_estimate(estimate: dict[str, Any] | None, format_spec: str) -> str:
    """Format a value with its confidence interval, or "-" if it is missing."""
    if estimate is None:
        return "-"
    value, low, high = (format(estimate[key], format_spec) for key in ("value", "low", "high"))
    return f"{value} ({low} to {high})"


def format_score(score: float, threshold: float | None, probe: Probe) -> str:
    """Format a result's score and threshold. If `threshold` is None, explain why `probe` has none."""
    threshold_text = probe.describe_threshold() if threshold is None else f"threshold {threshold:.2f}"
    return f"score {score:.2f}, {threshold_text}"
