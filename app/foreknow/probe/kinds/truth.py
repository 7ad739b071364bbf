"""The `truth` kind: the probability that a statement is true."""

from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from foreknow.probe.kinds.base import CalibrationRows, ProbeRole, ServingKind


class TruthKind(ServingKind):
    """Predicts either class. Its threshold applies to the probability of the predicted class."""

    role = ProbeRole.STATEMENT
    verdicts = ("true", "false", "unsure")
    abstention_rate_label = "unsure rate"

    @override
    def describe_threshold(self, threshold: float, rows: CalibrationRows) -> str:
        accepted_mask = self.compute_confidence(rows.scores) >= np.float32(threshold)
        description = (
            f"the threshold {threshold:.3g} gives verdicts on {accepted_mask.mean():.0%} of {len(accepted_mask)} "
            "calibration statements"
        )
        if accepted_mask.any():
            correct_mask = self.is_prediction_correct(rows.scores, rows.labels)
            description += f", {1 - correct_mask[accepted_mask].mean():.0%} of them incorrect"
        return description

    @override
    def compute_confidence(self, scores: Any) -> Any:
        return np.maximum(scores, 1 - scores)

    @override
    def is_prediction_correct(self, scores: Any, labels: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.asarray((scores > 0.5) == labels)

    @override
    def get_headline_rates(self, has_agreement_labels: bool) -> dict[str, str]:
        return {"coverage": "coverage", "error": "selective error rate"}
