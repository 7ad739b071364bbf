"""The feature selection, training targets and MLP fitting that the probe kinds build their estimators from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from foreknow.core.features import (
    LOGIT_FEATURE_NAMES,
    ActivationSite,
    FeatureSpec,
    FloatArray,
    LayerIndex,
    TokenPosition,
)
from foreknow.probe.probe import DenseLayer
from foreknow_training.datasets.default_samples import KNOWS_SET_WEIGHTS
from foreknow_training.estimators.fitted_estimator import FittedEstimator
from foreknow_training.estimators.mlp import BatchedMLP, TrainingTargets
from foreknow_training.estimators.pca import PCAProjection
from foreknow_training.model_selection.cross_validation import CrossValidationSplits

# For each token position, the depths of the hidden states to read, as fractions of the layer count.
DepthFractions = dict[TokenPosition, tuple[float, ...]]

FULL_PASS_DEPTHS: DepthFractions = {"prompt_end": (0.625, 0.75, 0.875), "question_end": (0.625,)}
# Available when knows-fast exits early, which also skips the chat template's tokens after the question.
EARLY_EXIT_DEPTHS: DepthFractions = {"question_mean": (0.25, 0.5), "question_end": (0.25, 0.5)}
# The sites that are stored for a closed-book question. They include the two sets above, so that the kinds with that
# prompt share their records. With the two embeddings, that is 11 vectors: 90 kB a row at hidden size 4,096.
CLOSED_BOOK_DEPTHS: DepthFractions = {
    "prompt_end": (0.625, 0.75, 0.875),
    "question_mean": (0.25, 0.5, 0.625),
    "question_end": (0.25, 0.5, 0.625),
}
EMBEDDING_SITE = ActivationSite("question_mean", 0)  # the input of the embedding baseline

DEFAULT_HIDDEN_UNITS = 64
SMALL_HIDDEN_UNITS = 32

_BASE_NOISE_STD = 1.0
_SMALL_DATASET_ROWS = 1500  # with fewer rows, the input noise increases
# An auxiliary network reads only the first token's logit features, which generalize across question types.
_AUXILIARY_HIDDEN_UNITS = 8
_AUXILIARY_NOISE_STD = 0.2
_AUXILIARY_ENSEMBLE_WEIGHT = 0.25
# At full sample weight, unanswerable rows teach the probe to score any unfamiliar wording as unknown.
_UNANSWERABLE_SAMPLE_WEIGHT = 0.2


def build_training_targets(splits: CrossValidationSplits, exclude_best_guesses: bool = False) -> TrainingTargets:
    """Build each split's sample weights, and targets that are the mean of the hard label and the soft label."""
    dataset, row_indices = splits.dataset, splits.row_indices
    weights = splits.train_masks * np.where(dataset.answerable_mask, 1, _UNANSWERABLE_SAMPLE_WEIGHT)[row_indices]
    if exclude_best_guesses:
        weights *= dataset.unambiguous_mask[row_indices]
    targets = np.broadcast_to((splits.labels + dataset.soft_labels[row_indices]) / 2, weights.shape)
    return TrainingTargets(targets.astype(np.float32), weights.astype(np.float32))


def balance_sets(splits: CrossValidationSplits, training_targets: TrainingTargets) -> TrainingTargets:
    """Give each question set the same total weight, times its factor in `KNOWS_SET_WEIGHTS`."""
    row_weights = splits.set_weights * [KNOWS_SET_WEIGHTS.get(name, 1) for name in splits.set_names]
    return replace(training_targets, weights=training_targets.weights * row_weights.astype(np.float32))


def fit_network(
    splits: CrossValidationSplits,
    feature_spec: FeatureSpec,
    training_targets: TrainingTargets,
    hidden_units: int = DEFAULT_HIDDEN_UNITS,
) -> FittedEstimator:
    """Fit an MLP on the principal components of the features, ensembled with one on any logit features."""
    projection = PCAProjection.fit(splits.dataset, splits.row_indices, feature_spec)
    inputs = projection.transform(splits.dataset, splits.row_indices)
    network = BatchedMLP.fit(inputs, training_targets, hidden_units, compute_noise_std(len(inputs)))
    if feature_spec.uses_first_token:
        logit_inputs = inputs[:, -len(LOGIT_FEATURE_NAMES) :]
        auxiliary = BatchedMLP.fit(logit_inputs, training_targets, _AUXILIARY_HIDDEN_UNITS, _AUXILIARY_NOISE_STD)
        auxiliary = auxiliary.pad_inputs(inputs.shape[1] - logit_inputs.shape[1])
        network = BatchedMLP.from_weighted_sum(
            [(1 - _AUXILIARY_ENSEMBLE_WEIGHT, network), (_AUXILIARY_ENSEMBLE_WEIGHT, auxiliary)]
        )

    def get_layers(split_index: int) -> tuple[DenseLayer, DenseLayer]:
        hidden_layer, output_layer = network.get_layers(split_index)
        return projection.fuse_into_layer(hidden_layer), output_layer

    return FittedEstimator(feature_spec, get_layers, network.predict_logits(inputs).astype(float))


def compute_linear_logits(parameters: FloatArray, inputs: FloatArray) -> Any:
    """Compute [splits, rows] logits from the result of `fit_logistic_regressions`."""
    return parameters[:, :-1] @ inputs.T + parameters[:, -1:]


def compute_noise_std(row_count: int) -> float:
    """Compute the standard deviation of the input noise that regularizes an MLP on `row_count` rows."""
    return _BASE_NOISE_STD * float(np.clip(_SMALL_DATASET_ROWS / row_count, 1, 3) ** 0.5)


def build_feature_spec(
    layer_indices: Sequence[LayerIndex], depth_fractions: DepthFractions, uses_first_token: bool = False
) -> FeatureSpec:
    """Resolve each depth fraction to the nearest of `layer_indices`, dropping duplicate sites."""
    sites = (
        ActivationSite(token, *layer_indices[max(1, round(fraction * len(layer_indices))) - 1])
        for token, fractions in depth_fractions.items()
        for fraction in fractions
    )
    return FeatureSpec(tuple(dict.fromkeys(sites)), uses_first_token)
