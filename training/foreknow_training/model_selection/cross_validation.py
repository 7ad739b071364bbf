"""The cross-validation splits of the training rows, on which all model selection is done."""

import numpy as np
from numpy.typing import NDArray

from foreknow_training.datasets.augmentation import MINIMAL_PAIR_STYLE
from foreknow_training.metrics.bootstrap import Bootstrap, BootstrapSamples
from foreknow_training.metrics.diagnostics import CrossValidationAurocs
from foreknow_training.metrics.types import BoolArray, IndexArray, ScoreArray
from foreknow_training.model_selection.probe_dataset import FOLD_COUNT, MIN_SUBJECTS_PER_CLASS, ProbeDataset

# With more topics than this, several are left out together, which bounds the number of refits.
_MAX_LEFT_OUT_SPLITS = 8
_MIN_LEFT_OUT_SPLITS = 3  # With two, each split trains on one set, and says little about a probe that has both.
# A set below this fraction of the mean size gets a proportionally lower weight, so that a few rows can't dominate.
_MIN_RELATIVE_SET_SIZE = 0.3


class CrossValidationSplits:
    """In order: `FOLD_COUNT` subject-grouped folds, the leave-one-set-out splits, and a last split with all rows.

    An estimator is fitted once for each split, so its logits have shape [splits, len(row_indices)].

    Attributes:
        all_row_indices: The dataset's rows that were given.
        row_indices: The rows that are fitted on: those given, less excluded rows and unseen wordings.
            `labels`, `primary_mask` and `set_names` are the dataset's, at these indices.
        train_masks: [splits, len(row_indices)]: the rows that each split trains on.
        left_out_splits: For the name of a question set, the index of the split that leaves it out.
    """

    def __init__(self, dataset: ProbeDataset, row_indices: IndexArray, leave_sets_out: bool = True) -> None:
        self.dataset = dataset
        self.all_row_indices = row_indices
        self.row_indices = row_indices[~(dataset.unseen_wording_mask | dataset.excluded_mask)[row_indices]]
        self.labels = dataset.labels[self.row_indices]
        self.primary_mask = dataset.primary_mask[self.row_indices]
        self.set_names = dataset.set_names[self.row_indices]
        self.left_out_splits: dict[str, int] = {}
        subjects = dataset.subject_hashes[self.row_indices]
        # For each split but the last, as positions in `row_indices`.
        self._test_positions = [test for _, test in dataset.make_folds(self.row_indices)]
        train_masks = [~np.isin(subjects, subjects[test]) for test in self._test_positions]

        topics = []
        if leave_sets_out:
            topics = _group_sets_by_topic(self.set_names[self.primary_mask], subjects[self.primary_mask])
        for offset in range(min(len(topics), _MAX_LEFT_OUT_SPLITS)):
            left_out_names = [name for topic in topics[offset::_MAX_LEFT_OUT_SPLITS] for name in topic]
            test_positions = np.flatnonzero(np.isin(self.set_names, left_out_names))
            # The augmented minimal pairs may cover the topic that is left out.
            train_mask = ~np.isin(subjects, subjects[test_positions]) & (self.set_names != MINIMAL_PAIR_STYLE)
            if self.has_both_classes(train_mask & self.primary_mask):
                self.left_out_splits |= dict.fromkeys(left_out_names, len(train_masks))
                train_masks.append(train_mask)
                self._test_positions.append(test_positions)
        self.train_masks: BoolArray = np.array([*train_masks, np.ones(len(self.row_indices), bool)])

    @property
    def has_several_sets(self) -> bool:
        """Whether enough sets are left out in turn to choose parameters by them."""
        return len(set(self.left_out_splits.values())) >= _MIN_LEFT_OUT_SPLITS

    @property
    def set_weights(self) -> ScoreArray:
        """Weights for `row_indices`, with a mean of 1, that add up to the same total in each question set."""
        _, set_indices, set_sizes = np.unique(self.set_names, return_inverse=True, return_counts=True)
        weights = 1 / np.maximum(set_sizes, _MIN_RELATIVE_SET_SIZE * set_sizes.mean())[set_indices]
        return np.asarray(weights / weights.mean())

    def has_both_classes(self, mask: BoolArray) -> bool:
        """Return whether `mask` selects at least `MIN_SUBJECTS_PER_CLASS` rows of each class."""
        return bool(np.bincount(self.labels[mask], minlength=2).min() >= MIN_SUBJECTS_PER_CLASS)

    def get_fold_test_rows(self) -> list[IndexArray]:
        """Return each fold's test rows, as indices into the dataset."""
        return [self.row_indices[positions] for positions in self._test_positions[:FOLD_COUNT]]

    def select_out_of_fold_logits(self, logits: ScoreArray) -> ScoreArray:
        """Select each row's logit from the fold that did not train on it."""
        return self._select_test_logits(logits, range(FOLD_COUNT))

    def select_left_out_logits(self, logits: ScoreArray) -> ScoreArray:
        """Select each row's logit from the split that left its set out, if `has_several_sets`, else from its fold."""
        # The leave-one-set-out splits follow the folds, and so overwrite their logits.
        return self._select_test_logits(logits, range(len(logits) - 1 if self.has_several_sets else FOLD_COUNT))

    def evaluate_logits(self, logits: ScoreArray) -> CrossValidationAurocs:
        """Compute the cross-validated AUROCs of `logits`, which has shape [splits, len(row_indices)]."""
        bootstrap = Bootstrap(self.dataset.subject_hashes[self.row_indices], resample_count=0)
        relations = self.dataset.relations[self.row_indices]
        out_of_fold_logits = self.select_out_of_fold_logits(logits)
        left_out_logits = self._select_test_logits(logits, range(FOLD_COUNT, len(logits) - 1))
        set_aurocs = [
            bootstrap.compute_auroc(left_out_logits, self.labels, self.primary_mask & (self.set_names == name))
            for name in self.left_out_splits
        ]
        pooled_auroc = bootstrap.compute_auroc(out_of_fold_logits, self.labels, self.primary_mask)
        within_relation_auroc = bootstrap.compute_auroc(
            out_of_fold_logits, self.labels, self.primary_mask & (relations != ""), relations
        )
        return CrossValidationAurocs(
            auroc=_round_point_estimate(pooled_auroc),
            within_relation_auroc=_round_point_estimate(within_relation_auroc),
            left_out_sets_auroc=_round_point_estimate(bootstrap.compute_macro_average(set_aurocs)),
        )

    def _select_test_logits(self, logits: ScoreArray, split_indices: range) -> ScoreArray:
        test_logits = np.zeros(len(self.row_indices))
        for split_index in split_indices:
            positions = self._test_positions[split_index]
            test_logits[positions] = logits[split_index, positions]
        return test_logits


def _round_point_estimate(samples: BootstrapSamples) -> float | None:
    return None if np.isnan(samples[0]) else round(float(samples[0]), 4)


def _group_sets_by_topic(set_names: NDArray[np.str_], subjects: NDArray[np.uint64]) -> list[list[str]]:
    """Group the sets whose subjects have a Jaccard similarity above 0.5, such as statements and their negations."""
    topics: list[tuple[set[int], list[str]]] = []  # the subjects of the topic's first set, and the names of all
    for name in sorted(set(set_names.tolist())):
        set_subjects = set(subjects[set_names == name].tolist())
        for topic_subjects, topic_names in topics:
            if 2 * len(set_subjects & topic_subjects) > len(set_subjects | topic_subjects):
                topic_names.append(name)
                break
        else:
            topics.append((set_subjects, [name]))
    return [topic_names for _, topic_names in topics]
