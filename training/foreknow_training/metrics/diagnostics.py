"""The types of the results that only reports store: audit checks, curves, the layer sweep and search results."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from foreknow.core.features import TokenPosition
from foreknow_training.metrics.bootstrap import Estimate
from foreknow_training.metrics.stored_model import OMIT_IF_NONE, RowCount, StoredModel


class AuditCheck(StoredModel, frozen=True):
    """The result of one audit check. A failed check blocks the probe; `finding` explains the result in a sentence."""

    name: str
    result: Literal["passed", "warning", "failed"]
    auroc: Estimate | None
    finding: str


class CoveragePoint(NamedTuple):
    """The accuracy on the fraction `coverage` of the rows that have the highest confidence."""

    coverage: float
    accuracy: float


CoverageCurves = dict[str, list[CoveragePoint]]  # keyed by "probe" or a baseline's name


class ReliabilityBin(StoredModel, frozen=True):
    """One non-empty bin of a reliability diagram."""

    row_count: RowCount
    mean_score: Annotated[float, Field(alias="score")]
    positive_rate: Annotated[Estimate | None, Field(alias="right")]


class LayerAuroc(StoredModel, frozen=True):
    """The out-of-fold AUROC of a linear probe at one layer. `loop` is the zero-based pass of a looped model."""

    layer: int
    loop: int
    auroc: float


class LayerTestAuroc(StoredModel, frozen=True):
    """The test-set AUROC of a linear probe at a layer that was selected on the training rows."""

    layer: int
    loop: int
    auroc: Estimate | None


class LayerSweep(StoredModel, frozen=True):
    """The linear probes of all layers at one token position.

    Attributes:
        best_layer_by_pass: One entry for each pass of a looped model; empty for any other model.
    """

    train_row_count: RowCount
    layers: list[LayerAuroc]
    test_row_count: Annotated[int, Field(alias="held_out_rows")]
    best_layer: Annotated[LayerTestAuroc, Field(alias="best")]
    best_layer_by_pass: Annotated[list[LayerTestAuroc], Field(alias="passes")]


LayerMap = dict[TokenPosition, LayerSweep]

_OptionalAuroc = Annotated[float | None, OMIT_IF_NONE]
_WithinRelationAuroc = Annotated[_OptionalAuroc, Field(alias="auroc_within_relations")]
_LeftOutSetsAuroc = Annotated[_OptionalAuroc, Field(alias="auroc_sets_left_out")]


class CrossValidationAurocs(StoredModel, frozen=True):
    """The pooled, within-relation and leave-one-set-out AUROCs of an estimator. None where undefined."""

    auroc: _OptionalAuroc = None
    within_relation_auroc: _WithinRelationAuroc = None
    left_out_sets_auroc: _LeftOutSetsAuroc = None


class SiteSearchResult(StoredModel, frozen=True):
    """The `CrossValidationAurocs` of a linear probe at one candidate `ActivationSite`."""

    token: TokenPosition
    layer: int
    loop: int
    auroc: float
    within_relation_auroc: _WithinRelationAuroc = None
    left_out_sets_auroc: _LeftOutSetsAuroc = None


class DepthSearchResult(StoredModel, frozen=True):
    """The `CrossValidationAurocs` of one candidate depth of `knows-fast`, and the mean of those that are defined."""

    depth: int
    auroc: _OptionalAuroc = None
    within_relation_auroc: _WithinRelationAuroc = None
    left_out_sets_auroc: _LeftOutSetsAuroc = None
    mean_auroc: Annotated[float, Field(alias="mean")]


SearchResult = SiteSearchResult | DepthSearchResult
