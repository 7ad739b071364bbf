"""The `knows` kind: the probability that the model's greedy answer to a question is correct."""

from typing import override

import numpy as np

from foreknow.probe.kinds.base import CalibrationRows, ProbeRole, ServingKind


class KnowsKind(ServingKind):
    """Decides whether the model answers a question from memory."""

    role = ProbeRole.PRIMARY
    verdicts = ("knows", "doesnt_know")
    missing_threshold_description = (
        "no threshold of 0.5 or more had an error rate of at most 25% on the calibration rows, "
        "so it abstains on everything unless you set a threshold"
    )

    @override
    def describe_threshold(self, threshold: float, rows: CalibrationRows) -> str:
        answered_mask = rows.scores >= np.float32(threshold)
        description = (
            f"the threshold {threshold:.3g} answers {answered_mask.mean():.0%} of {len(answered_mask)} "
            "calibration questions"
        )
        if answered_mask.any():
            error_type = "inconsistently" if rows.has_agreement_labels else "wrongly"
            description += f", and {1 - rows.labels[answered_mask].mean():.0%} of those {error_type}"
        return description

    @override
    def get_headline_rates(self, has_agreement_labels: bool) -> dict[str, str]:
        if has_agreement_labels:
            return {"right_ungated": "ungated agreement", "coverage": "coverage", "error": "selective disagreement"}
        return {"right_ungated": "ungated accuracy", "coverage": "coverage", "error": "selective error rate"}
