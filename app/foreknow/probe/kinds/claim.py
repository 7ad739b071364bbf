"""The `claim` kind: the probability that a span of the model's reply is correct."""

from typing import override

from foreknow.core.features import SPAN_TOKEN_POSITIONS
from foreknow.probe.kinds.base import CalibrationRows, ProbeRole, ServingKind


class ClaimKind(ServingKind):
    """Withholds the sentences of a reply that have an unsure claim.

    Its second output is the probability that the span is a claim about the world, and not fiction or a heading.
    """

    role = ProbeRole.CLAIM_CHECK
    extra_output_names = ("is_claim",)
    min_output_count = 2
    token_positions = SPAN_TOKEN_POSITIONS
    abstention_rate_label = "claims withheld"
    missing_threshold_description = (
        "calibration found no threshold, so every claim is withheld unless you set a claim threshold"
    )

    @override
    def describe_threshold(self, threshold: float, rows: CalibrationRows) -> str:
        true_positive_rate, false_positive_rate = rows.compute_acceptance_rates(threshold)
        return (
            f"the threshold {threshold:.3g} accepts {true_positive_rate:.0%} of true claims and "
            f"{false_positive_rate:.0%} of false ones"
        )
