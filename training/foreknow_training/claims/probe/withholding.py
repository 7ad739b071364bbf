"""Simulates the service's withholding of segments on labeled replies, and selects the thresholds from that."""

from typing import NamedTuple

import numpy as np

from foreknow_training.claims.dataset import ClaimDataset
from foreknow_training.claims.labels.span_label import SpanLabel
from foreknow_training.estimators.calibration import count_at_or_above
from foreknow_training.metrics.types import BoolArray, IndexArray, ScoreArray

_TARGET_FALSE_CLAIMS_WITHHELD = 0.8
_TARGET_TRUE_SENTENCES_RETURNED = 0.7
_THRESHOLDS = np.arange(1, 200) / 200


class SegmentScores(NamedTuple):
    """For each row, the highest threshold at which the caller receives its segment, or its whole reply."""

    if_continuing: ScoreArray  # A withheld segment is dropped, and the reply continues.
    if_stopping: ScoreArray  # The reply ends at the first withheld segment.
    whole_reply: ScoreArray


class WithholdingSimulator:
    """Applies the segment-level rule to the rows of `dataset`.

    Attributes:
        false_claim_mask: The rows with a false claim.
        true_sentence_mask: The first row of each segment that has a true claim, and no false or unknown one.
        correct_reply_mask: The first row of each reply that has no false claim.
    """

    def __init__(self, dataset: ClaimDataset) -> None:
        self._dataset = dataset
        segments, replies, labels = dataset.segment_indices, dataset.reply_indices, dataset.span_labels
        self.false_claim_mask: BoolArray = labels == SpanLabel.FALSE
        has_true_claim = np.isin(segments, segments[labels == SpanLabel.TRUE])
        has_other_claim = np.isin(segments, segments[self.false_claim_mask | (labels == SpanLabel.UNKNOWN)])
        self.true_sentence_mask = _select_first_rows(segments) & has_true_claim & ~has_other_claim
        first_rows: dict[tuple[int, str], int] = {}
        span_keys = zip(replies.tolist(), (span.text for span in dataset.spans), strict=True)
        first_occurrences = [first_rows.setdefault(key, row) for row, key in enumerate(span_keys)]
        # The service withholds each repetition of an unsure span, unless the caller supplied its text.
        self._source_rows = np.where(dataset.load_statistic("is_supplied"), np.arange(len(dataset)), first_occurrences)
        self.correct_reply_mask = _select_first_rows(replies) & ~np.isin(replies, replies[self.false_claim_mask])

    def compute_segment_scores(self, scores: ScoreArray, exempt_mask: BoolArray) -> SegmentScores:
        """Combine span scores. A span in `exempt_mask`, or without a score, withholds nothing."""
        scores = np.where(exempt_mask | np.isnan(scores), 1, scores)
        scores = np.minimum(scores, scores[self._source_rows])
        segments, replies = self._dataset.segment_indices, self._dataset.reply_indices
        segment_scores = _compute_group_minimum(scores, segments)
        reply_parts = np.split(segment_scores, np.flatnonzero(_select_first_rows(replies))[1:])
        running_minimum = np.concatenate([np.minimum.accumulate(part) for part in reply_parts])
        return SegmentScores(segment_scores, running_minimum, _compute_group_minimum(scores, replies))

    def select_threshold(self, scores: ScoreArray, exempt_mask: BoolArray, mask: BoolArray) -> float:
        """Select the threshold with the widest margin to the targets on the rows in `mask`.

        The false claims about real subjects count if the targets allow it, and otherwise all false claims. If not
        even those targets can both be met, it is the lowest threshold that withholds enough false claims.
        """
        segment_scores = self.compute_segment_scores(scores, exempt_mask).if_continuing

        def compute_return_rates(row_mask: BoolArray) -> ScoreArray:
            selected_scores = segment_scores[row_mask & mask]
            if not len(selected_scores):
                return np.ones(len(_THRESHOLDS))
            return count_at_or_above(selected_scores, _THRESHOLDS) / len(selected_scores)

        true_rates = compute_return_rates(self.true_sentence_mask)
        true_margins = true_rates - _TARGET_TRUE_SENTENCES_RETURNED
        real_margins, pooled_margins = (
            1 - compute_return_rates(false_mask) - _TARGET_FALSE_CLAIMS_WITHHELD
            for false_mask in (self.false_claim_mask & self._dataset.answerable_mask, self.false_claim_mask)
        )
        candidate_margins = (
            np.minimum(real_margins, true_margins),
            np.minimum(pooled_margins, true_margins),
            np.where(pooled_margins >= 0, true_rates, pooled_margins),
        )
        margins = next((margins for margins in candidate_margins if margins.max() >= 0), candidate_margins[-1])
        best_thresholds = _THRESHOLDS[margins == margins.max()]
        return float(best_thresholds[len(best_thresholds) // 2])


def _select_first_rows(groups: IndexArray) -> BoolArray:
    return np.asarray(np.diff(groups, prepend=-1) != 0)


def _compute_group_minimum(values: ScoreArray, groups: IndexArray) -> ScoreArray:
    """Give each row the minimum of its group. `groups` are sorted, consecutive integers from 0."""
    return np.minimum.reduceat(values, np.flatnonzero(_select_first_rows(groups)))[groups]
