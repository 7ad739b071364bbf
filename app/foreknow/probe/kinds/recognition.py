"""The `recognition` kind: the probability that the model knows the subject of a question."""

from typing import override

from foreknow.probe.kinds.base import CalibrationRows, ProbeRole, ServingKind, SignalFindings


class RecognitionKind(ServingKind):
    """Gives the reason for an abstention."""

    role = ProbeRole.AUXILIARY

    @override
    def describe_threshold(self, threshold: float, rows: CalibrationRows) -> str:
        true_positive_rate, false_positive_rate = rows.compute_acceptance_rates(threshold)
        return (
            f"the threshold {threshold:.3g} accepts {true_positive_rate:.1%} of familiar subjects and "
            f"{false_positive_rate:.1%} of synthetic ones"
        )

    @override
    def interpret_signal(self, reaches_threshold: bool) -> SignalFindings:
        return SignalFindings(abstention_reason="missing_fact" if reaches_threshold else "unknown_subject")
