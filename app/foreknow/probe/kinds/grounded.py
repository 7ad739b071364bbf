"""The `grounded` kind: the probability that a passage answers a question."""

from typing import override

from foreknow.probe.kinds.base import CalibrationRows, ProbeRole, ServingKind


class GroundedKind(ServingKind):
    """Rejects a passage before any token of its answer is decoded.

    Its second output reads a prompt that continues with an answer, or with a part of a reply. It is the probability
    that the passage supports that text. Its third is the probability that the passage's answer is "yes" and not "no".
    """

    role = ProbeRole.PASSAGE_CHECK
    extra_output_names = ("is_supported", "is_yes")

    @override
    def describe_threshold(self, threshold: float, rows: CalibrationRows) -> str:
        true_positive_rate, false_positive_rate = rows.compute_acceptance_rates(threshold)
        return (
            f"the threshold {threshold:.3g} accepts {true_positive_rate:.0%} of the passages that answer and "
            f"{false_positive_rate:.0%} of the others"
        )
