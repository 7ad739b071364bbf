"""Control metrics that only some probe kinds have: possible confounders of the AUROC, and results by subgroup."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from foreknow.datafiles.questions import Question
from foreknow.errors import DataError
from foreknow_training.evaluation.evaluator import Evaluator
from foreknow_training.evaluation.predictions import Predictions
from foreknow_training.metrics.bootstrap import to_estimate
from foreknow_training.metrics.held_out import (
    ExtraOutputMetrics,
    GroupMetrics,
    HeldOutMetrics,
    PairedComparison,
    PairedMetrics,
    ShortcutMetrics,
)
from foreknow_training.metrics.types import BoolArray, ScoreArray
from foreknow_training.model_selection.probe_dataset import ProbeDataset, TrainTestSplit

Strata = NDArray[np.str_]  # each row's stratum; empty for a missing value
ShortcutVariables = Mapping[str, Sequence[object]]  # by name, each row's value; "" if it is missing

_MAX_BIN_COUNT = 20
_PAIRED_BASELINES = (
    "recognition",
    "layer_0",
    "plain_recipe",
    "mean_log_probability",
    "statement_log_probability",
    "span_log_probability",
)


def validate_shortcut_columns(questions: Sequence[Question], shortcut_columns: Sequence[str]) -> None:
    """Raise `DataError` if one of `shortcut_columns` is missing or empty in every row."""
    for column in shortcut_columns:
        if not any(_get_cell(question, column) for question in questions):
            raise DataError(f"--shortcut: no row has anything under {column!r}. Name a non-empty column of --data")


def build_shortcut_strata(
    dataset: ProbeDataset, built_in_variables: ShortcutVariables, shortcut_columns: Sequence[str]
) -> dict[str, Strata]:
    """Stratify the rows by each variable that a probe could learn instead of the model's knowledge.

    The keys are stored in report.json.
    """
    variables = dict(built_in_variables)
    for column in shortcut_columns:
        variables[column] = [_get_cell(question, column) for question in dataset.questions]
    return {
        name: _discretize_values(np.array([str(value) for value in values]), dataset.primary_mask)
        for name, values in variables.items()
    }


def compute_metrics_with_controls(
    evaluator: Evaluator,
    predictions: Predictions,
    shortcut_strata: Mapping[str, Strata],
    train_test_splits: Sequence[TrainTestSplit],
    group_masks: Mapping[str, BoolArray],
    has_paired_rows: bool,
) -> HeldOutMetrics:
    """Extend `Evaluator.compute_metrics` with `shortcuts`, `groups` and, if `has_paired_rows`, `pairs`."""
    shortcut_scores = {
        name: _compute_target_encoding(evaluator.dataset, strata, train_test_splits)
        for name, strata in shortcut_strata.items()
    }
    metrics = evaluator.compute_metrics(predictions).replace_fields(
        shortcuts=_compute_shortcut_metrics(evaluator, predictions, shortcut_strata, shortcut_scores),
        groups=compute_group_metrics(evaluator, predictions, group_masks),
    )
    if has_paired_rows:
        baselines = evaluator.baselines
        baseline_scores = {name: baselines[name].scores for name in _PAIRED_BASELINES if name in baselines}
        pairs = _compute_paired_metrics(evaluator, predictions, baseline_scores | shortcut_scores)
        metrics = metrics.replace_fields(pairs=pairs)
    return metrics


def compute_extra_output_metrics(
    evaluator: Evaluator, predictions: Predictions, group_masks: Mapping[str, BoolArray]
) -> ExtraOutputMetrics:
    """Compute the metrics of an output after the first. `evaluator.dataset` has that output's labels."""
    metrics = evaluator.compute_subset_metrics(predictions, evaluator.primary_mask)
    return ExtraOutputMetrics(**dict(metrics), groups=compute_group_metrics(evaluator, predictions, group_masks))


