"""Tests whether the labeled rows of a decision log can be a random sample of its answers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import binom, ks_2samp, norm

from foreknow_training.metrics.types import BoolArray, ScoreArray

_SIGNIFICANCE_LEVEL = 0.005  # of each test
_MIN_SCORE_DISTANCE = 0.1  # In a large sample, a harmless difference is significant too.
_MAX_ODDS_RATIO = 3  # A probe's error odds can be off by this factor on new traffic.
_MAX_LABELED_FRACTION = 0.5
_MIN_MARKED_FRACTION = 0.1  # of the labels; fewer marks can't explain a large excess


class LoggedAnswer(NamedTuple):
    """An answer that could have been labeled.

    Attributes:
        time: The logged ISO timestamp, or "" if it is missing.
        is_labeled: Whether the row is used, by its `correct` label or by its references.
        is_marked: Whether `correct` comes from feedback.
    """

    time: str
    score: float
    is_labeled: bool
    correct: bool | None = None
    is_marked: bool = False


def describe_sampling_bias(answers: Sequence[LoggedAnswer]) -> str | None:
    """Return the evidence that the labeled `answers` are not a random sample, or None if there is none.

    The population is the period from the first to the last labeled answer, so consecutive rows are a valid sample.
    """
    labeled_answers = [answer for answer in answers if answer.is_labeled]
    if not labeled_answers:
        return None
    times = [answer.time for answer in labeled_answers]
    start_time, end_time = min(times), max(times)
    unlabeled_scores = np.array(
        [answer.score for answer in answers if not answer.is_labeled and start_time <= answer.time <= end_time]
    )
    if len(unlabeled_scores) < 2:  # The Kolmogorov-Smirnov test is undefined for two single rows.
        return None
    answer_count = len(labeled_answers) + len(unlabeled_scores)
    summary = f"{len(labeled_answers)} of {answer_count} answers are labeled"

    labeled_scores = np.array([answer.score for answer in labeled_answers])
    if _has_score_shift(labeled_scores, unlabeled_scores):
        return (
            f"{summary}, and their scores are distributed differently from the rest "
            f"(mean {labeled_scores.mean():.2f} against {unlabeled_scores.mean():.2f})"
        )

    graded_answers = [answer for answer in labeled_answers if answer.correct is not None]
    marked_count = sum(answer.is_marked for answer in graded_answers)
    is_mostly_labeled = len(labeled_answers) > _MAX_LABELED_FRACTION * answer_count
    if is_mostly_labeled or marked_count <= _MIN_MARKED_FRACTION * len(graded_answers):
        return None
    scores = np.array([answer.score for answer in graded_answers])
    labels = np.array([answer.correct for answer in graded_answers], bool)
    population_scores = np.concatenate([labeled_scores, unlabeled_scores])
    for class_mask, probabilities in ((~labels, 1 - scores), (labels, scores)):
        if _is_class_in_excess(class_mask, probabilities) and _may_be_oversampled(
            class_mask, scores, population_scores
        ):
            return (
                f"{summary}, and {1 - labels.mean():.0%} of those are wrong, where their scores predict "
                f"{1 - scores.mean():.0%}"
            )
    return None


def _has_score_shift(labeled_scores: ScoreArray, unlabeled_scores: ScoreArray) -> bool:
    """Apply the Kolmogorov-Smirnov test. It uses no label, so a miscalibrated probe doesn't affect it."""
    result = ks_2samp(labeled_scores, unlabeled_scores, method="asymp")
    distance_to_population = result.statistic * len(unlabeled_scores) / (len(labeled_scores) + len(unlabeled_scores))
    return bool(result.pvalue < _SIGNIFICANCE_LEVEL and distance_to_population >= _MIN_SCORE_DISTANCE)


def _is_class_in_excess(class_mask: BoolArray, probabilities: ScoreArray) -> bool:
    """Return whether the class's odds are significantly above `_MAX_ODDS_RATIO` times those of `probabilities`."""
    max_rate = np.mean(_MAX_ODDS_RATIO * probabilities / (1 + (_MAX_ODDS_RATIO - 1) * probabilities))
    return bool(binom.sf(class_mask.sum() - 1, len(class_mask), max_rate) < _SIGNIFICANCE_LEVEL)


def _may_be_oversampled(class_mask: BoolArray, scores: ScoreArray, population_scores: ScoreArray) -> bool:
    """Return False if the scores rule out that the class was `_MAX_ODDS_RATIO` times as likely to be labeled.

    That tells a miscalibrated probe from a biased sample. Under such oversampling, inverse weights would restore the
    population's mean score. In a random sample they overshoot it, toward the scores of the other class.
    """
    if class_mask.all():
        return True
    weights = np.where(class_mask, 1 / _MAX_ODDS_RATIO, 1)
    weighted_mean = np.average(scores, weights=weights)
    standard_error = np.linalg.norm(weights * (scores - weighted_mean)) / weights.sum()
    overshoot = np.sign(weighted_mean - scores.mean()) * (weighted_mean - population_scores.mean())
    return bool(overshoot <= norm.isf(_SIGNIFICANCE_LEVEL) * standard_error)
