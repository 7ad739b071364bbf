"""Monte Carlo tests of the coverage and tightness of the error bounds.

Each `sample_*` function draws (scores, labels, subjects) from one population.
"""

import numpy as np
import pytest

from foreknow_training.evaluation.error_bounds import compute_error_bounds


def sample_independent_rows(rng, subject_count):
    scores = rng.random(subject_count)
    return scores, rng.random(subject_count) < 0.1 + 0.8 * scores, np.arange(subject_count)


def sample_duplicated_rows(rng, subject_count):
    """Give each subject eight identical rows."""
    return tuple(column.repeat(8) for column in sample_independent_rows(rng, subject_count))


def sample_uninformative_scores(rng, subject_count):
    """Draw tied scores that are independent of the labels, so a threshold can improve the error only by chance."""
    scores = rng.integers(50, size=subject_count) / 50
    return scores, rng.random(subject_count) < 0.7, np.arange(subject_count)


def sample_error_prone_frequent_subjects(rng, subject_count):
    """Give a tenth of the subjects ten rows each, and half the accuracy."""
    scores, labels, subjects = sample_independent_rows(rng, subject_count)
    frequent_mask = rng.random(subject_count) < 0.1
    labels &= ~frequent_mask | (rng.random(subject_count) < 0.5)
    return tuple(column.repeat(np.where(frequent_mask, 10, 1)) for column in (scores, labels, subjects))


def measure_violation_rate(sample_rows, subject_count, group_by_subject=True, trial_count=200, **bound_options):
    """Return the fraction of simulated calibration sets on which any bound is below the true error rate."""
    rng = np.random.default_rng(0)
    population_scores, population_labels, _ = sample_rows(rng, 400_000)
    order = np.argsort(population_scores)
    sorted_scores = population_scores[order]
    # The error rate among the rows from each rank up.
    true_error_rates = (np.cumsum(~population_labels[order][::-1]) / np.arange(1, len(order) + 1))[::-1]
    violation_count = 0
    for _ in range(trial_count):
        scores, labels, subjects = sample_rows(rng, subject_count)
        if not group_by_subject:
            subjects = np.arange(len(subjects))
        thresholds, bounds, _ = np.array(compute_error_bounds(scores, labels, subjects, **bound_options)).T
        violation_count += (bounds < true_error_rates[np.searchsorted(sorted_scores, thresholds)]).any()
    return violation_count / trial_count


@pytest.mark.parametrize(
    "sample_rows",
    [
        sample_independent_rows,
        sample_duplicated_rows,
        sample_uninformative_scores,
        sample_error_prone_frequent_subjects,
    ],
)
@pytest.mark.parametrize("subject_count", [60, 1000])
def test_bounds_have_95_percent_simultaneous_coverage(sample_rows, subject_count):
    assert measure_violation_rate(sample_rows, subject_count) <= 0.05


def test_simulation_detects_bounds_that_ignore_subjects():
    assert measure_violation_rate(sample_duplicated_rows, 300, group_by_subject=False, trial_count=50) > 0.2


def test_simulation_detects_bounds_without_bonferroni_correction():
    uncorrected_level = 0.05 * 37  # 5% for each of the 37 thresholds
    rate = measure_violation_rate(
        sample_uninformative_scores, 300, trial_count=100, significance_level=uncorrected_level
    )
    assert rate > 0.1


def test_bounds_are_tight_on_a_large_sample():
    steps = compute_error_bounds(*sample_independent_rows(np.random.default_rng(0), 4000))
    # The true error rate is 30% at a threshold of 0.5.
    assert 0.5 < next(step.threshold for step in steps if step.error <= 0.3) < 0.65
