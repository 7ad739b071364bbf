"""Metrics with 95% confidence intervals, from a cluster bootstrap that resamples subjects."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from foreknow.core.features import FloatArray
from foreknow_training.metrics.stored_model import StoredModel
from foreknow_training.metrics.types import BoolArray, IndexArray, ScoreArray

# [1 + resamples]: a metric's point estimate, then its value in each resample. NaN where it is undefined.
BootstrapSamples = ScoreArray

ECE_BIN_COUNT = 10
_SEARCH_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")  # their mean counts a tie as half


class Estimate(StoredModel, frozen=True):
    """A point estimate and its 95% confidence interval."""

    value: float
    low: float
    high: float


class Bootstrap:
    """A fixed set of resamples of the subjects.

    All metrics share the resamples, so the difference of two `BootstrapSamples` has a paired confidence interval.
    Array arguments have one entry for each row, and `mask` selects the rows that a metric covers.
    """

    def __init__(self, subjects: NDArray[Any], resample_count: int = 1000) -> None:
        """Draw the resamples from the subject of each row. A `resample_count` of 0 gives point estimates only."""
        unique_subjects, self._subject_indices = np.unique(subjects, return_inverse=True)
        subject_count = len(unique_subjects)
        rng = np.random.default_rng(0)
        draw_counts = np.ones((1 + resample_count, subject_count), np.uint8)
        for resample in draw_counts[1:]:
            resample[:] = np.bincount(rng.integers(subject_count, size=subject_count), minlength=subject_count)
        self._draw_counts = np.ascontiguousarray(draw_counts.T)  # [subjects, 1 + resamples]

    def compute_mean(self, values: BoolArray | ScoreArray, mask: BoolArray) -> BootstrapSamples:
        """Compute the mean of `values`, which for booleans is a proportion."""
        weights = self._get_row_weights(np.flatnonzero(mask))
        samples = _divide_or_nan(values[mask].astype(np.float32) @ weights, weights.sum(0))
        return self._widen_degenerate_interval(samples, mask)

    def compute_auroc(
        self, scores: ScoreArray, labels: BoolArray, mask: BoolArray, strata: NDArray[Any] | None = None
    ) -> BootstrapSamples:
        """Compute the probability that a positive row outscores a negative row; with `strata`, of the same stratum."""
        sample_count = self._draw_counts.shape[1]
        concordant_counts, pair_counts = np.zeros((2, sample_count))
        for stratum_rows in _group_by_stratum(np.flatnonzero(mask), strata):
            positives, negatives = stratum_rows[labels[stratum_rows]], stratum_rows[~labels[stratum_rows]]
            negatives = negatives[np.argsort(scores[negatives])]
            cumulative_weights = np.zeros((len(negatives) + 1, sample_count), np.float32)
            np.cumsum(self._get_row_weights(negatives), axis=0, out=cumulative_weights[1:])
            positive_weights = self._get_row_weights(positives)
            for side in _SEARCH_SIDES:
                ranks = np.searchsorted(scores[negatives], scores[positives], side)
                concordant_counts += (positive_weights * cumulative_weights[ranks]).sum(0, float) / 2
            pair_counts += positive_weights.sum(0, float) * cumulative_weights[-1]
        samples = _divide_or_nan(concordant_counts, pair_counts)
        return self._widen_degenerate_interval(samples, mask & labels, mask & ~labels)

    def compute_within_subject_auroc(self, scores: ScoreArray, labels: BoolArray, mask: BoolArray) -> BootstrapSamples:
        """Compute the AUROC over pairs of rows that have the same subject.

        A subject drawn twice contributes twice its pairs. With subjects as the `strata` of `compute_auroc`, it would
        contribute four times its pairs.
        """
        positives, negatives = np.flatnonzero(mask & labels), np.flatnonzero(mask & ~labels)
        subject_offsets = self._subject_indices * len(scores)
        sort_keys = subject_offsets + np.unique(scores, return_inverse=True)[1]  # by subject, then by score
        negative_keys = np.sort(sort_keys[negatives])
        # For each positive row, its subject's negative rows are negative_keys[start:end].
        starts = np.searchsorted(negative_keys, subject_offsets[positives])
        ends = np.searchsorted(negative_keys, subject_offsets[positives] + len(scores))
        ranks = np.mean([np.searchsorted(negative_keys, sort_keys[positives], side) for side in _SEARCH_SIDES], axis=0)
        weights = self._get_row_weights(positives)
        paired_mask = np.zeros(len(scores), bool)
        paired_mask[positives] = ends > starts
        samples = _divide_or_nan((ranks - starts) @ weights, (ends - starts) @ weights)
        return self._widen_degenerate_interval(samples, paired_mask)

    def compute_ece(self, scores: ScoreArray, labels: BoolArray, mask: BoolArray) -> BootstrapSamples:
        """Compute the expected calibration error over `ECE_BIN_COUNT` bins of equal width.

        Resampling biases an absolute difference upward, so the resamples are recentered on the point estimate.
        """
        weights = self._get_row_weights(np.flatnonzero(mask))
        bin_masks = get_bin_indices(scores[mask]) == np.arange(ECE_BIN_COUNT)[:, None]
        residuals = bin_masks * (scores - labels)[mask]
        samples = _divide_or_nan(np.abs(residuals.astype(np.float32) @ weights).sum(0), weights.sum(0))
        if not np.isnan(samples[1:]).all():
            samples[1:] = np.maximum(0, samples[1:] + samples[0] - np.nanmedian(samples[1:]))
        return samples

    def compute_macro_average(self, metrics: Sequence[BootstrapSamples]) -> BootstrapSamples:
        """Average those of `metrics` whose point estimate is defined."""
        defined_metrics = [samples for samples in metrics if not np.isnan(samples[0])]
        return _divide_or_nan(sum(defined_metrics, np.zeros(self._draw_counts.shape[1])), len(defined_metrics))

    def _widen_degenerate_interval(self, samples: BootstrapSamples, *group_masks: BoolArray) -> BootstrapSamples:
        """Give a point estimate of 0 or 1 the exact binomial interval for the group with the fewest subjects.

        All resamples agree on such a value, so its percentile interval would have zero width.
        """
        if samples[0] in (0, 1):
            subject_count = min(len(set(self._subject_indices[mask])) for mask in group_masks)
            samples[1:] = np.abs(samples[0] - np.random.default_rng(0).beta(1, subject_count, len(samples) - 1))
        return samples

    def _get_row_weights(self, row_indices: IndexArray) -> FloatArray:
        """Return how often each row's subject is drawn, with shape [rows, 1 + resamples]."""
        return self._draw_counts[self._subject_indices[row_indices]].astype(np.float32)


def get_bin_indices(scores: ScoreArray) -> IndexArray:
    """Return the calibration bin of each score."""
    return np.minimum(scores * ECE_BIN_COUNT, ECE_BIN_COUNT - 1).astype(np.intp)


def to_estimate(samples: BootstrapSamples) -> Estimate | None:
    """Convert `samples` to a percentile interval that includes the point estimate, or None if that is undefined."""
    value = samples[0]
    if np.isnan(value):
        return None
    lower, upper = np.nanpercentile(samples, [2.5, 97.5])
    return Estimate(
        value=round(float(value), 4), low=round(float(min(lower, value)), 4), high=round(float(max(upper, value)), 4)
    )


def _group_by_stratum(row_indices: IndexArray, strata: NDArray[Any] | None) -> list[IndexArray]:
    if strata is None:
        return [row_indices]
    sorted_rows = row_indices[np.argsort(strata[row_indices], kind="stable")]
    _, stratum_starts = np.unique(strata[sorted_rows], return_index=True)
    return np.split(sorted_rows, stratum_starts[1:])


def _divide_or_nan(numerator: NDArray[Any], denominator: Any) -> BootstrapSamples:
    return np.asarray(numerator / np.where(denominator, denominator, np.nan), float)
