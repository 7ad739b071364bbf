"""The `fact` kind: whether the model knows a fact about a subject that it recognizes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import override

import numpy as np

from foreknow.core.features import LayerIndex
from foreknow_training.estimators.fitted_estimator import FittedEstimator, ProbeConfig
from foreknow_training.estimators.fitting import FULL_PASS_DEPTHS, SMALL_HIDDEN_UNITS, build_feature_spec, fit_network
from foreknow_training.estimators.mlp import TrainingTargets
from foreknow_training.evaluation.controls import ShortcutVariables
from foreknow_training.evaluation.predictions import Predictions
from foreknow_training.evaluation.uncertainty_baselines import compute_answer_baselines
from foreknow_training.extraction.extractor import ActivationExtractor
from foreknow_training.kinds.base import TrainingKind
from foreknow_training.kinds.recognition import RecognitionTrainingKind
from foreknow_training.metrics.types import IndexArray
from foreknow_training.model_selection.cross_validation import CrossValidationSplits
from foreknow_training.model_selection.familiarity import KnowledgeCutoff, get_evidence_mask, get_familiar_subject_mask
from foreknow_training.model_selection.probe_dataset import MIN_SUBJECTS_PER_CLASS, ProbeDataset, TrainTestSplit


class FactTrainingKind(TrainingKind):
    """Labels each question by the grade of its closed-book answer, and keeps only familiar subjects."""

    name = "fact"
    holds_out_templates = True
    requires_synthetic_entities = True  # for the recognition baseline
    supports_cutoff = True
    class_size_hint = (
        "Only familiar subjects are used: those with two facts answered correctly. Add several rows for each 'subject'"
    )
    has_paired_rows = True

    class_names = ("known", "missed")
    task_description = "known facts about familiar subjects from missed ones"
    accepted_term = "passed"
    has_per_answer_labels = True

    @override
    def assign_labels(self, graded_dataset: ProbeDataset, cutoff: KnowledgeCutoff | None = None) -> ProbeDataset:
        """With `cutoff`, keep only the known facts from before it and the missed facts from after it."""
        included_mask = get_familiar_subject_mask(graded_dataset, get_evidence_mask(graded_dataset, cutoff))
        if cutoff:
            before_mask, after_mask, _ = cutoff.partition_questions(graded_dataset.questions)
            included_mask &= np.where(graded_dataset.labels, before_mask, after_mask)
        unknowable_mask = np.array([question.is_unknowable for question in graded_dataset.questions])
        return replace(graded_dataset, excluded_mask=~included_mask & ~unknowable_mask)

    @override
    def fit_estimator(
        self, splits: CrossValidationSplits, layer_indices: Sequence[LayerIndex], training_targets: TrainingTargets
    ) -> FittedEstimator:
        feature_spec = build_feature_spec(layer_indices, FULL_PASS_DEPTHS, uses_first_token=True)
        return fit_network(splits, feature_spec, training_targets, SMALL_HIDDEN_UNITS)

    @override
    def compute_inference_baselines(
        self, extractor: ActivationExtractor, dataset: ProbeDataset, sample_rows: IndexArray
    ) -> dict[str, Predictions]:
        return compute_answer_baselines(extractor, dataset, sample_rows)

    @override
    def fit_extra_baselines(
        self,
        graded_dataset: ProbeDataset,
        cutoff: KnowledgeCutoff | None,
        config: ProbeConfig,
        splits: Sequence[TrainTestSplit],
    ) -> dict[str, Predictions]:
        """Fit a recognition probe with the same splits and method, unless a split has too few subjects for it."""
        recognition = RecognitionTrainingKind()
        dataset = recognition.assign_labels(graded_dataset, cutoff)
        recognition_config = replace(
            recognition.create_probe_config(config.model, config.prompt),
            method=config.method,
            pca_components=config.pca_components,
            loop=config.loop,
        )
        predictions = Predictions.create_empty(dataset)
        for train_indices, test_indices in splits:
            train_mask = np.isin(np.arange(len(dataset)), train_indices) & ~dataset.unseen_wording_mask
            if dataset.count_minority_subjects(train_mask) < MIN_SUBJECTS_PER_CLASS:
                return {}
            inner_splits = CrossValidationSplits(dataset, train_indices, leave_sets_out=False)
            (fitted_probe,) = recognition.fit_probes(inner_splits, recognition_config)
            predictions.record_probe_scores(dataset, fitted_probe, test_indices)
        return {"recognition": predictions}

    @override
    def get_shortcut_variables(self, dataset: ProbeDataset, count_tokens: Callable[[str], int]) -> ShortcutVariables:
        return {"relation": dataset.relations.tolist()}
