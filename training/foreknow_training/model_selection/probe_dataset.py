"""The labeled dataset in columnar form, and its subject-grouped train/test splits."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.model_selection import StratifiedGroupKFold

from foreknow.core.features import FeatureSpec, FloatArray
from foreknow.datafiles.questions import Question
from foreknow.errors import DataError, TooFewRowsError
from foreknow.probe.probe import Probe
from foreknow_training.datasets.keys import compute_subject_key, compute_text_key, is_held_out
from foreknow_training.extraction.activation_store import ActivationStore
from foreknow_training.extraction.extractor import ExtractionResult, ModelAnswers
from foreknow_training.grading.grader import Grade
from foreknow_training.metrics.types import BoolArray, IndexArray, ScoreArray

TrainTestSplit = tuple[IndexArray, IndexArray]  # the training rows, and the test rows, which have other subjects

FOLD_COUNT = 5
MIN_ROWS_PER_CLASS = 30
MIN_SUBJECTS_PER_CLASS = 2 * FOLD_COUNT
CHUNK_SIZE = 1024  # rows whose features are in memory at once
# Per class, in both the training and the test set. With fewer, a single split withholds too much training data and
# gives too noisy an estimate.
_MIN_SUBJECTS_FOR_SINGLE_SPLIT = 100
_RESUME_HINT = "A rerun with the same --out reuses the completed rows"


@dataclass(frozen=True, kw_only=True)
class ProbeDataset:
    """Graded questions and their cached activations. Every sequence has one entry for each question.

    Attributes:
        dtype: The numeric mode in which the activations were extracted.
        store_indices: The index of each row's record in `store`.
        relations: "<set name>/<relation>", or empty for a row without a relation.
        styles: The augmentation that produced the row, or empty for an input row.
        original_indices: The row that this one paraphrases, or its own index.
        labels: Whether the row is in the positive class; for `knows`, whether the greedy answer is correct.
        soft_labels: The fraction of all answers, greedy and sampled, that are correct.
        unambiguous_mask: Rows that are not graded `best_guess`.
        answerable_mask: Rows that are neither about an invented subject nor unknowable.
        unseen_wording_mask: Rows whose wording is withheld from fitting.
        held_out_mask: The test set of a single train/test split.
        excluded_mask: Rows in neither class. They are scored, but excluded from fitting and from the main metrics.
    """

    # The model's inputs and outputs
    questions: Sequence[Question]
    answers: Sequence[ModelAnswers | None]
    store: ActivationStore
    store_indices: IndexArray
    dtype: str

    # The keys that group rows
    subject_hashes: NDArray[np.uint64]
    text_hashes: NDArray[np.uint64]
    set_names: NDArray[np.str_]
    relations: NDArray[np.str_]
    styles: NDArray[np.str_]
    original_indices: IndexArray

    # The targets, which depend on the probe kind
    labels: BoolArray
    soft_labels: ScoreArray
    unambiguous_mask: BoolArray
    answerable_mask: BoolArray
    excluded_mask: BoolArray

    # The rows that are withheld from fitting
    unseen_wording_mask: BoolArray
    held_out_mask: BoolArray

    @classmethod
    def from_labels(
        cls,
        questions: Sequence[Question],
        labels: Sequence[bool],
        store: ActivationStore,
        activation_keys: Iterable[str],
        dtype: str,
    ) -> Self:
        """Build a dataset whose rows have hard labels and no answers. `activation_keys` are record keys in `store`."""
        row_by_text = {question.text: row for row, question in enumerate(questions) if not question.original_text}
        original_rows = [row_by_text.get(question.original_text or "", row) for row, question in enumerate(questions)]
        relations = [
            f"{question.dataset_name}/{question.relation}" if question.relation else "" for question in questions
        ]
        subject_hashes, text_hashes = hash_questions(questions)
        return cls(
            store=store,
            dtype=dtype,
            questions=questions,
            answers=[None] * len(questions),
            store_indices=store.get_record_indices(activation_keys),
            subject_hashes=subject_hashes,
            text_hashes=text_hashes,
            set_names=np.array([question.dataset_name for question in questions]),
            relations=np.array(relations),
            styles=np.array([question.style for question in questions]),
            original_indices=np.array(original_rows, np.intp),
            labels=np.array(labels, bool),
            soft_labels=np.array(labels, float),
            unambiguous_mask=np.ones(len(questions), bool),
            answerable_mask=np.array([not question.is_unanswerable for question in questions], bool),
            unseen_wording_mask=np.array([question.has_held_out_wording for question in questions], bool),
            held_out_mask=np.array([is_held_out(question) for question in questions], bool),
            excluded_mask=np.zeros(len(questions), bool),
        )

    @classmethod
    def from_grades(cls, extraction: ExtractionResult, grades: Sequence[Grade]) -> Self:
        """Build the dataset from the rows of `extraction` whose greedy answer has a grade."""
        graded_rows = [row for row, grade in enumerate(grades) if grade.verdicts[0] is not None]
        grades = [grades[row] for row in graded_rows]
        dataset = cls.from_labels(
            [extraction.questions[row] for row in graded_rows],
            [bool(grade.verdicts[0]) for grade in grades],
            extraction.activations,
            (extraction.activation_keys[row] for row in graded_rows),
            extraction.dtype,
        )
        return replace(
            dataset,
            answers=[extraction.answers[row] for row in graded_rows],
            soft_labels=np.array([grade.correct_fraction for grade in grades]),
            unambiguous_mask=np.array([grade.label != "best_guess" for grade in grades], bool),
        )

    def relabel_rows(self, labels: BoolArray, excluded_mask: BoolArray) -> Self:
        """Return a copy with other hard labels, in which every row that is not excluded counts as answerable."""
        all_rows_mask = np.ones(len(self), bool)
        return replace(
            self,
            labels=labels,
            soft_labels=labels.astype(float),
            excluded_mask=excluded_mask,
            answerable_mask=all_rows_mask,
            unambiguous_mask=all_rows_mask,
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def original_mask(self) -> BoolArray:
        """The rows that are neither augmented nor excluded."""
        return np.asarray((self.styles == "") & ~self.excluded_mask)

    @property
    def primary_mask(self) -> BoolArray:
        """The original, answerable rows, on which the main metrics are computed."""
        return self.original_mask & self.answerable_mask

    def load_features(self, feature_spec: FeatureSpec, row_indices: IndexArray) -> FloatArray:
        """Read the features of `row_indices` from the store, with shape [rows, features]."""
        return self.store.read_features(feature_spec, self.store_indices[row_indices])

    def iter_feature_chunks(self, feature_spec: FeatureSpec, row_indices: IndexArray) -> Iterator[FloatArray]:
        """Yield the features of `row_indices`, at most `CHUNK_SIZE` rows at a time."""
        for start in range(0, len(row_indices), CHUNK_SIZE):
            yield self.load_features(feature_spec, row_indices[start : start + CHUNK_SIZE])

    def compute_logits(self, probe: Probe, row_indices: IndexArray) -> ScoreArray:
        """Compute the logits row by row, with the function that the service uses."""
        chunks = self.iter_feature_chunks(probe.feature_spec, row_indices)
        return np.array([probe.compute_logit(features) for chunk in chunks for features in chunk])

    def compute_extra_scores(self, probe: Probe, row_indices: IndexArray) -> dict[str, ScoreArray]:
        """Compute the probabilities of the outputs after the first, by name."""
        if not (output_names := probe.header.output_thresholds):
            return {}
        chunks = self.iter_feature_chunks(probe.feature_spec, row_indices)
        logits = np.array([probe.compute_logits(features)[1:] for chunk in chunks for features in chunk], float)
        return dict(zip(output_names, expit(logits.reshape(-1, len(output_names))).T, strict=True))

    def compute_scores(self, probe: Probe, row_indices: IndexArray) -> ScoreArray:
        """Compute the calibrated probabilities of `row_indices`."""
        return probe.header.calibration.compute_scores(self.compute_logits(probe, row_indices))

    def select_exempt_rows(self, probe: Probe, row_indices: IndexArray) -> BoolArray:
        """Return, for each of `row_indices`, whether the service accepts it whatever its score."""
        return np.zeros(len(row_indices), bool)

    def sample_rows(self, row_indices: IndexArray, count: int) -> IndexArray:
        """Select up to `count` primary rows of `row_indices` by text hash, so adding data changes few of them."""
        primary_rows = row_indices[self.primary_mask[row_indices]]
        # The high bits of a hash determine the train/test split, so only the low 32 are used.
        return primary_rows[np.argsort(self.text_hashes[primary_rows].astype(np.uint32))[:count]]

    def validate_class_sizes(
        self, exclude_best_guesses: bool, class_names: tuple[str, str], hint: str | None = None
    ) -> None:
        """Check that each class has enough trainable rows and subjects.

        Args:
            class_names: The names of the positive and the negative class, for the error message.
            hint: Advice for the probe kind, which replaces the generic advice.

        Raises:
            TooFewRowsError: A class is below `MIN_ROWS_PER_CLASS` or `MIN_SUBJECTS_PER_CLASS`.
        """
        total_count = int(self.primary_mask.sum())
        trainable_mask = self.primary_mask & ~self.unseen_wording_mask
        if exclude_best_guesses:
            trainable_mask &= self.unambiguous_mask
        class_masks = self.labels & trainable_mask, ~self.labels & trainable_mask
        for class_name, class_mask in zip(class_names, class_masks, strict=True):
            row_count = int(class_mask.sum())
            subject_count = len(set(self.subject_hashes[class_mask]))
            if hint and (row_count < MIN_ROWS_PER_CLASS or subject_count < MIN_SUBJECTS_PER_CLASS):
                raise TooFewRowsError(
                    f"Class {class_name!r} has {row_count} rows and {subject_count} subjects; the minimum is "
                    f"{MIN_ROWS_PER_CLASS} rows and {MIN_SUBJECTS_PER_CLASS} subjects",
                    f"{hint}. {_RESUME_HINT}",
                )
            if row_count < MIN_ROWS_PER_CLASS:
                additional_count = math.ceil((MIN_ROWS_PER_CLASS - row_count) * max(total_count, 1) / max(row_count, 1))
                qualifier = " with --fit-on clear" if exclude_best_guesses else ""
                difficulty = "easier" if class_name == class_names[0] else "harder"
                raise TooFewRowsError(
                    f"Class {class_name!r} has {row_count} of {total_count} rows{qualifier}; the minimum is "
                    f"{MIN_ROWS_PER_CLASS}",
                    f"Add {'about' if row_count else 'at least'} {additional_count} more rows from the same "
                    f"distribution, or fewer if they are {difficulty}. {_RESUME_HINT}",
                )
            if subject_count < MIN_SUBJECTS_PER_CLASS:
                raise TooFewRowsError(
                    f"Class {class_name!r} has {subject_count} subjects; subject-grouped cross-validation requires "
                    f"{MIN_SUBJECTS_PER_CLASS}",
                    f"Add rows for at least {MIN_SUBJECTS_PER_CLASS - subject_count} more subjects, or check that "
                    "the 'subject' column names each question's entity, not its topic",
                )

    def find_paired_subjects(self, mask: BoolArray) -> NDArray[np.uint64]:
        """Find the subjects that have a row of each class within `mask`."""
        return np.intersect1d(self.subject_hashes[mask & self.labels], self.subject_hashes[mask & ~self.labels])

    def count_minority_subjects(self, mask: BoolArray) -> int:
        """Count the distinct subjects of each class among the primary rows in `mask`, and return the smaller count."""
        mask = mask & self.primary_mask
        return min(len(set(self.subject_hashes[mask & class_mask])) for class_mask in (self.labels, ~self.labels))

    def make_train_test_splits(self) -> list[TrainTestSplit]:
        """Return the single split by `held_out_mask`, or `FOLD_COUNT` folds if the dataset is too small for that.

        A 'held_out' column in the input always selects the single split. So does a set with only test rows, which
        cross-fitting would train on, unless a class has too few subjects even for that.

        Raises:
            DataError: The 'held_out' column leaves too few subjects of a class in the training or the test set.
        """
        trainable_mask = ~self.held_out_mask & ~self.unseen_wording_mask
        subject_count = min(self.count_minority_subjects(mask) for mask in (self.held_out_mask, trainable_mask))
        has_explicit_split = any(question.held_out is not None for question in self.questions)
        if has_explicit_split and subject_count < MIN_SUBJECTS_PER_CLASS:
            raise DataError(
                f"The 'held_out' column must leave {MIN_SUBJECTS_PER_CLASS} subjects of each class in both the "
                f"training and the test set, but one class has {subject_count}. Add rows, or remove the column"
            )
        min_subject_count = MIN_SUBJECTS_PER_CLASS if self._has_test_only_set() else _MIN_SUBJECTS_FOR_SINGLE_SPLIT
        if has_explicit_split or subject_count >= min_subject_count:
            return [(np.flatnonzero(~self.held_out_mask), np.flatnonzero(self.held_out_mask))]
        return self.make_folds(np.arange(len(self)))

    def _has_test_only_set(self) -> bool:
        """Return whether a question set has only test rows, and too many subjects for that to be chance."""
        return any(
            len(set(self.subject_hashes[self.set_names == name])) >= MIN_SUBJECTS_PER_CLASS
            for name in np.setdiff1d(self.set_names, self.set_names[~self.held_out_mask])
        )

    def make_folds(self, row_indices: IndexArray) -> list[TrainTestSplit]:
        """Split `row_indices` into stratified, subject-grouped folds, given as positions in `row_indices`."""
        splitter = StratifiedGroupKFold(FOLD_COUNT, shuffle=True, random_state=0)
        strata = np.where(self.excluded_mask, 2, self.labels & self.primary_mask)
        with warnings.catch_warnings(action="ignore"):  # scikit-learn warns of a stratum with fewer rows than folds
            return list(splitter.split(row_indices, strata[row_indices], self.subject_hashes[row_indices]))


def hash_questions(questions: Sequence[Question]) -> NDArray[np.uint64]:
    """Compute an array of shape [2, questions]: the subject hashes, then the text hashes."""
    subject_hashes = [int(compute_subject_key(question), 16) for question in questions]
    text_hashes = [int(compute_text_key(question), 16) for question in questions]
    return np.array([subject_hashes, text_hashes], np.uint64)
