"""The types of a probe's test-set metrics, which its header stores under `held_out`.

An estimate is None where it is undefined, such as the AUROC of rows that all have the same label.
"""

from typing import Annotated, Literal

from pydantic import Field

from foreknow_training.metrics.bootstrap import Estimate
from foreknow_training.metrics.claim_metrics import ClaimMetrics
from foreknow_training.metrics.stored_model import OMIT_IF_NONE, RowCount, StoredModel, SubjectCount

EvaluationMethod = Literal["split", "cross-fitting", "new data", "cross-fitted calibration"]

_WithinRelationAuroc = Annotated[Estimate | None, Field(alias="auroc_within_relations")]
_LeftOutSetsAuroc = Annotated[Estimate | None, Field(alias="auroc_sets_left_out")]
_ProbeGain = Annotated[Estimate | None, Field(alias="probe_leads_by")]
_BaselineAurocs = Annotated[dict[str, Estimate | None], Field(alias="baselines")]


class BasicMetrics(StoredModel, frozen=True):
    """The ranking, calibration and threshold metrics of a probe on some test rows.

    Attributes:
        positive_rate: The fraction of rows in the positive class; for `knows`, the accuracy without gating.
        ece: The expected calibration error.
        coverage: The fraction of rows that the default threshold accepts.
        error_rate: The fraction of the accepted rows that are incorrect.
    """

    row_count: RowCount
    subject_count: SubjectCount
    positive_rate: Annotated[Estimate | None, Field(alias="right_ungated")]
    auroc: Estimate | None
    ece: Estimate | None
    coverage: Estimate | None
    error_rate: Annotated[Estimate | None, Field(alias="error")]


class SubsetMetrics(BasicMetrics, frozen=True):
    """The metrics of a subset such as one relation, with the AUROCs of the main baselines by name."""

    baseline_aurocs: _BaselineAurocs


class QuestionSetMetrics(BasicMetrics, frozen=True):
    """The metrics of one question set.

    Attributes:
        left_out_auroc: The AUROC of a probe that was fitted without this set.
        left_out_ece: The ECE of that probe.
        other_sets_auroc: The pooled AUROC of all other sets. It shows how much a uniformly easy or hard set inflates
            the overall AUROC.
    """

    left_out_auroc: Annotated[Estimate | None, Field(alias="auroc_left_out")]
    left_out_ece: Annotated[Estimate | None, Field(alias="ece_left_out")]
    other_sets_auroc: Annotated[Estimate | None, Field(alias="auroc_without")]
    baseline_aurocs: _BaselineAurocs


class BaselineComparison(StoredModel, frozen=True):
    """A baseline's ranking metrics, compared with the probe on the rows that the baseline scored.

    Attributes:
        cost: What the model must compute for the baseline, as a phrase for the report.
        extra_tokens: The mean number of tokens processed for a row, in addition to the prompt.
        probe_gain: The probe's AUROC minus the baseline's.
        ranking_error_reduction: `probe_gain` as a fraction of 1 - `auroc`.
    """

    cost: str
    extra_tokens: int | float  # The union keeps a stored 0 from becoming 0.0.
    row_count: RowCount
    auroc: Estimate | None
    within_relation_auroc: _WithinRelationAuroc
    left_out_sets_auroc: _LeftOutSetsAuroc
    probe_gain: _ProbeGain
    ranking_error_reduction: Annotated[Estimate | None, Field(alias="misranked_pairs_cut_by")]


class AbstentionMetrics(StoredModel, frozen=True):
    """How often the probe and the linear baseline reject a group of unanswerable rows."""

    row_count: RowCount
    abstention_rate: Annotated[Estimate | None, Field(alias="abstained")]
    linear_probe_abstention_rate: Annotated[Estimate | None, Field(alias="plain_recipe_abstained")]


class ParaphraseMetrics(StoredModel, frozen=True):
    """The metrics of one paraphrase style.

    Attributes:
        decision_change_rate: How often the default threshold treats a paraphrase and its original differently.
        label_change_rate: How often a paraphrase and its original have different labels.
    """

    row_count: RowCount
    auroc: Estimate | None
    baseline_aurocs: _BaselineAurocs
    decision_change_rate: Annotated[Estimate | None, Field(alias="verdicts_changed")]
    label_change_rate: Annotated[Estimate | None, Field(alias="grades_changed")]


class ShortcutMetrics(StoredModel, frozen=True):
    """The effect of one possible confounder.

    Attributes:
        shortcut_auroc: The AUROC of the confounder alone.
        stratified_auroc: The probe's AUROC over pairs of rows with the same value of the confounder.
    """

    row_count: RowCount
    shortcut_auroc: Annotated[Estimate | None, Field(alias="alone")]
    stratified_auroc: Annotated[Estimate | None, Field(alias="held_fixed")]


