"""A prose summary of a probe's metrics and audit, which follows the verdict in the `verdict` of report.json."""

from collections.abc import Iterator, Mapping, Sequence

from foreknow.probe.probe import ProbeHeader
from foreknow_training.evaluation.predictions import BASELINE_DISPLAY_NAMES
from foreknow_training.metrics.bootstrap import Estimate
from foreknow_training.metrics.diagnostics import AuditCheck
from foreknow_training.metrics.held_out import (
    BaselineComparison,
    GeneralizationMetrics,
    HeldOutMetrics,
    PairedComparison,
)
from foreknow_training.reporting.wording import ReportWording

# The audit reports on the first two, and the third contains the probe itself.
_OMITTED_BASELINES = ("question_text", "layer_0", "probe_and_log_probability")
_RATING_BY_MIN_AUROC = {0.9: "very well", 0.8: "well", 0.7: "fairly well", 0: "poorly"}
_RECALIBRATION_ECE = 0.06  # above this leave-one-set-out ECE, the summary recommends calibrating


def summarize_results(
    header: ProbeHeader, metrics: HeldOutMetrics, checks: Sequence[AuditCheck], wording: ReportWording
) -> list[str]:
    """Summarize a probe's `metrics` and `checks` in sentences. After a failed audit, there are none."""
    if any(check.result == "failed" for check in checks):
        return []
    warnings = [check.finding for check in checks if check.result == "warning"]
    if generalization := metrics.generalization:
        return [
            *_describe_new_sets(generalization, wording),
            *_describe_baselines(generalization.baselines),
            *_describe_default_threshold(header, metrics, wording),
            *_describe_controls(metrics),
            *warnings,
        ]
    return [
        _describe_auroc(header, metrics, wording),
        *_describe_default_threshold(header, metrics, wording),
        *_describe_baselines(metrics.baselines),
        *_describe_controls(metrics),
        *_describe_generalization(metrics),
        *warnings,
    ]


def _describe_new_sets(metrics: GeneralizationMetrics, wording: ReportWording) -> Iterator[str]:
    if metrics.coverage and metrics.error_rate and metrics.recall:
        yield (
            f"On the {metrics.method} sets, {metrics.coverage.value:.0%} of the rows are {wording.accepted_term} "
            f"at the default threshold, with an error rate of {metrics.error_rate.value:.0%}. That keeps "
            f"{metrics.recall.value:.0%} of the {wording.correct_term or wording.class_names[0]} rows."
        )
    if metrics.ece and metrics.mean_ece:
        yield f"The ECE is {metrics.ece.value:.3f} pooled, and {metrics.mean_ece.value:.3f} as the mean of the sets."


def _describe_auroc(header: ProbeHeader, metrics: HeldOutMetrics, wording: ReportWording) -> str:
    auroc = metrics.auroc
    if not auroc:
        return "All rows have the same label, so the AUROC is undefined."
    task = wording.task_description
    if header.measures == "agreement":
        task = "self-consistent answers from inconsistent ones"
    if auroc.low <= 0.5:
        return (
            f"The probe is not significantly better than chance at separating {task}: AUROC {_format_estimate(auroc)}."
        )
    rating = next(rating for min_auroc, rating in _RATING_BY_MIN_AUROC.items() if auroc.value >= min_auroc)
    return f"The probe separates {task} {rating}: AUROC {_format_estimate(auroc)} on held-out subjects."


def _describe_default_threshold(header: ProbeHeader, metrics: HeldOutMetrics, wording: ReportWording) -> Iterator[str]:
    if header.measures == "agreement":
        yield "In this report, “right” means self-consistent, and there is no error bound."
    elif not metrics.generalization:
        yield from wording.describe_default_threshold(metrics)
    if groups := metrics.groups:
        acceptance_rates = (
            f"{name} {group.acceptance_rate.value:.1%}" for name, group in groups.items() if group.acceptance_rate
        )
        yield f"{wording.accepted_term.capitalize()}: {'; '.join(acceptance_rates)}."


def _describe_baselines(baselines: Mapping[str, BaselineComparison | PairedComparison]) -> Iterator[str]:
    weaker_names, tied_names, stronger_names = [], [], []
    for name, baseline in baselines.items():
        gain = baseline.probe_gain
        if name in _OMITTED_BASELINES or not gain:
            continue
        if gain.low > 0:
            weaker_names.append(BASELINE_DISPLAY_NAMES[name])
        elif gain.high < 0:
            stronger_names.append(BASELINE_DISPLAY_NAMES[name])
        else:
            tied_names.append(BASELINE_DISPLAY_NAMES[name])
    if weaker_names:
        yield f"It outperforms {_join_names(weaker_names)}."
    if tied_names:
        yield f"It does not differ significantly from {_join_names(tied_names)}."
    if stronger_names:
        yield f"It underperforms {_join_names(stronger_names)}."


def _describe_controls(metrics: HeldOutMetrics) -> Iterator[str]:
    pairs = metrics.pairs
    if pairs and pairs.auroc:
        yield f"Its within-subject AUROC is {_format_estimate(pairs.auroc)}."
    for name, shortcut in metrics.shortcuts.items():
        if shortcut.shortcut_auroc and shortcut.stratified_auroc:
            yield (
                f"“{name}” alone reaches AUROC {_format_estimate(shortcut.shortcut_auroc)}; stratified by it, "
                f"the probe reaches {_format_estimate(shortcut.stratified_auroc)}."
            )
    negated = metrics.statements.get("negated")
    if negated and negated.auroc:
        yield f"On negated statements, its AUROC is {_format_estimate(negated.auroc)}."


def _describe_generalization(metrics: HeldOutMetrics) -> Iterator[str]:
    if within_relation_auroc := metrics.within_relation_auroc:
        yield f"Its within-relation AUROC is {_format_estimate(within_relation_auroc)}."
    left_out_auroc = metrics.left_out_sets_auroc
    if left_out_auroc and metrics.left_out_sets_ece:
        ece = metrics.left_out_sets_ece.value
        advice = ": calibrate it before using it on a new question type" if ece > _RECALIBRATION_ECE else ""
        yield (
            f"On a set left out of training, its mean AUROC is {_format_estimate(left_out_auroc)} and its mean ECE "
            f"is {ece:.2f}{advice}."
        )
    elif metrics.method != "new data":
        yield "No set could be left out of training, so generalization to other types of text was not measured."


def _join_names(names: Sequence[str]) -> str:
    """Join `names` as "a, b and c"."""
    *leading_names, last_name = names
    return f"{', '.join(leading_names)} and {last_name}" if leading_names else last_name


def _format_estimate(estimate: Estimate) -> str:
    return f"{estimate.value:.2f} ({estimate.low:.2f} to {estimate.high:.2f})"
