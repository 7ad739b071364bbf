"""Selects rows by what the model can know: its familiar subjects, and the dates around its knowledge cutoff."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from statistics import mean, median
from typing import Self

import numpy as np

from foreknow.datafiles.questions import Question
from foreknow.errors import DataError, TooFewRowsError
from foreknow_training.datasets.generation.dates import DateRange, parse_date_column
from foreknow_training.metrics.types import BoolArray
from foreknow_training.model_selection.probe_dataset import ProbeDataset

# A single correct fact may be a guess.
_MIN_CORRECT_FACTS = 2


@dataclass(frozen=True)
class KnowledgeCutoff:
    """The date at which a model's training data ends.

    Facts dated within `gap` of `date` may or may not be in that data, so they belong to neither side.
    """

    date: DateRange
    gap: timedelta

    @classmethod
    def from_text(cls, text: str, gap_days: int) -> Self:
        """Parse the value of --cutoff. Raise `DataError` if it is not a date."""
        (date,) = parse_date_column([("--cutoff", text.strip())])
        if not date:
            raise DataError("--cutoff is empty; pass a date such as 2024-09")
        return cls(date, timedelta(gap_days))

    def partition_questions(self, questions: Sequence[Question]) -> tuple[BoolArray, BoolArray, BoolArray]:
        """Return the masks of the questions dated before the gap, dated after it, and without a date.

        Raises:
            TooFewRowsError: No question is dated before the gap, or none after it.
        """
        dates = parse_date_column([(question.location, question.extra_columns.get("date")) for question in questions])
        before_mask = np.array([bool(date and self.date.first - date.last > self.gap) for date in dates])
        after_mask = np.array([bool(date and date.first - self.date.last > self.gap) for date in dates])
        if not (before_mask.any() and after_mask.any()):
            empty_side = "after" if before_mask.any() else "before"
            raise TooFewRowsError(
                f"No row has a 'date' over {self.gap.days} days {empty_side} {self.date}",
                "Check --cutoff and --gap-days",
            )
        return before_mask, after_mask, np.array([date is None for date in dates])


def get_evidence_mask(dataset: ProbeDataset, cutoff: KnowledgeCutoff | None) -> BoolArray:
    """Return the mask of the rows that determine familiarity.

    Without `cutoff`, all rows do. With it, the undated facts do, or if there are none, the facts from before it.
    """
    if not cutoff:
        return np.ones(len(dataset), bool)
    before_mask, _, undated_mask = cutoff.partition_questions(dataset.questions)
    return undated_mask if (undated_mask & dataset.primary_mask).any() else before_mask


def get_familiar_subject_mask(
    dataset: ProbeDataset, evidence_mask: BoolArray, allow_single_fact: bool = False
) -> BoolArray:
    """Return the mask of the rows whose subject has at least `_MIN_CORRECT_FACTS` correctly answered facts.

    A fact with several paraphrases is correct if at least half of them are.

    Args:
        evidence_mask: The rows that count toward familiarity.
        allow_single_fact: Also accept one unambiguously correct answer, in sets that have only one fact for most of
            their subjects.
    """
    evidence_mask = evidence_mask & dataset.primary_mask
    rows_by_subject_and_fact: dict[int, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row_index in np.flatnonzero(evidence_mask).tolist():
        question = dataset.questions[row_index]
        fact_key = question.relation, question.answers or question.text
        rows_by_subject_and_fact[int(dataset.subject_hashes[row_index])][fact_key].append(row_index)

    familiar_subjects = []
    fact_counts_by_set = defaultdict(list)
    for subject_hash, rows_by_fact in rows_by_subject_and_fact.items():
        fact_rows = list(rows_by_fact.values())
        correct_fact_count = sum(mean(dataset.labels[row_indices].tolist()) >= 0.5 for row_indices in fact_rows)
        if correct_fact_count >= _MIN_CORRECT_FACTS:
            familiar_subjects.append(subject_hash)
        first_row_index = fact_rows[0][0]
        fact_counts_by_set[dataset.set_names[first_row_index]].append(len(fact_rows))

    familiar_hashes = np.array(familiar_subjects, np.uint64)
    if allow_single_fact:
        single_fact_sets = [name for name, counts in fact_counts_by_set.items() if median(counts) < 2]
        correct_mask = evidence_mask & dataset.labels & dataset.unambiguous_mask
        single_fact_mask = correct_mask & np.isin(dataset.set_names, single_fact_sets)
        familiar_hashes = np.concatenate([familiar_hashes, dataset.subject_hashes[single_fact_mask]])
    return np.isin(dataset.subject_hashes, familiar_hashes)
