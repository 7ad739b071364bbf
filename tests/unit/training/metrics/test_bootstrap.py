"""Point estimates and confidence intervals of the cluster bootstrap."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from foreknow_training.metrics.bootstrap import Bootstrap, to_estimate

COARSE_SCORES = st.integers(0, 10).map(lambda tenths: tenths / 10)  # few distinct values, so ties are common


def estimate_proportion(values, subjects):
    return to_estimate(Bootstrap(subjects).compute_mean(values, np.ones(len(values), bool)))


def estimate_ece(scores, labels):
    return to_estimate(Bootstrap(np.arange(len(labels))).compute_ece(scores, labels, np.ones(len(labels), bool)))


@given(st.lists(st.tuples(COARSE_SCORES, st.booleans(), st.sampled_from("ab"), st.integers(0, 3)), min_size=4))
def test_auroc_matches_brute_force_pair_count_within_strata(rows):
    scores, labels, strata, repeat_counts = map(np.array, zip(*rows, strict=True))
    pair_count = concordant_count = 0
    for positive in np.flatnonzero(labels):
        for negative in np.flatnonzero(~labels & (strata == strata[positive])):
            weight = repeat_counts[positive] * repeat_counts[negative]
            pair_count += weight
            if scores[positive] > scores[negative]:
                concordant_count += weight
            elif scores[positive] == scores[negative]:
                concordant_count += weight / 2
    assume(pair_count)
    indices = np.repeat(np.arange(len(rows)), repeat_counts)
    bootstrap = Bootstrap(indices, resample_count=0)
    auroc = bootstrap.compute_auroc(scores[indices], labels[indices], np.ones(len(indices), bool), strata[indices])
    assert auroc == pytest.approx([concordant_count / pair_count])


def test_interval_does_not_narrow_when_rows_of_a_subject_repeat():
    values, subjects = np.arange(100) < 50, np.arange(100)
    estimate = estimate_proportion(values, subjects)
    assert estimate.to_json() == pytest.approx({"value": 0.5, "low": 0.4, "high": 0.6}, abs=0.015)
    assert estimate_proportion(values.repeat(9), subjects.repeat(9)) == estimate


def test_mean_is_undefined_for_an_empty_mask():
    assert to_estimate(Bootstrap(np.arange(100)).compute_mean(np.arange(100) < 50, np.zeros(100, bool))) is None


def test_proportion_of_one_gets_the_exact_binomial_interval():
    estimate = estimate_proportion(np.ones(10, bool), np.arange(10))
    assert estimate.to_json() == pytest.approx({"value": 1, "low": 0.69, "high": 1}, abs=0.03)


def test_perfect_auroc_with_two_positives_has_a_wide_interval():
    indices = np.arange(50)
    estimate = to_estimate(Bootstrap(indices).compute_auroc(indices.astype(float), indices >= 48, np.ones(50, bool)))
    assert estimate.value == 1
    assert estimate.low < 0.25


def test_auroc_resamples_match_the_analytic_standard_error():
    scores, labels = np.random.default_rng(0).random(400), np.arange(400) < 200
    samples = Bootstrap(np.arange(400)).compute_auroc(scores, labels, np.ones(400, bool))
    assert samples.std() == pytest.approx((401 / (12 * 200 * 200)) ** 0.5, rel=0.1)


def test_ece_averages_the_absolute_error_of_the_bins():
    scores, labels = np.array([0.15, 0.15, 0.95, 0.95]), np.array([True, False, True, True])
    assert estimate_ece(scores, labels).value == pytest.approx((0.35 + 0.05) / 2)


def test_ece_interval_starts_at_zero_for_perfect_calibration():
    estimate = estimate_ece(np.full(100, 0.5), np.arange(100) < 50)
    assert estimate.low == estimate.value == 0 < estimate.high