class GroupMetrics(StoredModel, frozen=True):
    """The fraction of a subgroup that the default threshold accepts."""

    row_count: RowCount
    acceptance_rate: Annotated[Estimate | None, Field(alias="passed")]


class ExtraOutputMetrics(SubsetMetrics, frozen=True):
    """The metrics of one of a probe's outputs after the first, at that output's threshold."""

    groups: dict[str, GroupMetrics]


class PairedComparison(StoredModel, frozen=True):
    """The AUROC of a baseline or a shortcut, and the probe's gain over it on the same pairs of rows."""

    auroc: Estimate | None
    probe_gain: _ProbeGain


class PairedMetrics(StoredModel, frozen=True):
    """The AUROC over pairs of rows about the same subject, which controls for the subject's popularity."""

    subject_count: SubjectCount
    auroc: Estimate | None
    comparisons: Annotated[dict[str, PairedComparison], Field(alias="beside")]


class NewSetMetrics(BasicMetrics, frozen=True):
    """The metrics of a probe on one or more sets that it was not fitted on.

    AUROCs and gains are means over the sets, with equal weights. The other inherited metrics pool the rows.

    Attributes:
        mean_ece: The mean of the sets' ECEs.
        recall: The fraction of the rows that would be correct to accept that the default threshold accepts.
    """

    mean_ece: Estimate | None
    recall: Annotated[Estimate | None, Field(alias="right_kept")]
    baselines: dict[str, PairedComparison]


class GeneralizationMetrics(NewSetMetrics, frozen=True):
    """The headline metrics, on the sets `set_names`.

    Attributes:
        method: "unseen" for sets without a training row; "left-out" for sets that are each scored by weights that
            were refitted without it.
    """

    method: Literal["unseen", "left-out"]
    set_names: Annotated[list[str], Field(alias="sets")]


class LabelAgreementMetrics(StoredModel, frozen=True):
    """A comparison of `--label-by agreement` labels with grades, on the rows that have reference answers.

    Attributes:
        match_rate: How often the label equals the grade.
        consistent_error_rate: The fraction of the self-consistent answers that are incorrect.
        auroc: The probe's AUROC against the grades.
    """

    row_count: RowCount
    match_rate: Annotated[Estimate | None, Field(alias="labels_match")]
    consistent_error_rate: Annotated[Estimate | None, Field(alias="steady_but_wrong")]
    auroc: Estimate | None


class _MethodField(StoredModel, frozen=True):
    """A base class, because `method` is stored before the fields of `BasicMetrics`."""

    method: EvaluationMethod


class HeldOutMetrics(BasicMetrics, _MethodField, frozen=True):
    """All test-set metrics of a probe. The inherited ones cover the primary rows.

    Attributes:
        within_relation_auroc: The AUROC over pairs of rows with the same relation.
        left_out_sets_auroc: The mean of the `left_out_auroc` of `sets`.
        left_out_sets_ece: The mean of the `left_out_ece` of `sets`.
        shortcuts: By confounder. Older probe files have neither this nor `groups`.
        pairs: Unset for kinds without paired rows; None if no subject has a row of each class.
        statements: The affirmative, negated and augmented subsets, for `truth`.
        extra_outputs: The outputs after the first, by name.
        claims: Only for `claim`.
        label_agreement: Only for a probe trained on agreement labels, if some test rows can be graded.
        training_sets: The sets that the probe was fitted or calibrated on. Older probe files lack it.
        generalization: Only if some sets are unseen or, for `knows`, could be left out.
        audit_failures: The findings of failed checks. Only an evaluation has any, since training then saves no probe.
    """

    within_relation_auroc: _WithinRelationAuroc
    left_out_sets_auroc: _LeftOutSetsAuroc
    left_out_sets_ece: Annotated[Estimate | None, Field(alias="ece_sets_left_out")]
    baselines: dict[str, BaselineComparison]
    sets: dict[str, QuestionSetMetrics]
    unanswerable: dict[str, AbstentionMetrics]
    paraphrases: Annotated[dict[str, ParaphraseMetrics], Field(alias="wordings")]
    shortcuts: dict[str, ShortcutMetrics] = Field(default_factory=dict)
    groups: dict[str, GroupMetrics] = Field(default_factory=dict)
    pairs: PairedMetrics | None = None
    statements: dict[str, SubsetMetrics] = Field(default_factory=dict)
    extra_outputs: dict[str, ExtraOutputMetrics] = Field(default_factory=dict)
    claims: Annotated[ClaimMetrics | None, OMIT_IF_NONE] = None
    label_agreement: Annotated[LabelAgreementMetrics | None, Field(alias="against_grades"), OMIT_IF_NONE] = None
    training_sets: list[str] = Field(default_factory=list)
    generalization: Annotated[GeneralizationMetrics | None, OMIT_IF_NONE] = None
    audit_failures: list[str] = Field(default_factory=list)
