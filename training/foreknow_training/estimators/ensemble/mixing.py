"""The weights that mix the members of the ensemble, fitted on rows that the members were not fitted on."""

from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import minimize

from foreknow.core.features import FloatArray
from foreknow_training.estimators.logit_suppression import suppress_logits
from foreknow_training.metrics.types import ScoreArray

_PRIOR_STRENGTH = 10.0  # L2 penalty on the deviation from the default weights, which decide on a small dataset


class MixingWeights(NamedTuple):
    """The logit is a base term, plus a correction that is suppressed as the distance from the training rows grows.

    Attributes:
        base_slope: The weight of the entropy's logit in the base term.
        linear_slope: The weight of the linear member in the correction.
        network_slope: That of the MLP.
        entropy_slope: That of the entropy's logit, which the MLP's logit partly repeats.
        backoff_rate: How fast the correction is suppressed beyond the median distance. 0 disables the back-off.
    """

    base_slope: float = 1.0
    base_intercept: float = 0.0
    linear_slope: float = 0.3
    network_slope: float = 0.4
    entropy_slope: float = -0.5
    correction_intercept: float = 0.0
    backoff_rate: float = 0.2

    @classmethod
    def fit(cls, member_logits: ScoreArray, distances: ScoreArray, targets: ScoreArray, weights: ScoreArray) -> Self:
        """Minimize the weighted cross-entropy. The arguments are as for `compute_logits`, for one split."""
        defaults = np.array(cls())

        def compute_loss(values: ScoreArray) -> float:
            logits = cls(*values).compute_logits(member_logits, distances)
            losses = np.logaddexp(0, logits) - targets * logits
            return float(weights @ losses + _PRIOR_STRENGTH * np.square(values - defaults).sum())

        non_negative_names = ("base_slope", "linear_slope", "network_slope", "backoff_rate")
        bounds = [(0 if name in non_negative_names else None, None) for name in cls._fields]
        return cls(*minimize(compute_loss, defaults, method="L-BFGS-B", bounds=bounds).x.tolist())

    @property
    def correction_slopes(self) -> tuple[float, float, float]:
        return self.linear_slope, self.network_slope, self.entropy_slope

    def compute_logits(self, member_logits: ScoreArray, distances: ScoreArray | FloatArray) -> ScoreArray:
        """Mix `member_logits`: along the first axis, those of the linear member, the MLP and the entropy."""
        corrections = np.tensordot(self.correction_slopes, member_logits, 1) + self.correction_intercept
        suppressed_corrections = suppress_logits(corrections, np.asarray(self.backoff_rate * (1 - distances)))
        return np.asarray(self.base_slope * member_logits[-1] + self.base_intercept + suppressed_corrections)
