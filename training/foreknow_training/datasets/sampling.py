"""Deterministic samples of datasets. A smaller sample is a prefix of a larger one, so cached answers are reused."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from foreknow.datafiles.questions import Question
from foreknow_training.datasets.keys import compute_digest, is_held_out


def compute_row_hash(question: Question) -> str:
    """Compute a sort key that is independent of the train/test split."""
    return compute_digest("sample", question.text)


def compute_subject_hash(question: Question) -> str:
    return compute_digest("sample", question.subject)


def compute_fact_hash(question: Question) -> str:
    return compute_digest("sample", question.subject, question.relation)


@dataclass(frozen=True)
class Sample:
    """A part of a named dataset.

    Attributes:
        counts: The number of groups from the training split and from the test split. None selects all rows.
        compute_group_key: Rows with the same key are selected together, and groups are selected in key order. With
            None, each row is a group, in input order.
        row_filter: Selects the rows that are candidates.
        set_name: Replaces the `dataset_name` of each row.
    """

    dataset_name: str
    counts: tuple[int, int] | None = None
    compute_group_key: Callable[[Question], str] | None = compute_row_hash
    row_filter: Callable[[Question], bool] | None = None
    set_name: str | None = None

    def select_rows(self, questions: Iterable[Question]) -> list[Question]:
        """Select from the deduplicated rows of the dataset. Every prefix of the result has the ratio of `counts`."""
        rows = [
            replace(row, dataset_name=self.set_name) if self.set_name else row
            for row in filter(self.row_filter, questions)
        ]
        if self.counts is None:
            return rows
        training_rows = self._select_groups([row for row in rows if not is_held_out(row)], self.counts[0])
        test_rows = self._select_groups([row for row in rows if is_held_out(row)], self.counts[1])
        return interleave_proportionally([training_rows, test_rows])

    def _select_groups(self, rows: list[Question], group_count: int) -> list[Question]:
        if self.compute_group_key is None:
            return rows[:group_count]
        rows_by_key = defaultdict(list)
        for row in rows:
            rows_by_key[self.compute_group_key(row)].append(row)
        return list(chain.from_iterable(rows_by_key[key] for key in sorted(rows_by_key)[:group_count]))


def interleave_proportionally[Item](item_lists: Iterable[Sequence[Item]]) -> list[Item]:
    """Merge `item_lists` so that every prefix of the result has the same fraction of each, up to rounding."""
    ranked_items = [((index + 0.5) / len(items), item) for items in item_lists for index, item in enumerate(items)]
    return [item for _, item in sorted(ranked_items, key=lambda ranked_item: ranked_item[0])]
