"""Simultaneous upper confidence bounds on the error rate of accepted answers, over a grid of thresholds."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import beta

from foreknow.probe.probe import ErrorBound, ErrorBounds
from foreknow_training.metrics.types import BoolArray, IndexArray, ScoreArray
from foreknow_training.model_selection.probe_dataset import ProbeDataset

_SIGNIFICANCE_LEVEL = 0.05
# The numbers of subjects that the thresholds accept form a geometric sequence.
_MIN_ACCEPTED_SUBJECTS = 10
_GRID_RATIO = 1.1


def build_error_bounds(dataset: ProbeDataset, scores: ScoreArray, data_name: str) -> ErrorBounds:
    """Build a probe header's `error_bounds` from the original rows whose score is not NaN."""
    mask = dataset.original_mask & ~np.isnan(scores)
    subjects = dataset.subject_hashes[mask]
    steps = compute_error_bounds(scores[mask], dataset.labels[mask], subjects)
    return ErrorBounds(data=data_name, subjects=len(set(subjects)), numeric_mode=dataset.dtype, steps=steps)


def clamp_thresholds(bounds: ErrorBounds, min_threshold: float) -> ErrorBounds:
    """Raise every threshold to at least `min_threshold`.

    No correct answer may score below `min_threshold`. Raising a threshold then rejects only incorrect answers, so its
    bound remains valid.
    """
    steps = tuple(step._replace(threshold=max(step.threshold, min_threshold)) for step in bounds.steps)
    return bounds.model_copy(update={"steps": steps})


def compute_error_bounds(
    scores: ScoreArray, labels: BoolArray, subjects: NDArray[Any], significance_level: float = _SIGNIFICANCE_LEVEL
) -> tuple[ErrorBound, ...]:
    """Compute bounds, by ascending threshold, that all hold with probability `1 - significance_level`.

    The probe must not have been fitted on these rows. It may have been calibrated on them, because only the order of
    the scores is used.

    One random row represents each subject, which makes the rows independent. Each threshold lies just above a fixed
    rank of their scores, so the number of errors above it is binomial. It gets an exact (Clopper-Pearson) bound, with
    a Bonferroni correction for the number of thresholds.
    """
    permutation = np.random.default_rng(0).permutation(len(scores))
    scores, labels = scores[permutation], labels[permutation]
    _, representative_rows, subject_indices = np.unique(subjects[permutation], return_index=True, return_inverse=True)
    subject_count = len(representative_rows)
    descending_scores = np.sort(scores[representative_rows])[::-1]
    grid_size = math.ceil(math.log(max(subject_count / _MIN_ACCEPTED_SUBJECTS, 1), _GRID_RATIO))
    ranks = np.unique((_MIN_ACCEPTED_SUBJECTS * _GRID_RATIO ** np.arange(grid_size)).astype(int))
    thresholds = np.unique([0, *np.nextafter(descending_scores[ranks[ranks < subject_count]], 2)])
    alpha = significance_level / (len(ranks) + 1)
    overall_cluster_size = _compute_mean_cluster_size(subject_indices)

    bounds = []
    for threshold in thresholds.tolist():
        accepted_mask = scores >= threshold
        accepted_subject_count = accepted_mask[representative_rows].sum()
        if not accepted_subject_count:
            continue
        error_mask = accepted_mask & ~labels
        subject_bound = _compute_upper_bound(error_mask[representative_rows].sum(), accepted_subject_count, alpha)
        # Frequent subjects may have a higher error rate, so the bound also covers all rows. Their sample size assumes
        # that a subject's rows are perfectly correlated (Kish's effective sample size).
        cluster_size = max(_compute_mean_cluster_size(subject_indices[accepted_mask]), overall_cluster_size)
        effective_size = accepted_mask.sum() / cluster_size
        row_bound = _compute_upper_bound(effective_size * error_mask.sum() / accepted_mask.sum(), effective_size, alpha)
        error_rate = math.ceil(max(subject_bound, row_bound) * 1e4) / 1e4
        bounds.append(ErrorBound(threshold, error_rate, round(float(accepted_mask.mean()), 4)))
    return tuple(bounds)


def _compute_mean_cluster_size(subject_indices: IndexArray) -> float:
    """Average, over the rows, the number of rows that have the same subject."""
    return float(np.bincount(subject_indices)[subject_indices].mean())


def _compute_upper_bound(error_count: float, sample_size: float, alpha: float) -> float:
    """Compute the one-sided Clopper-Pearson bound. The counts may be fractional."""
    correct_count = sample_size - error_count
    return float(beta.ppf(1 - alpha, error_count + 1, correct_count)) if correct_count > 1e-9 else 1.0
