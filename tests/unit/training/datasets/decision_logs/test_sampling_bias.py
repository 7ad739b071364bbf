"""Seeded simulations of random and biased samples of a decision log."""

import numpy as np
import pytest
from scipy.special import expit

from foreknow_training.datasets.decision_logs.sampling_bias import LoggedAnswer, describe_sampling_bias

ROW_COUNT = 2000
TRIAL_COUNT = 20


def simulate_log(seed, error_odds_factor=1, error_weight=1, label_count=300, min_score=0, is_marked=True):
    """Return a log with `label_count` labels.

    Args:
        error_odds_factor: The true odds of an error, relative to those that the score predicts.
        error_weight: How many times as likely a wrong answer is to be labeled as a right one.
        min_score: The gate's threshold.
    """
    rng = np.random.default_rng(seed)
    logits = rng.normal(0.5, 1.6, 2 * ROW_COUNT)
    logits = logits[expit(logits) >= min_score][:ROW_COUNT]
    labels = rng.random(ROW_COUNT) < expit(logits - np.log(error_odds_factor))
    weights = np.where(labels, 1, error_weight)
    labeled_indices = set(rng.choice(ROW_COUNT, label_count, replace=False, p=weights / weights.sum()).tolist())
    return [
        LoggedAnswer(f"{index:05}", score, True, label, is_marked)
        if index in labeled_indices
        else LoggedAnswer(f"{index:05}", score, False)
        for index, (score, label) in enumerate(zip(expit(logits).tolist(), labels.tolist(), strict=True))
    ]


def count_rejections(**options):
    return sum(bool(describe_sampling_bias(simulate_log(seed, **options))) for seed in range(TRIAL_COUNT))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"label_count": 40},
        {"error_odds_factor": 3, "min_score": 0.5},
        {"error_odds_factor": 6, "label_count": 600},
        {"error_odds_factor": 1 / 6, "label_count": 900},
        {"error_odds_factor": 20, "min_score": 0.5, "is_marked": False},
        {"error_odds_factor": 20, "min_score": 0.5, "label_count": 1900},
    ],
    ids=str,
)
def test_random_sample_passes_even_if_the_probe_is_miscalibrated(options):
    assert count_rejections(**options) <= 1


@pytest.mark.parametrize(
    "options",
    [
        {"error_weight": 10},
        {"error_weight": 10, "min_score": 0.5, "label_count": 100},
        {"error_weight": 5, "error_odds_factor": 2, "min_score": 0.5},
        {"error_weight": 1000, "label_count": 30},
        {"error_weight": 1 / 20, "min_score": 0.5},
    ],
    ids=str,
)
def test_sample_selected_by_outcome_is_rejected(options):
    assert count_rejections(**options) >= TRIAL_COUNT - 1


def test_sample_selected_by_score_is_rejected():
    answers = simulate_log(0, label_count=ROW_COUNT, is_marked=False)
    message = describe_sampling_bias([answer._replace(is_labeled=answer.score > 0.8) for answer in answers])
    assert "scores are distributed differently" in message


def test_consecutive_rows_pass_although_later_traffic_differs():
    later_answers = [LoggedAnswer("99999", 0.1, False)] * ROW_COUNT
    assert describe_sampling_bias(simulate_log(0, label_count=ROW_COUNT) + later_answers) is None
