"""The types of the test-set metrics that only a `claim` probe has."""

from foreknow_training.metrics.bootstrap import Estimate
from foreknow_training.metrics.stored_model import RowCount, StoredModel


class SpanRankingMetrics(StoredModel, frozen=True):
    """AUROCs over the pairs of a true and a false claim that have the same entity type and kind of span.

    Attributes:
        pooled_auroc: The AUROC over all pairs instead.
        left_out_auroc: That of a probe that was fitted without the entity type.
        probe_gain: `auroc` minus `log_probability_auroc`.
    """

    row_count: RowCount
    true_rows: int
    auroc: Estimate | None
    pooled_auroc: Estimate | None
    left_out_auroc: Estimate | None
    log_probability_auroc: Estimate | None
    max_entropy_auroc: Estimate | None
    probe_gain: Estimate | None


class WithholdingMetrics(StoredModel, frozen=True):
    """What a caller receives when each segment with an unsure claim is withheld.

    Attributes:
        true_sentences_returned: Among the segments that have a true claim, and no false or unknown one.
        returned_claim_error_rate: The fraction of the returned claims that are false.
        fiction_returned_whole: Among the fiction and rewriting replies that have a span, without the exemption that
            `chat-scope` gives them in the service.
        code_returned_whole: Among the replies that have an identifier in a code block, and no false claim.
    """

    false_claims_withheld: Estimate | None
    false_claims_withheld_real: Estimate | None
    false_claims_withheld_invented: Estimate | None
    true_sentences_returned: Estimate | None
    returned_claim_error_rate: Estimate | None
    fiction_returned_whole: Estimate | None
    code_returned_whole: Estimate | None


class ClaimMetrics(StoredModel, frozen=True):
    """The ranking of spans, and the effect of the default threshold on replies.

    Attributes:
        subsets: All claims about real subjects, then those of each kind of span and each prompt style.
        cells: By "<entity type>/<kind of span>", for real subjects, where both classes have enough rows.
        policies: By what happens after a withheld segment.
    """

    subsets: dict[str, SpanRankingMetrics]
    cells: dict[str, SpanRankingMetrics]
    policies: dict[str, WithholdingMetrics]
