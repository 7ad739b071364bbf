"""Fits the members of the ensemble, and merges them with their mixing weights into one feed-forward network."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from foreknow.core.features import LOGIT_FEATURE_NAMES, FeatureSpec
from foreknow.probe.probe import DenseLayer
from foreknow_training.estimators.ensemble.distance import TrainingDistance
from foreknow_training.estimators.ensemble.mixing import MixingWeights
from foreknow_training.estimators.fitted_estimator import FittedEstimator
from foreknow_training.estimators.fitting import SMALL_HIDDEN_UNITS, compute_noise_std
from foreknow_training.estimators.logistic_regression import fit_logistic_regressions
from foreknow_training.estimators.logit_suppression import build_suppression_layers
from foreknow_training.estimators.mlp import BatchedMLP, TrainingTargets, TwoLayerNetwork
from foreknow_training.estimators.pca import PCAProjection
from foreknow_training.metrics.types import ScoreArray
from foreknow_training.model_selection.cross_validation import CrossValidationSplits

_REGRESSION_COMPONENTS = 512
_L2_PENALTY_PER_STATE_FEATURE = 0.6
_ENTROPY_L2_PENALTY = 1.0


@dataclass(frozen=True)
class Ensemble:
    """Three members for each split: a regression on the hidden states, an MLP, and a regression on the entropy.

    Attributes:
        projection: Maps the features to the inputs of all members.
        member_logits: [members, splits, rows].
    """

    projection: PCAProjection
    members: tuple[BatchedMLP, ...]
    member_logits: ScoreArray
    distance: TrainingDistance
    mixing_weights: MixingWeights

    @classmethod
    def fit(cls, splits: CrossValidationSplits, feature_spec: FeatureSpec, training_targets: TrainingTargets) -> Self:
        """Fit the members, then mix them by how they do on left-out sets, or on held-out folds without such sets."""
        dataset, row_indices, logit_count = splits.dataset, splits.row_indices, len(LOGIT_FEATURE_NAMES)
        network_projection = PCAProjection.fit(dataset, row_indices, feature_spec)
        state_projection = PCAProjection.fit_high_rank(dataset, row_indices, feature_spec, _REGRESSION_COMPONENTS)
        state_components = state_projection.components[:, :-logit_count]
        projection = replace(
            network_projection, components=np.hstack([state_components, network_projection.components])
        )
        inputs = projection.transform(dataset, row_indices)
        input_count, state_count = inputs.shape[1], state_components.shape[1]

        def fit_regression(start: int, end: int, l2_penalty: float) -> BatchedMLP:
            targets, weights = training_targets.targets, training_targets.weights
            parameters = fit_logistic_regressions(inputs[:, start:end], targets, weights, l2_penalty)
            return BatchedMLP.from_linear(parameters[:, :-1], parameters[:, -1]).pad_inputs(start, input_count - end)

        entropy_index = input_count - logit_count + LOGIT_FEATURE_NAMES.index("log_entropy")
        state_l2_penalty = _L2_PENALTY_PER_STATE_FEATURE * len(feature_spec.sites) * dataset.store.hidden_size
        noise_std = compute_noise_std(len(inputs))
        network = BatchedMLP.fit(inputs[:, state_count:], training_targets, SMALL_HIDDEN_UNITS, noise_std)
        members = (
            fit_regression(0, state_count, state_l2_penalty),
            network.pad_inputs(state_count),
            fit_regression(entropy_index, entropy_index + 1, _ENTROPY_L2_PENALTY),
        )
        member_logits = np.array([member.predict_logits(inputs) for member in members], float)
        distance = TrainingDistance.fit(splits, feature_spec.sites[0])
        mixing_weights = MixingWeights.fit(
            np.array(list(map(splits.select_left_out_logits, member_logits))),
            splits.select_left_out_logits(distance.distances.astype(float)),
            training_targets.targets[-1].astype(float),
            training_targets.weights[-1].astype(float),
        )
        return cls(projection, members, member_logits, distance, mixing_weights)

    def to_estimator(self) -> FittedEstimator:
        logits = self.mixing_weights.compute_logits(self.member_logits, self.distance.distances)
        return FittedEstimator(self.projection.feature_spec, self._build_layers, logits)

    def _build_layers(self, split_index: int) -> tuple[DenseLayer, ...]:
        weights = self.mixing_weights
        correction = BatchedMLP.from_weighted_sum(list(zip(weights.correction_slopes, self.members, strict=True)))
        base = BatchedMLP.from_weighted_sum([(weights.base_slope, self.members[-1])])
        hidden_layer, output_layer = self.distance.build_network(
            split_index, self.projection.feature_spec, len(self.projection.mean)
        )
        rate = np.float32(weights.backoff_rate)
        return build_suppression_layers(
            self._fuse_projection(correction, weights.correction_intercept, split_index),
            gate=(hidden_layer, DenseLayer(-rate * output_layer.weights, np.array([rate]))),
            base=self._fuse_projection(base, weights.base_intercept, split_index),
        )

    def _fuse_projection(self, network: BatchedMLP, intercept: float, split_index: int) -> TwoLayerNetwork:
        network = replace(network, output_bias=network.output_bias + np.float32(intercept))
        hidden_layer, output_layer = network.get_layers(split_index)
        return self.projection.fuse_into_layer(hidden_layer), output_layer
