"""The Mahalanobis distance of a hidden state from the training rows, in a form that ReLU layers can compute.

The mean absolute value of random projections of a vector is proportional to its length. The vector here is the
whitened hidden state, so a few projections estimate the distance over all of its dimensions.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from foreknow.core.features import ActivationSite, FeatureSpec, FloatArray
from foreknow.probe.probe import DenseLayer
from foreknow_training.estimators.mlp import TwoLayerNetwork
from foreknow_training.estimators.pca import select_sample_positions, standardize_in_place
from foreknow_training.model_selection.cross_validation import CrossValidationSplits

_PROJECTION_COUNT = 24  # Each one adds two units to the probe's first layer.
# Added to the covariance of the standardized state. It limits the weight of directions with almost no variance, in
# which quantization noise would dominate.
_COVARIANCE_SHRINKAGE = 1.0


@dataclass(frozen=True)
class TrainingDistance:
    """For each split, the distance from that split's training rows.

    Attributes:
        projections: For each split, the affine map from the state at `site` to its projections.
        distances: [splits, rows], as multiples of the median out-of-fold distance.
    """

    site: ActivationSite
    projections: list[DenseLayer]
    distances: FloatArray

    @classmethod
    def fit(cls, splits: CrossValidationSplits, site: ActivationSite) -> Self:
        feature_spec = FeatureSpec((site,), uses_first_token=False)
        positions = select_sample_positions(len(splits.row_indices))
        states = splits.dataset.load_features(feature_spec, splits.row_indices[positions])
        mean, scale = standardize_in_place(states)
        total_scatter = states.T @ states
        directions = np.random.default_rng(0).standard_normal((len(mean), _PROJECTION_COUNT), np.float32)

        projections = []
        for train_mask in splits.train_masks[:, positions]:
            test_states, train_count = states[~train_mask], max(1, int(train_mask.sum()))
            train_mean = -test_states.sum(0) / train_count  # All states sum to zero.
            covariance = (total_scatter - test_states.T @ test_states) / train_count - np.outer(train_mean, train_mean)
            covariance[np.diag_indices(len(mean))] += _COVARIANCE_SHRINKAGE
            whitened_directions = solve_triangular(cholesky(covariance, overwrite_a=True), directions).T
            weights = whitened_directions * scale
            bias = -weights.astype(float) @ mean - whitened_directions @ train_mean
            projections.append(DenseLayer(weights, bias.astype(np.float32)))

        distances = np.hstack(
            [
                [np.abs(chunk @ weights.T + bias).mean(1) for weights, bias in projections]
                for chunk in splits.dataset.iter_feature_chunks(feature_spec, splits.row_indices)
            ]
        )
        unit = np.float32(np.median(splits.select_out_of_fold_logits(distances)) or 1)
        return cls(site, [DenseLayer(weights / unit, bias / unit) for weights, bias in projections], distances / unit)

    def build_network(self, split_index: int, feature_spec: FeatureSpec, feature_count: int) -> TwoLayerNetwork:
        """Build the network that maps the `feature_count` features of `feature_spec` to one split's distance."""
        weights, bias = self.projections[split_index]
        offset = feature_spec.sites.index(self.site) * weights.shape[1]
        weights = np.pad(weights, ((0, 0), (offset, feature_count - offset - weights.shape[1])))
        output_weights = np.full((1, 2 * _PROJECTION_COUNT), 1 / _PROJECTION_COUNT, np.float32)
        return (
            DenseLayer(np.vstack([weights, -weights]), np.hstack([bias, -bias])),
            DenseLayer(output_weights, np.zeros(1, np.float32)),
        )
