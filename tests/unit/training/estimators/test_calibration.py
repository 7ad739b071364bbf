"""Platt scaling and the default threshold."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from foreknow_training.estimators.calibration import find_default_threshold, fit_calibration
from foreknow_training.kinds import TRAINING_KINDS

KNOWS_POLICY = TRAINING_KINDS["knows"].calibration_policy

COARSE_SCORES = st.integers(0, 10).map(lambda tenths: tenths / 10)  # few distinct values, so ties are common


def generate_logistic_data():
    """Return logits, and labels that are positive with probability sigmoid(2 * logit - 1)."""
    rng = np.random.default_rng(0)
    logits = rng.normal(size=20_000)
    return logits, rng.random(20_000) < expit(2 * logits - 1)


@given(st.lists(st.tuples(COARSE_SCORES, st.booleans()), min_size=1))
def test_default_threshold_is_the_lowest_that_meets_the_error_limit(rows):
    def is_feasible(threshold):
        accepted_labels = [label for score, label in rows if score >= threshold]
        return accepted_labels and 4 * accepted_labels.count(False) <= len(accepted_labels)

    candidates = [0.5, *(score for score, _ in rows if score >= 0.5)]
    scores, labels = map(np.array, zip(*rows, strict=True))
    assert find_default_threshold(scores, labels) == min(filter(is_feasible, candidates), default=None)


def test_default_threshold_ignores_a_few_lucky_rows():
    scores, labels = np.linspace(0.5, 1, 100), (np.arange(100) % 2 == 0) | (np.arange(100) > 95)
    assert find_default_threshold(scores, labels) is not None
    assert find_default_threshold(scores, labels, min_accepted_count=15) is None


def test_calibration_recovers_the_true_parameters():
    logits, labels = generate_logistic_data()
    calibration = fit_calibration(logits, labels, KNOWS_POLICY)
    assert (calibration.slope, calibration.intercept) == pytest.approx((2, -1), abs=0.1)
    assert calibration.coverage == (calibration.compute_scores(logits) >= calibration.threshold).mean()


def test_calibration_predicts_the_base_rate_for_anticorrelated_logits():
    logits, labels = generate_logistic_data()
    calibration = fit_calibration(-logits, labels, KNOWS_POLICY)
    assert (calibration.threshold, calibration.coverage) == (None, 0)
    assert calibration.compute_scores(-logits) == pytest.approx(labels.mean())
