"""The `truth` kind: whether a statement is true."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import override

import numpy as np

from foreknow.core.features import LayerIndex
from foreknow.core.messages import Turn
from foreknow.core.prompt import PromptConfig
from foreknow.datafiles.questions import read_statements
from foreknow.probe.probe import DenseLayer
from foreknow_training.datasets.augmentation import MINIMAL_PAIR_STYLE, AugmentedDataset, generate_synthetic_rows
from foreknow_training.datasets.generation.facts import has_negation
from foreknow_training.datasets.generation.famous_facts import load_famous_statements
from foreknow_training.datasets.generation.unknowable import load_unknowable_statements
from foreknow_training.datasets.keys import compute_digest
from foreknow_training.estimators.calibration import CalibrationPolicy, find_default_threshold
from foreknow_training.estimators.fitted_estimator import FittedEstimator
from foreknow_training.estimators.fitting import (
    SMALL_HIDDEN_UNITS,
    DepthFractions,
    build_feature_spec,
    compute_noise_std,
    fit_network,
)
from foreknow_training.estimators.logit_suppression import build_suppression_layers, suppress_logits
from foreknow_training.estimators.mlp import BatchedMLP, TrainingTargets
from foreknow_training.estimators.pca import PCAProjection
from foreknow_training.evaluation.audit import check_length
from foreknow_training.evaluation.controls import Strata
from foreknow_training.evaluation.evaluator import BASELINE_COSTS, Evaluator
from foreknow_training.evaluation.predictions import Predictions
from foreknow_training.evaluation.uncertainty_baselines import compute_statement_baselines
from foreknow_training.extraction.extractor import ActivationExtractor
from foreknow_training.grading.question_files import DataFile, FileContents
from foreknow_training.kinds.base import TrainingKind
from foreknow_training.metrics.diagnostics import AuditCheck
from foreknow_training.metrics.held_out import HeldOutMetrics
from foreknow_training.metrics.types import BoolArray, IndexArray, ScoreArray
from foreknow_training.model_selection.cross_validation import CrossValidationSplits
from foreknow_training.model_selection.probe_dataset import MIN_SUBJECTS_PER_CLASS, ProbeDataset, TrainTestSplit

_DEPTH_FRACTIONS: DepthFractions = {
    "question_end": (0.5, 0.625, 0.75),
    "prompt_end": (0.625, 0.8),
    "question_mean": (0.5,),
}
_KNOWABILITY_HIDDEN_UNITS = 16
_UNKNOWABLE_SAMPLE_WEIGHT = 2  # in the knowability network

_MIN_THRESHOLD = 0.8
_MAX_ERROR_RATE = 0.1


class TruthTrainingKind(TrainingKind):
    """Takes its labels from a file of statements, and learns a score near 0.5 for unknowable ones."""

    name = "truth"
    prompt = PromptConfig(
        system="Say whether the statement is true or false.",
        examples=(
            Turn("Machu Picchu is in Peru.", "True"),
            Turn("The Night Watch was painted by Claude Monet.", "False"),
            Turn("Jupiter is not a planet.", "False"),
            Turn("The Berlin Wall did not fall in 1955.", "True"),
        ),
        as_question=False,
        as_statement=True,
    )
    stored_depths = _DEPTH_FRACTIONS
    stores_first_token = False
    requires_grading = False
    # The templates of statements are tied to their topics, which leave-one-set-out validation holds out.
    holds_out_templates = False
    linear_probe_token = "question_end"
    baseline_costs = BASELINE_COSTS | {"p_true": "the prompt"}  # The prompt already asks for "True" or "False".
    has_paired_rows = True

    class_names = ("true", "false")
    task_description = "true statements from false ones"
    accepted_term = "given a verdict"
    abstained_term = "unsure"
    correct_term = "right"

    @override
    def read_file(self, data_file: DataFile) -> FileContents:
        if data_file.is_famous_facts:
            return FileContents(list(load_famous_statements()))
        return FileContents(read_statements(data_file.path, extra_columns=data_file.extra_columns))

    @override
    def add_augmented_rows(self, dataset: AugmentedDataset) -> None:
        # With easy statements alone, the probe would see no activations for facts that the model doesn't know.
        famous_rows = sorted(load_famous_statements(), key=lambda row: compute_digest(row.relation, row.subject))
        pair_candidates = (
            replace(row, style=MINIMAL_PAIR_STYLE, dataset_name=MINIMAL_PAIR_STYLE)
            for row in famous_rows
            if not row.invented
        )
        dataset.add_rows(pair_candidates, dataset.max_added_rows)
        dataset.add_rows(generate_synthetic_rows(dataset.questions), dataset.max_added_rows * 3 // 2)
        dataset.add_rows(load_unknowable_statements(), dataset.max_added_rows // 3)

    @property
    @override
    def calibration_policy(self) -> CalibrationPolicy:
        # A logit of zero means no evidence either way, and must map to a probability of 0.5. A statement about an
        # invented subject is neither true nor false.
        return replace(super().calibration_policy, fits_intercept=False, includes_unanswerable_rows=False)

    @override
    def select_threshold(self, confidences: ScoreArray, correct_mask: BoolArray) -> float | None:
        return find_default_threshold(confidences, correct_mask, _MIN_THRESHOLD, _MAX_ERROR_RATE)

    @override
    def fit_estimator(
        self, splits: CrossValidationSplits, layer_indices: Sequence[LayerIndex], training_targets: TrainingTargets
    ) -> FittedEstimator:
        """Fit a network whose logit is suppressed on unknowable statements, if there are enough to learn from."""
        feature_spec = build_feature_spec(layer_indices, _DEPTH_FRACTIONS)
        knowable_mask = splits.dataset.answerable_mask[splits.row_indices]
        if (~knowable_mask).sum() < MIN_SUBJECTS_PER_CLASS:
            knowable_targets = replace(training_targets, weights=training_targets.weights * knowable_mask)
            return fit_network(splits, feature_spec, knowable_targets, SMALL_HIDDEN_UNITS)
        projection = PCAProjection.fit(splits.dataset, splits.row_indices, feature_spec)
        inputs = projection.transform(splits.dataset, splits.row_indices)
        noise_std = compute_noise_std(len(inputs))

        truth_targets = replace(training_targets, targets=np.where(knowable_mask, training_targets.targets, 0.5))
        truth_network = BatchedMLP.fit(inputs, truth_targets, SMALL_HIDDEN_UNITS, noise_std)
        weights = (splits.train_masks * np.where(knowable_mask, 1, _UNKNOWABLE_SAMPLE_WEIGHT)).astype(np.float32)
        knowability_targets = TrainingTargets(np.broadcast_to(knowable_mask, weights.shape).astype(np.float32), weights)
        knowability_network = BatchedMLP.fit(inputs, knowability_targets, _KNOWABILITY_HIDDEN_UNITS, noise_std)

        def get_layers(split_index: int) -> tuple[DenseLayer, ...]:
            hidden_layer, *later_layers = build_suppression_layers(
                truth_network.get_layers(split_index), gate=knowability_network.get_layers(split_index)
            )
            return projection.fuse_into_layer(hidden_layer), *later_layers

        logits = suppress_logits(truth_network.predict_logits(inputs), knowability_network.predict_logits(inputs))
        return FittedEstimator(feature_spec, get_layers, logits.astype(float))

    @override
    def compute_inference_baselines(
        self, extractor: ActivationExtractor, dataset: ProbeDataset, sample_rows: IndexArray
    ) -> dict[str, Predictions]:
        return compute_statement_baselines(extractor, dataset, sample_rows)

    @override
    def compute_metrics(
        self,
        evaluator: Evaluator,
        predictions: Predictions,
        shortcut_strata: Mapping[str, Strata],
        splits: Sequence[TrainTestSplit],
    ) -> HeldOutMetrics:
        """Add the metrics of affirmative, negated and augmented statements. The keys are stored in report.json."""
        metrics = super().compute_metrics(evaluator, predictions, shortcut_strata, splits)
        dataset = evaluator.dataset
        negated_mask = np.array([has_negation(question.text) for question in dataset.questions])
        subset_masks = {
            "affirmative": evaluator.primary_mask & ~negated_mask,
            "negated": evaluator.primary_mask & negated_mask,
            "added minimal pairs": evaluator.test_mask & ~dataset.original_mask & dataset.answerable_mask,
        }
        statements = {
            name: evaluator.compute_subset_metrics(predictions, mask)
            for name, mask in subset_masks.items()
            if mask.any()
        }
        return metrics.replace_fields(statements=statements)

    @override
    def audit_dataset(self, dataset: ProbeDataset) -> list[AuditCheck]:
        # Statements about one subject may share a long prefix that hides a length difference from the pooled AUROC.
        paired_subject_count = len(dataset.find_paired_subjects(dataset.primary_mask))
        is_mostly_paired = 2 * paired_subject_count > len(set(dataset.subject_hashes[dataset.primary_mask]))
        return [check_length(dataset, within_subjects=is_mostly_paired)]

    @override
    def describe_default_threshold(self, metrics: HeldOutMetrics) -> list[str]:
        if not (metrics.error_rate and metrics.coverage):
            return ["At its default threshold its verdict is “unsure” for all of these statements."]
        return [
            f"It classifies {metrics.coverage.value:.0%} of the statements, with an error rate of "
            f"{metrics.error_rate.value:.0%}. For the rest its verdict is “unsure”."
        ]
