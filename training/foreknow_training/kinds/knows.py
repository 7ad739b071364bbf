"""The `knows` kind: whether the model's greedy answer is correct. A run also distills the `knows-fast` probe."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import override

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from foreknow.core.features import ActivationSite, FeatureSpec, LayerIndex, TokenPosition
from foreknow.progress import track_progress
from foreknow_training.datasets.augmentation import AugmentedDataset
from foreknow_training.estimators.calibration import CalibrationPolicy
from foreknow_training.estimators.ensemble.estimator import Ensemble
from foreknow_training.estimators.fitted_estimator import FittedEstimator
from foreknow_training.estimators.fitting import (
    FULL_PASS_DEPTHS,
    SMALL_HIDDEN_UNITS,
    balance_sets,
    build_feature_spec,
    compute_linear_logits,
    fit_network,
)
from foreknow_training.estimators.logistic_regression import fit_logistic_regressions
from foreknow_training.estimators.mlp import TrainingTargets
from foreknow_training.estimators.pca import PCAProjection
from foreknow_training.evaluation.controls import ShortcutVariables
from foreknow_training.evaluation.predictions import Predictions
from foreknow_training.evaluation.uncertainty_baselines import compute_answer_baselines
from foreknow_training.extraction.extractor import ActivationExtractor
from foreknow_training.kinds.base import TrainingKind
from foreknow_training.metrics.diagnostics import CrossValidationAurocs, DepthSearchResult
from foreknow_training.metrics.held_out import HeldOutMetrics
from foreknow_training.metrics.types import IndexArray
from foreknow_training.model_selection.cross_validation import CrossValidationSplits
from foreknow_training.model_selection.probe_dataset import ProbeDataset

_FAST_PROBE_NAME = "knows-fast"
_FAST_TOKENS: tuple[TokenPosition, ...] = ("question_mean", "question_end")
_FAST_L2_PENALTY_PER_COMPONENT = 1
_FAST_AUROC_TOLERANCE = 0.01
_DISTILLATION_WEIGHT = 0.5
_DEFAULT_UNKNOWABLE_FRACTION = 0.04


class KnowsTrainingKind(TrainingKind):
    """Labels each question by the grade of its closed-book answer."""

    name = "knows"
    holds_out_templates = True
    supports_agreement_labels = True
    int8_check_token_count = 2000

    class_names = ("right", "wrong")
    task_description = "right answers from wrong ones"
    accepted_term = "answered"
    has_per_answer_labels = True
    has_error_bounds = True

    @override
    def add_augmented_rows(self, dataset: AugmentedDataset) -> None:
        if dataset.is_default:  # It has varied wordings, but no questions about private details.
            max_count = int(_DEFAULT_UNKNOWABLE_FRACTION * len(dataset.questions))
            dataset.add_rows(dataset.iter_unknowable_questions(), max_count)
            return
        super().add_augmented_rows(dataset)
        # A label from the input data says nothing about the model's answer to a paraphrase.
        dataset.add_paraphrases(row for row in dataset.questions if row.correct is None)

    @override
    def get_label_names(self, dataset: ProbeDataset) -> NDArray[np.str_]:
        unambiguous_names = np.where(dataset.labels, "knows", "doesnt_know")
        return np.where(dataset.unambiguous_mask, unambiguous_names, "best_guess")

    @property
    @override
    def calibration_policy(self) -> CalibrationPolicy:
        return replace(super().calibration_policy, leaves_sets_out=True)

    @override
    def fit_estimator(
        self, splits: CrossValidationSplits, layer_indices: Sequence[LayerIndex], training_targets: TrainingTargets
    ) -> FittedEstimator:
        feature_spec = build_feature_spec(layer_indices, FULL_PASS_DEPTHS, uses_first_token=True)
        return Ensemble.fit(splits, feature_spec, balance_sets(splits, training_targets)).to_estimator()

    @override
    def fit_derived_estimators(
        self,
        splits: CrossValidationSplits,
        layer_indices: Sequence[LayerIndex],
        training_targets: TrainingTargets,
        main_estimator: FittedEstimator,
        progress_label: str,
    ) -> dict[str, FittedEstimator]:
        # Distillation: early layers learn more from the scores of `knows` than from the labels alone. Each split's
        # teacher is the `knows` estimator of that split.
        teacher_scores = expit(main_estimator.logits)
        targets = _DISTILLATION_WEIGHT * teacher_scores + (1 - _DISTILLATION_WEIGHT) * training_targets.targets
        distilled_targets = balance_sets(splits, replace(training_targets, targets=targets.astype(np.float32)))
        progress_label = f"{progress_label} {_FAST_PROBE_NAME}"
        return {_FAST_PROBE_NAME: _fit_fast_estimator(splits, layer_indices, distilled_targets, progress_label)}

    @override
    def compute_inference_baselines(
        self, extractor: ActivationExtractor, dataset: ProbeDataset, sample_rows: IndexArray
    ) -> dict[str, Predictions]:
        return compute_answer_baselines(extractor, dataset, sample_rows)

    @override
    def get_shortcut_variables(self, dataset: ProbeDataset, count_tokens: Callable[[str], int]) -> ShortcutVariables:
        return {}

    @override
    def describe_default_threshold(self, metrics: HeldOutMetrics) -> list[str]:
        if not (metrics.error_rate and metrics.coverage and metrics.positive_rate):
            return ["At its default threshold it abstains on all of these questions."]
        return [
            f"At its default threshold it answers {metrics.coverage.value:.0%} of the questions, with an error "
            f"rate of {metrics.error_rate.value:.0%}. Without gating, the error rate is "
            f"{1 - metrics.positive_rate.value:.0%}."
        ]


def _fit_fast_estimator(
    splits: CrossValidationSplits,
    layer_indices: Sequence[LayerIndex],
    training_targets: TrainingTargets,
    progress_label: str,
) -> FittedEstimator:
    """Fit `knows-fast` at the smallest depth whose mean AUROC is within `_FAST_AUROC_TOLERANCE` of the best.

    Depths are compared with logistic regressions, which cost a tenth of an MLP.
    """
    depths = _list_fast_depths(splits, layer_indices)
    search_results = []
    for depth in track_progress(depths, progress_label, len(depths)):
        feature_spec = _select_fast_features(splits, layer_indices[:depth])
        aurocs = _cross_validate_regression(splits, feature_spec, training_targets)
        mean_auroc = round(float(np.mean(list(aurocs.to_json().values()))), 4)
        search_results.append(DepthSearchResult(depth=depth, **dict(aurocs), mean_auroc=mean_auroc))
    min_auroc = max(result.mean_auroc for result in search_results) - _FAST_AUROC_TOLERANCE
    selected_depth = next(result.depth for result in search_results if result.mean_auroc >= min_auroc)
    feature_spec = _select_fast_features(splits, layer_indices[:selected_depth])
    estimator = fit_network(splits, feature_spec, training_targets, SMALL_HIDDEN_UNITS)
    return replace(estimator, search_results=search_results)


def _select_fast_features(splits: CrossValidationSplits, layer_indices: Sequence[LayerIndex]) -> FeatureSpec:
    """Select the stored sites of the question's tokens in `layer_indices`."""
    sites = (ActivationSite(token, *layer_index) for token in _FAST_TOKENS for layer_index in layer_indices)
    return FeatureSpec(tuple(site for site in sites if site in splits.dataset.store.sites), uses_first_token=False)