def _compute_shortcut_metrics(
    evaluator: Evaluator,
    predictions: Predictions,
    shortcut_strata: Mapping[str, Strata],
    shortcut_scores: Mapping[str, ScoreArray],
) -> dict[str, ShortcutMetrics]:
    """Compute the metrics of each shortcut that has a value in some test row."""
    labels, compute_auroc = evaluator.dataset.labels, evaluator.bootstrap.compute_auroc
    metrics = {}
    for name, strata in shortcut_strata.items():
        scores, mask = shortcut_scores[name], evaluator.primary_mask & (strata != "")
        if mask.any():
            metrics[name] = ShortcutMetrics(
                row_count=int(mask.sum()),
                shortcut_auroc=to_estimate(compute_auroc(scores, labels, mask & ~np.isnan(scores))),
                stratified_auroc=to_estimate(compute_auroc(predictions.scores, labels, mask, strata)),
            )
    return metrics


def compute_group_metrics(
    evaluator: Evaluator, predictions: Predictions, group_masks: Mapping[str, BoolArray]
) -> dict[str, GroupMetrics]:
    """Compute the acceptance rate of each subgroup that has test rows."""
    metrics = {}
    for name, group_mask in group_masks.items():
        mask = group_mask & evaluator.test_mask
        if mask.any():
            acceptance_rate = to_estimate(evaluator.bootstrap.compute_mean(predictions.accepted_mask, mask))
            metrics[name] = GroupMetrics(row_count=int(mask.sum()), acceptance_rate=acceptance_rate)
    return metrics


def _compute_paired_metrics(
    evaluator: Evaluator, predictions: Predictions, baseline_scores: Mapping[str, ScoreArray]
) -> PairedMetrics | None:
    """Compute within-subject AUROCs, which control for a subject's popularity. Return None if there are no pairs."""
    labels, primary_mask = evaluator.dataset.labels, evaluator.primary_mask
    paired_subjects = evaluator.dataset.find_paired_subjects(primary_mask)
    if not len(paired_subjects):
        return None
    compute_auroc = evaluator.bootstrap.compute_within_subject_auroc
    comparisons = {}
    for name, scores in baseline_scores.items():
        mask = primary_mask & ~np.isnan(scores)
        baseline_auroc = compute_auroc(scores, labels, mask)
        gain = compute_auroc(predictions.scores, labels, mask) - baseline_auroc
        comparisons[name] = PairedComparison(auroc=to_estimate(baseline_auroc), probe_gain=to_estimate(gain))
    probe_auroc = compute_auroc(predictions.scores, labels, primary_mask)
    return PairedMetrics(subject_count=len(paired_subjects), auroc=to_estimate(probe_auroc), comparisons=comparisons)


def _compute_target_encoding(
    dataset: ProbeDataset, strata: Strata, train_test_splits: Sequence[TrainTestSplit]
) -> ScoreArray:
    """Score each test row by the positive rate of its stratum's training rows, smoothed toward the base rate."""
    unique_strata, stratum_indices = np.unique(strata, return_inverse=True)
    scores = np.full(len(dataset), np.nan)
    for train_rows, test_rows in train_test_splits:
        primary_rows = train_rows[dataset.primary_mask[train_rows]]
        labels = dataset.labels[primary_rows]
        positive_counts = np.bincount(stratum_indices[primary_rows], labels, len(unique_strata))
        row_counts = np.bincount(stratum_indices[primary_rows], minlength=len(unique_strata))
        positive_rates = (positive_counts + labels.mean()) / (row_counts + 1)
        scores[test_rows] = positive_rates[stratum_indices[test_rows]]
    return scores


def _discretize_values(values: Strata, mask: BoolArray) -> Strata:
    """Lowercase a text column. Cut a numeric one into quantile bins if `mask` has over `_MAX_BIN_COUNT` values."""
    try:
        numbers = np.array([float(value or "nan") for value in values])
    except ValueError:
        return np.char.lower(values)
    finite_mask = np.isfinite(numbers)
    if len(np.unique(numbers[finite_mask & mask])) <= _MAX_BIN_COUNT:
        return np.where(finite_mask, numbers.astype(str), "")
    bin_edges = np.quantile(numbers[finite_mask & mask], np.arange(1, _MAX_BIN_COUNT) / _MAX_BIN_COUNT)
    return np.where(finite_mask, np.searchsorted(bin_edges, numbers).astype(str), "")


def _get_cell(question: Question, column: str) -> str:
    return question.extra_columns.get(column, "")
