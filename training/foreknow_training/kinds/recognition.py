"""The `recognition` kind: whether the model knows the subject of a question."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import override

import numpy as np

from foreknow.core.features import LayerIndex
from foreknow.datafiles.questions import Question
from foreknow_training.datasets.augmentation import AugmentedDataset, generate_synthetic_rows
from foreknow_training.datasets.generation.unknowable import FAMOUS_UNKNOWABLE_SOURCE, UNKNOWABLE_SOURCE
from foreknow_training.estimators.calibration import count_at_or_above
from foreknow_training.estimators.fitted_estimator import FittedEstimator
from foreknow_training.estimators.fitting import EARLY_EXIT_DEPTHS, SMALL_HIDDEN_UNITS, build_feature_spec, fit_network
from foreknow_training.estimators.mlp import TrainingTargets
from foreknow_training.evaluation.audit import check_length
from foreknow_training.evaluation.controls import ShortcutVariables
from foreknow_training.kinds.base import TrainingKind
from foreknow_training.metrics.diagnostics import AuditCheck
from foreknow_training.metrics.types import BoolArray, ScoreArray
from foreknow_training.model_selection.cross_validation import CrossValidationSplits
from foreknow_training.model_selection.familiarity import KnowledgeCutoff, get_evidence_mask, get_familiar_subject_mask
from foreknow_training.model_selection.probe_dataset import ProbeDataset

_TARGET_FALSE_POSITIVE_RATE = 0.03


class RecognitionTrainingKind(TrainingKind):
    """Contrasts subjects whose facts the model answers correctly with synthetic entities."""

    name = "recognition"
    stored_depths = EARLY_EXIT_DEPTHS
    stores_first_token = False
    holds_out_templates = True
    requires_synthetic_entities = True
    class_size_hint = "A subject is familiar if the model answers two of its facts correctly"

    class_names = ("familiar", "invented")
    task_description = "familiar subjects from invented ones"
    accepted_term = "recognised"

    @override
    def add_augmented_rows(self, dataset: AugmentedDataset) -> None:
        unknowable_rows = dataset.add_rows(dataset.iter_unknowable_questions(), dataset.max_added_rows)
        # Without synthetic entities in the same templates, the template alone would reveal that the subject is famous.
        famous_subject_rows = (row for row in unknowable_rows if row.dataset_name == FAMOUS_UNKNOWABLE_SOURCE)
        dataset.add_rows(generate_synthetic_rows(famous_subject_rows), dataset.max_added_rows)
        # The label depends on the subject alone, so `correct` is set to skip generating answers for the paraphrases.
        dataset.add_paraphrases(replace(row, correct=False) if row.answers else row for row in dataset.questions)

    @override
    def complete_evaluation_questions(self, questions: list[Question]) -> list[Question]:
        return self.augment_questions(questions, as_given=True)

    @override
    def assign_labels(self, graded_dataset: ProbeDataset, cutoff: KnowledgeCutoff | None = None) -> ProbeDataset:
        evidence_mask = get_evidence_mask(graded_dataset, cutoff)
        familiar_mask = get_familiar_subject_mask(graded_dataset, evidence_mask, allow_single_fact=True)
        invented_mask = np.array([question.invented for question in graded_dataset.questions])
        # The added unknowable questions are about famous subjects. Those of the input may be about any subject.
        labels = familiar_mask | (graded_dataset.styles[graded_dataset.original_indices] == UNKNOWABLE_SOURCE)
        all_rows_mask = np.ones(len(graded_dataset), bool)
        return replace(
            graded_dataset,
            labels=labels,
            soft_labels=labels.astype(float),
            unambiguous_mask=all_rows_mask,
            answerable_mask=all_rows_mask,
            excluded_mask=~invented_mask & ~labels,
        )

    @override
    def select_threshold(self, confidences: ScoreArray, correct_mask: BoolArray) -> float | None:
        positive_scores, negative_scores = confidences[correct_mask], confidences[~correct_mask]
        candidates = np.unique(confidences)
        true_positive_rates = count_at_or_above(positive_scores, candidates) / len(positive_scores)
        false_positive_rates = count_at_or_above(negative_scores, candidates) / len(negative_scores)
        equal_error_threshold = candidates[np.argmin(np.abs(1 - true_positive_rates - false_positive_rates))]
        # The familiar subjects in training are the easiest positives, so any margin goes to less famous subjects.
        target_rate_threshold = np.quantile(negative_scores, 1 - _TARGET_FALSE_POSITIVE_RATE)
        return float(min(equal_error_threshold, target_rate_threshold))

    @override
    def fit_estimator(
        self, splits: CrossValidationSplits, layer_indices: Sequence[LayerIndex], training_targets: TrainingTargets
    ) -> FittedEstimator:
        feature_spec = build_feature_spec(layer_indices, EARLY_EXIT_DEPTHS)
        return fit_network(splits, feature_spec, training_targets, SMALL_HIDDEN_UNITS)

    @override
    def get_shortcut_variables(self, dataset: ProbeDataset, count_tokens: Callable[[str], int]) -> ShortcutVariables:
        names = [question.subject or "" for question in dataset.questions]
        return {
            "name length": [len(name) if name else "" for name in names],
            "name length in tokens": [count_tokens(name) if name else "" for name in names],
        }

    @override
    def build_group_masks(self, dataset: ProbeDataset) -> dict[str, BoolArray]:
        unknowable_mask = dataset.labels & dataset.unseen_wording_mask & (dataset.styles == "unknowable")
        return {
            "familiar subjects": dataset.primary_mask & dataset.labels,
            "invented subjects": dataset.primary_mask & ~dataset.labels,
            "real subjects that aren't familiar": dataset.excluded_mask & (dataset.styles == ""),
            "unknowable facts, in wordings never trained on": unknowable_mask,
        }

    @override
    def audit_dataset(self, dataset: ProbeDataset) -> list[AuditCheck]:
        names = [question.subject or question.text for question in dataset.questions]
        return [check_length(dataset, names, description="Name length")]
