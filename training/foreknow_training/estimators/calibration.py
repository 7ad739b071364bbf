"""Platt scaling of logits to probabilities, and selection of the default decision threshold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

from foreknow.probe.kinds.base import ServingKind
from foreknow.probe.probe import Calibration
from foreknow_training.metrics.types import BoolArray, IndexArray, ScoreArray
from foreknow_training.model_selection.probe_dataset import ProbeDataset

MIN_THRESHOLD = 0.5
MAX_ERROR_RATE = 0.25
# Easy sets hide the errors of hard ones in a pooled rate, so this fraction of the sets must each meet the limit.
_MIN_PASSING_SET_FRACTION = 0.75
_MIN_ACCEPTED_ROWS_PER_SET = 10  # for its error rate to count


class QuestionSets(NamedTuple):
    """The set of each calibration row, and row weights that give each set the same total."""

    names: NDArray[np.str_]
    weights: ScoreArray


@dataclass(frozen=True)
class CalibrationPolicy:
    """How a probe's scores are calibrated and its default threshold is selected.

    Attributes:
        serving_kind: Supplies the confidence of a score, and whether accepting a row is correct.
        select_threshold: Maps those two arrays to the default threshold, or to None if none is acceptable.
        fits_intercept: If false, a logit of zero maps to a score of 0.5.
        includes_unanswerable_rows: Whether rows about invented subjects count, as negatives.
        leaves_sets_out: Whether a run with several question sets calibrates on the logits of left-out sets.
    """

    serving_kind: ServingKind
    select_threshold: Callable[[ScoreArray, BoolArray], float | None]
    fits_intercept: bool = True
    includes_unanswerable_rows: bool = True
    leaves_sets_out: bool = False

    def select_rows(self, dataset: ProbeDataset) -> BoolArray:
        """Return the mask of the rows to calibrate on."""
        return dataset.original_mask if self.includes_unanswerable_rows else dataset.primary_mask


def fit_calibration(
    logits: ScoreArray,
    labels: BoolArray,
    policy: CalibrationPolicy,
    gate_calibration: Calibration | None = None,
    left_out_sets: QuestionSets | None = None,
) -> Calibration:
    """Fit Platt scaling, and select the default threshold.

    Args:
        logits: Logits of rows that the probe was not fitted on.
        gate_calibration: If a gate selected these rows, its calibration. It is kept if the fitted slope is not
            positive.
        left_out_sets: If each logit is from a fit without the row's whole set, those sets.

    Returns:
        The calibration. Its `threshold` is None if no threshold is acceptable to `policy`.
    """
    row_weights = left_out_sets.weights if left_out_sets else None
    regression = LogisticRegression(fit_intercept=policy.fits_intercept).fit(logits[:, None], labels, row_weights)
    slope, intercept = regression.coef_.item(), np.asarray(regression.intercept_).item()
    if slope <= 0 and gate_calibration:
        # A constant score would rate the rows that the gate rejected as high as those that it accepted.
        slope, intercept = gate_calibration.slope, gate_calibration.intercept
    elif slope < 0:
        # An uninformative probe predicts the base rate instead of its inverted noise.
        slope = 0.0
        intercept = logit(labels.mean()) if policy.fits_intercept else 0.0
    calibration = Calibration(slope=slope, intercept=intercept, threshold=None, error=None, coverage=0)
    scores = calibration.compute_scores(logits)
    confidences = policy.serving_kind.compute_confidence(scores)
    correct_mask = policy.serving_kind.is_prediction_correct(scores, labels)
    threshold = policy.select_threshold(confidences, correct_mask)
    if threshold is not None and left_out_sets:
        threshold = find_threshold_across_sets(confidences, correct_mask, left_out_sets.names, threshold)
    if threshold is None:
        return calibration
    accepted_mask = confidences >= threshold
    error_rate = float(1 - correct_mask[accepted_mask].mean())
    return calibration.model_copy(
        update={"threshold": threshold, "error": error_rate, "coverage": float(accepted_mask.mean())}
    )


def find_default_threshold(
    scores: ScoreArray,
    labels: BoolArray,
    min_threshold: float = MIN_THRESHOLD,
    max_error_rate: float = MAX_ERROR_RATE,
    min_accepted_count: int = 1,
) -> float | None:
    """Find the lowest threshold from `min_threshold` up whose error rate is at most `max_error_rate`, if any.

    The error rate is the fraction of negative rows among those whose score reaches the threshold. There must be
    `min_accepted_count` such rows.
    """
    feasible = _list_feasible_thresholds(scores, labels, min_threshold, max_error_rate, min_accepted_count)
    return float(feasible[0]) if len(feasible) else None


def find_threshold_across_sets(
    scores: ScoreArray, labels: BoolArray, set_names: NDArray[np.str_], min_threshold: float
) -> float | None:
    """Find the lowest threshold from `min_threshold` up that meets `MAX_ERROR_RATE` overall and in most sets."""
    candidates = _list_feasible_thresholds(scores, labels, min_threshold, MAX_ERROR_RATE)
    set_masks = [set_names == name for name in np.unique(set_names)]
    set_error_rates = np.array(
        [_compute_error_rates(scores[mask], labels[mask], candidates, _MIN_ACCEPTED_ROWS_PER_SET) for mask in set_masks]
    )
    passing_counts, measured_counts = (set_error_rates <= MAX_ERROR_RATE).sum(0), (~np.isnan(set_error_rates)).sum(0)
    feasible = candidates[passing_counts >= _MIN_PASSING_SET_FRACTION * measured_counts]
    return float(feasible[0]) if len(feasible) else None


def _list_feasible_thresholds(
    scores: ScoreArray, labels: BoolArray, min_threshold: float, max_error_rate: float, min_accepted_count: int = 1
) -> ScoreArray:
    """List, in ascending order, the thresholds from `min_threshold` up that meet `max_error_rate`."""
    candidates = np.union1d([min_threshold], scores[scores >= min_threshold])
    return candidates[_compute_error_rates(scores, labels, candidates, min_accepted_count) <= max_error_rate]


def _compute_error_rates(
    scores: ScoreArray, labels: BoolArray, thresholds: ScoreArray, min_accepted_count: int = 1
) -> ScoreArray:
    """Compute the error rate at each of `thresholds`, or NaN where fewer than `min_accepted_count` rows reach it."""
    accepted_counts = count_at_or_above(scores, thresholds)
    error_counts = count_at_or_above(scores[~labels], thresholds)
    return np.asarray(error_counts / np.where(accepted_counts >= min_accepted_count, accepted_counts, np.nan))


def count_at_or_above(scores: ScoreArray, thresholds: ScoreArray) -> IndexArray:
    """Count, for each of `thresholds`, the scores that reach it."""
    return len(scores) - np.searchsorted(np.sort(scores), thresholds)
