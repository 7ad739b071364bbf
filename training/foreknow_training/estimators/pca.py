"""Standardization and PCA, which reduce thousands of correlated features to a few hundred components."""

from dataclasses import dataclass
from itertools import groupby
from typing import Self

import numpy as np
from scipy.linalg import block_diag
from sklearn.utils.extmath import randomized_svd

from foreknow.core.features import LOGIT_FEATURE_NAMES, FeatureSpec, FloatArray
from foreknow.probe.probe import DenseLayer
from foreknow_training.metrics.types import IndexArray
from foreknow_training.model_selection.probe_dataset import ProbeDataset

_MAX_SAMPLE_ROWS = 5000  # enough to estimate the components for a dataset of any size
_DEFAULT_COMPONENTS = 192  # for each token position
# Given the first token's distribution, the hidden states of the question's tokens mostly identify its question set.
_QUESTION_COMPONENTS = 64
_QUESTION_SCALE = 0.5
_EMBEDDING_COMPONENTS = 128
# The logit features are a few strong ones among many weak ones. Scaled up, they are barely affected by the input noise.
_LOGIT_FEATURE_SCALE = 3
_HIGH_RANK_COMPONENTS = 1500
_HIGH_RANK_LOGIT_FEATURE_SCALE = 10  # large enough that the L2 penalty on them is negligible
_UNIT_VARIANCE_COMPONENT = 20  # index of the component that is scaled to a standard deviation of 1


@dataclass(frozen=True)
class PCAProjection:
    """An affine map from a probe's raw features to the inputs of its estimator. Fitting it uses no labels."""

    feature_spec: FeatureSpec
    mean: FloatArray  # [features]
    components: FloatArray  # [features, components], including the standardization; the logit features come last

    @classmethod
    def fit(cls, dataset: ProbeDataset, row_indices: IndexArray, feature_spec: FeatureSpec) -> Self:
        """Fit a separate PCA for each token position, and one for the embedding of the first answer token."""
        features = _load_feature_sample(dataset, row_indices, feature_spec)
        mean, scale = standardize_in_place(features)
        blocks = []  # (index of the block's first feature, its components)
        start = 0
        for token, sites in groupby(feature_spec.sites, lambda site: site.token):
            end = start + len(list(sites)) * dataset.store.hidden_size
            if feature_spec.uses_first_token and token != "prompt_end":
                block = _compute_components(features[:, start:end], _QUESTION_COMPONENTS) * _QUESTION_SCALE
            else:
                block = _compute_components(features[:, start:end], _DEFAULT_COMPONENTS)
            blocks.append((start, block))
            start = end
        if feature_spec.uses_first_token:
            embedding_start = start + len(LOGIT_FEATURE_NAMES)
            blocks.append((embedding_start, _compute_components(features[:, embedding_start:], _EMBEDDING_COMPONENTS)))
            blocks.append((start, np.eye(len(LOGIT_FEATURE_NAMES), dtype=np.float32) * _LOGIT_FEATURE_SCALE))
        components = np.hstack(
            [np.pad(block, ((offset, len(mean) - offset - len(block)), (0, 0))) for offset, block in blocks]
        )
        return cls(feature_spec, mean, components * scale[:, None])

    @classmethod
    def fit_high_rank(
        cls,
        dataset: ProbeDataset,
        row_indices: IndexArray,
        feature_spec: FeatureSpec,
        max_components: int = _HIGH_RANK_COMPONENTS,
    ) -> Self:
        """Fit one PCA over all hidden states, for a regression that also needs the low-variance components.

        The embedding of the first answer token is dropped.
        """
        features = _load_feature_sample(dataset, row_indices, feature_spec)
        mean, scale = standardize_in_place(features)
        state_count = len(feature_spec.sites) * dataset.store.hidden_size
        logit_count = len(LOGIT_FEATURE_NAMES)
        rank = min(max_components, len(features), state_count)
        _, _, singular_vectors = randomized_svd(features[:, :state_count], rank, random_state=0, n_iter=1)
        components = np.zeros((len(mean), rank + logit_count), np.float32)
        components[:state_count, :rank] = singular_vectors.T
        components[state_count : state_count + logit_count, rank:] = (
            np.eye(logit_count) * _HIGH_RANK_LOGIT_FEATURE_SCALE
        )
        return cls(feature_spec, mean, components * scale[:, None])

    @classmethod
    def fit_spans(
        cls,
        dataset: ProbeDataset,
        row_indices: IndexArray,
        feature_spec: FeatureSpec,
        component_count: int,
        statistic_scale: float,
    ) -> Self:
        """Fit a PCA for each token position of a span. Multiply its standardized statistics by `statistic_scale`."""
        features = _load_feature_sample(dataset, row_indices, feature_spec)
        mean, scale = standardize_in_place(features)
        blocks = []
        start = 0
        for _, sites in groupby(feature_spec.sites, lambda site: site.token):
            end = start + len(list(sites)) * dataset.store.hidden_size
            blocks.append(_compute_components(features[:, start:end], component_count))
            start = end
        # A statistic that is constant in these rows would otherwise be amplified wherever it does vary.
        is_varying = features[:, start:].any(0)
        blocks.append(np.diag(is_varying * np.float32(statistic_scale)))
        return cls(feature_spec, mean, block_diag(*blocks) * scale[:, None])

    def transform(self, dataset: ProbeDataset, row_indices: IndexArray) -> FloatArray:
        """Project the features of `row_indices` to shape [rows, components]."""
        chunks = dataset.iter_feature_chunks(self.feature_spec, row_indices)
        return np.vstack([(features - self.mean) @ self.components for features in chunks])

    def fuse_into_layer(self, layer: DenseLayer) -> DenseLayer:
        """Convert a layer that takes projected inputs to the equivalent layer that takes raw features."""
        weights = layer.weights @ self.components.T
        return DenseLayer(weights, (layer.bias - weights.astype(float) @ self.mean).astype(np.float32))


def standardize_in_place(features: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Overwrite `features` with `(features - mean) * scale`, and return `mean` and `scale`."""
    mean = features.mean(0, dtype=np.float64).astype(np.float32)
    features -= mean
    std = np.sqrt(np.einsum("rf,rf->f", features, features) / len(features))
    # The variance of a nearly constant feature is rounding error, which must not be amplified.
    scale = 1 / np.maximum(std, 0.02 * np.abs(mean) + 1e-12)
    features *= scale
    return mean, scale


def select_sample_positions(row_count: int) -> IndexArray:
    """Select, in ascending order, enough of `row_count` rows to estimate their covariance."""
    return np.sort(np.random.default_rng(0).permutation(row_count)[:_MAX_SAMPLE_ROWS])


def _load_feature_sample(dataset: ProbeDataset, row_indices: IndexArray, feature_spec: FeatureSpec) -> FloatArray:
    return dataset.load_features(feature_spec, row_indices[select_sample_positions(len(row_indices))])


def _compute_components(features: FloatArray, max_components: int) -> FloatArray:
    """Compute half-whitened principal components, of shape [features, components].

    After projection, a component's standard deviation is proportional to the square root of its original one.
    """
    rank = min(max_components, *features.shape)
    _, singular_values, singular_vectors = randomized_svd(features, rank, n_iter=2, random_state=0)
    stds = np.maximum(singular_values / len(features) ** 0.5, 0.1)
    reference_std = stds[min(_UNIT_VARIANCE_COMPONENT, len(stds) // 2)]
    return np.asarray(singular_vectors.T / np.sqrt(stds * reference_std), np.float32)
