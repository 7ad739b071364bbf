"""The estimators of the two outputs of the `claim` probe: logistic regressions on the same hidden states."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from foreknow.core.features import SPAN_TOKEN_POSITIONS, ActivationSite, FeatureSpec, LayerIndex
from foreknow.probe.probe import DenseLayer
from foreknow_training.claims.dataset import ClaimDataset
from foreknow_training.estimators.fitted_estimator import FittedEstimator
from foreknow_training.estimators.fitting import compute_linear_logits
from foreknow_training.estimators.logistic_regression import fit_logistic_regressions
from foreknow_training.estimators.pca import PCAProjection
from foreknow_training.metrics.types import ScoreArray
from foreknow_training.model_selection.cross_validation import CrossValidationSplits


class _Hyperparameters(NamedTuple):
    component_count: int  # for each token position
    statistic_scale: float  # divides the penalty on the token statistics by its square
    l2_penalty: float


# The token statistics carry over to other entity types better than hidden states do, so they are penalized less.
_CORRECTNESS_HYPERPARAMETERS = _Hyperparameters(64, 2, 300)
_IS_CLAIM_HYPERPARAMETERS = _Hyperparameters(200, 1, 100)
_LAYER_COUNT = 3  # Of the cached layers, those up to 71% of the depth do best.
# Most spans that are no claims repeat the prompt. Those of fiction are rare, and resemble false claims.
_FICTION_SAMPLE_WEIGHT = 15
# The first span of a sentence is nearly always its subject or an ordinary word.
_INITIAL_CLAIM_SAMPLE_WEIGHT = 5


def fit_correctness_estimator(splits: CrossValidationSplits, layer_indices: Sequence[LayerIndex]) -> FittedEstimator:
    """Fit the probability that a claim is true. `layer_indices` are the cached layers, in execution order."""
    layers = layer_indices[:_LAYER_COUNT]
    sites = tuple(ActivationSite(token, *layer) for token in SPAN_TOKEN_POSITIONS for layer in layers)
    row_weights = np.ones(len(splits.row_indices))
    return _fit_regression(splits, FeatureSpec(sites, uses_first_token=True), _CORRECTNESS_HYPERPARAMETERS, row_weights)


def fit_is_claim_estimator(splits: CrossValidationSplits, feature_spec: FeatureSpec) -> FittedEstimator:
    """Fit the probability that a span is a claim, on the sites of `feature_spec` and the token statistics."""
    dataset = cast(ClaimDataset, splits.dataset)
    has_claims = np.array([reply.prompt.has_claims for reply in dataset.replies])[dataset.reply_indices]
    row_weights = np.where(has_claims[splits.row_indices] | splits.labels, 1.0, _FICTION_SAMPLE_WEIGHT)
    is_segment_start = dataset.load_statistic("is_segment_start")[splits.row_indices] > 0
    row_weights[is_segment_start & splits.labels] = _INITIAL_CLAIM_SAMPLE_WEIGHT
    feature_spec = FeatureSpec(feature_spec.sites, uses_first_token=True)
    return _fit_regression(splits, feature_spec, _IS_CLAIM_HYPERPARAMETERS, row_weights)


def _fit_regression(
    splits: CrossValidationSplits, feature_spec: FeatureSpec, hyperparameters: _Hyperparameters, row_weights: ScoreArray
) -> FittedEstimator:
    dataset, row_indices = splits.dataset, splits.row_indices
    component_count, statistic_scale, l2_penalty = hyperparameters
    projection = PCAProjection.fit_spans(dataset, row_indices, feature_spec, component_count, statistic_scale)
    inputs = projection.transform(dataset, row_indices)
    targets, weights = splits.labels.astype(np.float32), (splits.train_masks * row_weights).astype(np.float32)
    parameters = fit_logistic_regressions(inputs, targets, weights, l2_penalty).astype(np.float32)

    def get_layers(split_index: int) -> tuple[DenseLayer]:
        layer = DenseLayer(parameters[split_index, None, :-1], parameters[split_index, -1:])
        return (projection.fuse_into_layer(layer),)

    return FittedEstimator(feature_spec, get_layers, compute_linear_logits(parameters, inputs).astype(float))
