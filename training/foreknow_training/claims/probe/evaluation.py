"""Computes the test-set metrics that only a `claim` probe has."""

import numpy as np

from foreknow.claims.spans import SPAN_KINDS
from foreknow_training.claims.dataset import MIN_KIND_ROWS_PER_CLASS, ClaimDataset
from foreknow_training.claims.probe.withholding import WithholdingSimulator
from foreknow_training.evaluation.evaluator import Evaluator
from foreknow_training.evaluation.predictions import Predictions
from foreknow_training.metrics.bootstrap import Bootstrap, BootstrapSamples, Estimate, to_estimate
from foreknow_training.metrics.claim_metrics import ClaimMetrics, SpanRankingMetrics, WithholdingMetrics
from foreknow_training.metrics.types import BoolArray, ScoreArray

# These are keys in report.json.
ALL_REAL_SUBJECTS = "real subjects"
DEFAULT_POLICY = "drop the sentence"

_MIN_CELL_ROWS_PER_CLASS = 10


def compute_span_baselines(dataset: ClaimDataset) -> dict[str, Predictions]:
    return {
        "span_log_probability": Predictions.from_scores(dataset.load_statistic("logprob")),
        "span_max_entropy": Predictions.from_scores(-dataset.load_statistic("max_entropy")),
    }


def compute_claim_metrics(dataset: ClaimDataset, evaluator: Evaluator, predictions: Predictions) -> ClaimMetrics:
    """Compute the AUROCs within entity types and kinds of span, and the effect of withholding."""
    baselines = compute_span_baselines(dataset)

    def compute_ranking_metrics(mask: BoolArray) -> SpanRankingMetrics:
        def compute_auroc(scores: ScoreArray) -> BootstrapSamples:
            scored_mask = mask & ~np.isnan(scores)
            return evaluator.bootstrap.compute_auroc(scores, dataset.labels, scored_mask, dataset.relations)

        auroc = compute_auroc(predictions.scores)
        log_probability_auroc = compute_auroc(baselines["span_log_probability"].scores)
        return SpanRankingMetrics(
            row_count=int(mask.sum()),
            true_rows=int(dataset.labels[mask].sum()),
            auroc=to_estimate(auroc),
            pooled_auroc=to_estimate(evaluator.compute_auroc(predictions, mask)),
            left_out_auroc=to_estimate(compute_auroc(predictions.left_out_scores)),
            log_probability_auroc=to_estimate(log_probability_auroc),
            max_entropy_auroc=to_estimate(compute_auroc(baselines["span_max_entropy"].scores)),
            probe_gain=to_estimate(auroc - log_probability_auroc),
        )

    def measure_subsets(masks: dict[str, BoolArray], min_class_size: int) -> dict[str, SpanRankingMetrics]:
        return {
            name: compute_ranking_metrics(mask)
            for name, mask in masks.items()
            if np.bincount(dataset.labels[mask], minlength=2).min() >= min_class_size
        }

    real_mask = evaluator.primary_mask
    cell_names = sorted(set(dataset.relations[real_mask].tolist()))
    return ClaimMetrics(
        subsets=measure_subsets(_build_subset_masks(dataset, evaluator), MIN_KIND_ROWS_PER_CLASS),
        cells=measure_subsets(
            {name: real_mask & (dataset.relations == name) for name in cell_names}, _MIN_CELL_ROWS_PER_CLASS
        ),
        policies=_compare_policies(dataset, evaluator.bootstrap, evaluator.test_mask, predictions),
    )


def _build_subset_masks(dataset: ClaimDataset, evaluator: Evaluator) -> dict[str, BoolArray]:
    real_mask = evaluator.primary_mask
    styles = np.array([reply.prompt.style for reply in dataset.replies])[dataset.reply_indices]
    sampled_mask = np.array([reply.prompt.temperature > 0 for reply in dataset.replies])[dataset.reply_indices]
    invented_mask = evaluator.test_mask & dataset.original_mask & ~dataset.answerable_mask
    return {
        ALL_REAL_SUBJECTS: real_mask,
        "true claims against invented subjects": np.where(dataset.labels, real_mask, invented_mask),
        **{f"kind: {kind}": real_mask & (dataset.span_kinds == kind) for kind in SPAN_KINDS},
        **{f"style: {style}": real_mask & (styles == style) for style in sorted(set(styles.tolist()))},
        "sampled": real_mask & sampled_mask,
    }


def _compare_policies(
    dataset: ClaimDataset, bootstrap: Bootstrap, mask: BoolArray, predictions: Predictions
) -> dict[str, WithholdingMetrics]:
    """Measure dropping a withheld segment against stopping at it, also where both return as many false claims."""
    simulator = WithholdingSimulator(dataset)
    false_mask = simulator.false_claim_mask & mask
    has_claims = np.array([reply.prompt.has_claims for reply in dataset.replies])[dataset.reply_indices]
    has_code = np.isin(dataset.reply_indices, dataset.reply_indices[dataset.load_statistic("is_code") > 0])
    # Each row's threshold is that of its fold, so the decisions stand in for the scores.
    decisions = simulator.compute_segment_scores(predictions.accepted_mask.astype(float), ~mask)

    def estimate_rate(values: BoolArray, row_mask: BoolArray) -> Estimate | None:
        return to_estimate(bootstrap.compute_mean(values, row_mask & mask))

    def measure_policy(returned_mask: BoolArray, whole_reply_mask: BoolArray) -> WithholdingMetrics:
        return WithholdingMetrics(
            false_claims_withheld=estimate_rate(~returned_mask, false_mask),
            false_claims_withheld_real=estimate_rate(~returned_mask, false_mask & dataset.answerable_mask),
            false_claims_withheld_invented=estimate_rate(~returned_mask, false_mask & ~dataset.answerable_mask),
            true_sentences_returned=estimate_rate(returned_mask, simulator.true_sentence_mask),
            returned_claim_error_rate=estimate_rate(false_mask, returned_mask & ~dataset.excluded_mask),
            fiction_returned_whole=estimate_rate(whole_reply_mask, simulator.correct_reply_mask & ~has_claims),
            code_returned_whole=estimate_rate(whole_reply_mask, simulator.correct_reply_mask & has_code),
        )

    policies = {
        DEFAULT_POLICY: measure_policy(decisions.if_continuing > 0, decisions.whole_reply > 0),
        "stop at the sentence": measure_policy(decisions.if_stopping > 0, decisions.whole_reply > 0),
    }
    if leak_count := int((decisions.if_continuing[false_mask] > 0).sum()):
        scores = simulator.compute_segment_scores(predictions.scores, predictions.exempt_mask)
        matched_threshold = np.sort(scores.if_stopping[false_mask])[-leak_count]
        policies["stop, with as many false claims returned"] = measure_policy(
            scores.if_stopping >= matched_threshold, scores.whole_reply >= matched_threshold
        )
    return policies
