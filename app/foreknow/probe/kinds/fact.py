"""The `fact` kind: the probability that the model knows a fact, given that it knows the subject."""

from typing import override

from foreknow.probe.kinds.base import CalibrationRows, ProbeRole, ServingKind

_DESCRIPTION = "scores whether a fact about a familiar subject is known; it does not affect routing"


class FactKind(ServingKind):
    """Only reports its score, so its threshold has no effect."""

    role = ProbeRole.AUXILIARY
    missing_threshold_description = _DESCRIPTION

    @override
    def describe_threshold(self, threshold: float, rows: CalibrationRows) -> str:
        return _DESCRIPTION
