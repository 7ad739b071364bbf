"""The types of report.json, and of the error examples that only report.html shows."""

from typing import Annotated

from pydantic import Field

from foreknow.config import ProbeKind
from foreknow.probe.probe import ProbeHeader
from foreknow.probe.readiness import Readiness, assess_readiness
from foreknow_training.metrics.diagnostics import AuditCheck, CoverageCurves, LayerMap, ReliabilityBin, SearchResult
from foreknow_training.metrics.held_out import HeldOutMetrics, NewSetMetrics, SubsetMetrics
from foreknow_training.metrics.stored_model import OMIT_IF_NONE, StoredModel


class RunSummary(StoredModel, frozen=True):
    """The results of a run that all its probes share.

    Attributes:
        label_counts: The number of input rows with each label.
        augmentation_counts: The number of augmented rows of each style.
        evaluation_data_name: The data that `foreknow evaluate` used; None for a training run.
    """

    label_counts: Annotated[dict[str, int], Field(alias="labels")]
    augmentation_counts: Annotated[dict[str, int], Field(alias="added")]
    layer_map: LayerMap
    evaluation_data_name: Annotated[str | None, Field(alias="evaluated_on"), OMIT_IF_NONE] = None


class ProbeDiagnostics(StoredModel, frozen=True):
    """The results of a probe that are not in its header.

    Attributes:
        is_ready: Whether the probe meets the criteria of its kind. Older reports lack it.
        summary: Sentences, of which the first is the headline.
        new_sets: The metrics of each set of `held_out.generalization`.
        search_results: The layers or depths that fitting compared; None if the run did not fit the probe.
    """

    is_ready: Annotated[bool | None, Field(alias="ready"), OMIT_IF_NONE] = None
    summary: Annotated[list[str], Field(alias="verdict")]
    audit_checks: Annotated[list[AuditCheck], Field(alias="audit")]
    new_sets: Annotated[dict[str, NewSetMetrics], Field(alias="generalization_by_set")] = Field(default_factory=dict)
    relations: dict[str, SubsetMetrics]
    coverage_curves: Annotated[CoverageCurves, Field(alias="accuracy_by_coverage")]
    reliability_bins: Annotated[list[ReliabilityBin], Field(alias="reliability")]
    search_results: Annotated[list[SearchResult] | None, Field(alias="tried"), OMIT_IF_NONE] = None

    @property
    def audit_failures(self) -> list[str]:
        """The findings of the failed checks."""
        return [check.finding for check in self.audit_checks if check.result == "failed"]


class ProbeReport(ProbeHeader, ProbeDiagnostics, frozen=True):
    """A probe's entry in report.json: its diagnostics, then its header."""

    # The service passes `held_out` through as JSON, so `ProbeHeader` leaves it untyped.
    held_out: HeldOutMetrics  # type: ignore[assignment]

    @property
    def readiness(self) -> Readiness:
        """The verdict under the current criteria, whichever version wrote the entry."""
        return assess_readiness(self.model_copy(update={"held_out": self.held_out.to_json()}), self.audit_failures)


class Report(StoredModel, frozen=True):
    """The content of report.json: the latest run of each kind in an output directory, and its probes by name."""

    runs: dict[ProbeKind, RunSummary]
    probes: dict[str, ProbeReport]


class ErrorExample(StoredModel, frozen=True):
    """A test row whose score contradicts its label. `model_answer` is empty if none was generated."""

    score: float
    text: str
    reference_answers: Annotated[tuple[str, ...], Field(alias="accepted")]
    model_answer: Annotated[str, Field(alias="said")]


class LargestErrors(StoredModel, frozen=True):
    """A probe's entry in misses.json: its highest-scoring negative rows and its lowest-scoring positive rows."""

    negatives: Annotated[list[ErrorExample], Field(alias="wrong")]
    positives: Annotated[list[ErrorExample], Field(alias="right")]
