"""Suppression of one network's logit on the inputs that a second network, the gate, rejects.

Where the gate's logit is negative, the first logit is soft-thresholded toward zero, except for a small residual that
preserves the ranking. Two additional ReLU layers implement this, so the probe remains a single feed-forward network.
"""

import numpy as np
from scipy.linalg import block_diag

from foreknow.core.features import FloatArray
from foreknow.probe.probe import DenseLayer
from foreknow_training.estimators.mlp import TwoLayerNetwork

_SUPPRESSION_SLOPE = 4.0  # subtracted from the logit's magnitude for each unit by which the gate's logit is below zero
_RESIDUAL_FRACTION = 0.1  # of the logit, which is never suppressed

# With the ReLU that follows: [logit, gate] -> [relu(logit), relu(-logit), relu(-gate)]
_SIGN_SPLIT_WEIGHTS = np.array([[1, 0], [-1, 0], [0, -1]], np.float32)
# -> the thresholded positive and negative parts of the logit, then both parts unchanged
_THRESHOLD_WEIGHTS = np.array(
    [[1, 0, -_SUPPRESSION_SLOPE], [0, 1, -_SUPPRESSION_SLOPE], [1, 0, 0], [0, 1, 0]], np.float32
)
_OUTPUT_WEIGHTS = np.array(
    [[1 - _RESIDUAL_FRACTION, _RESIDUAL_FRACTION - 1, _RESIDUAL_FRACTION, -_RESIDUAL_FRACTION]], np.float32
)
_SIGNS = np.array([[1], [-1]], np.float32)  # x = relu(x) - relu(-x) carries a value through a ReLU layer


def build_suppression_layers(
    network: TwoLayerNetwork, gate: TwoLayerNetwork, base: TwoLayerNetwork | None = None
) -> tuple[DenseLayer, ...]:
    """Merge networks with the same inputs into four layers that output the suppressed logit, plus that of `base`."""
    hidden_layers, output_layers = zip(*filter(None, (network, gate, base)), strict=True)
    sign_split_weights, threshold_weights, output_weights = _SIGN_SPLIT_WEIGHTS, _THRESHOLD_WEIGHTS, _OUTPUT_WEIGHTS
    if base:
        sign_split_weights = block_diag(sign_split_weights, _SIGNS)
        threshold_weights = block_diag(threshold_weights, np.eye(2, dtype=np.float32))
        output_weights = np.hstack([output_weights, _SIGNS.T])
    return (
        DenseLayer(*map(np.concatenate, zip(*hidden_layers, strict=True))),
        DenseLayer(
            sign_split_weights @ block_diag(*(layer.weights for layer in output_layers)),
            sign_split_weights @ np.concatenate([layer.bias for layer in output_layers]),
        ),
        DenseLayer(threshold_weights, np.zeros(len(threshold_weights), np.float32)),
        DenseLayer(output_weights, np.zeros(1, np.float32)),
    )


def suppress_logits(logits: FloatArray, gate_logits: FloatArray) -> FloatArray:
    """Compute the output of `build_suppression_layers`, without a base, from the logits of the two networks."""
    signed_parts = np.maximum(np.stack([logits, gate_logits], -1) @ _SIGN_SPLIT_WEIGHTS.T, 0)
    return np.asarray(np.maximum(signed_parts @ _THRESHOLD_WEIGHTS.T, 0) @ _OUTPUT_WEIGHTS[0])