def _list_fast_depths(splits: CrossValidationSplits, layer_indices: Sequence[LayerIndex]) -> list[int]:
    """List the candidate depths of `knows-fast`, in ascending order."""
    # The first layers reach a high pooled AUROC from the wording alone, so they are candidates only if a
    # within-relation or leave-one-set-out AUROC can validate them.
    has_relations = (splits.dataset.relations[splits.row_indices][splits.primary_mask] != "").any()
    min_depth = 1 if has_relations or splits.left_out_splits else max(1, len(layer_indices) // 2)
    depths = [depth for depth, index in enumerate(layer_indices, 1) if _select_fast_features(splits, [index]).sites]
    return [depth for depth in depths if depth >= min_depth] or depths[-1:]


def _cross_validate_regression(
    splits: CrossValidationSplits, feature_spec: FeatureSpec, training_targets: TrainingTargets
) -> CrossValidationAurocs:
    """Compute the cross-validated AUROCs of a logistic regression on the principal components of `feature_spec`."""
    projection = PCAProjection.fit(splits.dataset, splits.row_indices, feature_spec)
    inputs = projection.transform(splits.dataset, splits.row_indices)
    l2_penalty = _FAST_L2_PENALTY_PER_COMPONENT * inputs.shape[1]
    parameters = fit_logistic_regressions(inputs, training_targets.targets, training_targets.weights, l2_penalty)
    return splits.evaluate_logits(compute_linear_logits(parameters, inputs))
