"""Validated scoring requests: the engine request, and the conversion of its output to a public result."""

from dataclasses import dataclass
from typing import Protocol

from foreknow.core.outputs import EngineOutput
from foreknow.core.request import EngineRequest
from foreknow.probe.group import ProbeGroup
from foreknow.probe.probe import Probe
from foreknow.protocol.schemas import AbstentionReason, ScoreResult, Signals, VerifyResult
from foreknow.service.requests.thresholds import DecisionThreshold


class ScoringState[Result](Protocol):
    """A validated request to score one text."""

    @property
    def engine_request(self) -> EngineRequest: ...

    def build_result(self, output: EngineOutput) -> Result:
        """Convert an output of `engine_request` to the public result."""


@dataclass(frozen=True)
class ScoreRequestState:
    """A question for a `knows` probe, which is the first of `probe_group`, and for its auxiliary probes."""

    engine_request: EngineRequest
    model_name: str
    probe_group: ProbeGroup
    decision_threshold: DecisionThreshold

    def build_result(self, output: EngineOutput) -> ScoreResult:
        primary_probe, *auxiliary_probes = self.probe_group.probes
        auxiliary_scores = dict(zip(auxiliary_probes, output.scores[1:], strict=True))
        findings = [
            probe.serving_kind.interpret_signal(score >= threshold)
            for probe, score in auxiliary_scores.items()
            if (threshold := probe.header.calibration.threshold) is not None
        ]
        is_known = output.score >= self.decision_threshold.min_score
        is_in_scope = all(finding.in_scope for finding in findings)
        reason: AbstentionReason | None = None
        if not is_known and is_in_scope:
            reason = next((finding.abstention_reason for finding in findings if finding.abstention_reason), None)
        return ScoreResult(
            score=output.score,
            verdict="knows" if is_known else "doesnt_know",
            threshold=self.decision_threshold.threshold,
            promise=self.decision_threshold.promise if is_in_scope else None,
            measures=primary_probe.header.measures,
            in_scope=is_in_scope,
            reason=reason,
            signals=Signals(**{probe.header.kind: score for probe, score in auxiliary_scores.items()}),
            probe=primary_probe.name,
            model=self.model_name,
        )


@dataclass(frozen=True)
class VerifyRequestState:
    """A statement for a `truth` probe. A `threshold` of None makes every verdict "unsure"."""

    engine_request: EngineRequest
    model_name: str
    probe: Probe
    threshold: float | None

    def build_result(self, output: EngineOutput) -> VerifyResult:
        score = output.score
        is_confident = (
            self.threshold is not None and self.probe.serving_kind.compute_confidence(score) >= self.threshold
        )
        return VerifyResult(
            score=score,
            verdict=("true" if score > 0.5 else "false") if is_confident else "unsure",
            threshold=self.threshold,
            probe=self.probe.name,
            model=self.model_name,
        )
