"""Test-set metrics of a probe and its baselines.

The names of groups, and the keys and values of `BASELINE_COSTS`, are stored in report.json and probe headers.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from textwrap import shorten

import numpy as np

from foreknow.probe.kinds.base import ProbeRole, ServingKind
from foreknow.probe.probe import Probe
from foreknow_training.datasets.augmentation import SYNTHETIC_ENTITY_STYLE
from foreknow_training.evaluation.predictions import Predictions, stack_predictions
from foreknow_training.metrics.bootstrap import (
    ECE_BIN_COUNT,
    Bootstrap,
    BootstrapSamples,
    Estimate,
    get_bin_indices,
    to_estimate,
)
from foreknow_training.metrics.diagnostics import CoverageCurves, CoveragePoint, ReliabilityBin
from foreknow_training.metrics.held_out import (
    AbstentionMetrics,
    BaselineComparison,
    BasicMetrics,
    EvaluationMethod,
    GeneralizationMetrics,
    HeldOutMetrics,
    NewSetMetrics,
    PairedComparison,
    ParaphraseMetrics,
    QuestionSetMetrics,
    SubsetMetrics,
)
from foreknow_training.metrics.types import BoolArray
from foreknow_training.model_selection.probe_dataset import MIN_ROWS_PER_CLASS, ProbeDataset

# What the model must compute for each baseline, in the order of the report.
BASELINE_COSTS = {
    "plain_recipe": "the prompt",
    "question_text": "no model",
    "layer_0": "the embeddings",
    "recognition": "the prompt",
    "statement_log_probability": "every token's logits",
    "first_token_entropy": "the prompt",
    "mean_log_probability": "the answer",
    "total_log_probability": "the answer",
    "mean_token_entropy": "the answer",
    "probe_and_log_probability": "the answer",
    "p_true": "the answer and a second pass",
    "stated_confidence": "the answer and a second one",
    "semantic_entropy": "ten answers",
}
_CURVE_BASELINES = ("plain_recipe", "mean_log_probability", "span_log_probability")
_SUBSET_BASELINES = (*_CURVE_BASELINES, "statement_log_probability", "first_token_entropy", "total_log_probability")
_NEW_SET_BASELINES = (*_SUBSET_BASELINES, "question_text")
# A smaller set can lack training rows by chance, and its AUROC is too noisy for an equal weight in the headline.
_MIN_UNSEEN_SET_ROWS = MIN_ROWS_PER_CLASS
_MAX_DESCRIPTION_LENGTH = 300
_COVERAGE_GRID = np.arange(1, 21) / 20
_MAX_REPORTED_RELATIONS = 100  # those with the most rows


class Evaluator:
    """Computes metrics on the test rows, with one set of bootstrap resamples for all probes and baselines.

    Attributes:
        test_mask: The rows that have a prediction from a probe that was not fitted on them.
        primary_mask: The primary rows among those, on which the main metrics are computed.
    """

    def __init__(
        self,
        dataset: ProbeDataset,
        test_mask: BoolArray,
        baselines: Mapping[str, Predictions],
        method: EvaluationMethod,
        serving_kind: ServingKind,
        baseline_costs: Mapping[str, str] = BASELINE_COSTS,
    ) -> None:
        """`serving_kind` supplies the confidence of a score, and whether accepting a row is correct."""
        self.dataset = dataset
        self.test_mask = test_mask
        self.primary_mask = test_mask & dataset.primary_mask
        self.baselines = baselines
        self._serving_kind = serving_kind
        self._baseline_costs = baseline_costs
        # The rows outside the test set share one placeholder subject, which no metric selects.
        self.bootstrap = Bootstrap(np.where(test_mask, dataset.subject_hashes, 0))
        self._method = method
        self._set_masks = self._split_by_set(self.primary_mask)
        # Cross-fitting and calibration use every row, and an evaluation on new data fits on none.
        training_mask = ~test_mask if method == "split" else np.full(len(dataset), method != "new data")
        self._training_sets = set(dataset.set_names[training_mask & dataset.original_mask].tolist())

    def add_training_sets(self, probes: Iterable[Probe]) -> None:
        """Record the sets that the existing `probes` were trained on, so that no set of those names is unseen."""
        for probe in probes:
            stored_metrics = probe.header.held_out
            self._training_sets.update(stored_metrics.get("training_sets", stored_metrics.get("sets", ())))

    def describe_test_rows(self, dataset_name: str) -> str:
        """Name the distribution of the test rows, which is that of `dataset_name` only if they cover its sets."""
        original_mask = self.dataset.original_mask
        test_sets = self._split_by_set(original_mask & self.test_mask)
        if self._training_sets == test_sets.keys():
            return f"the held-out subjects of {dataset_name}"
        row_counts = ", ".join(f"{mask.sum()} {name}" for name, mask in test_sets.items())
        return f"this mix of held-out rows: {shorten(row_counts, _MAX_DESCRIPTION_LENGTH)}"

    def compute_metrics(self, predictions: Predictions) -> HeldOutMetrics:
        """Compute the metrics that all probe kinds have."""
        labels, bootstrap = self.dataset.labels, self.bootstrap
        baselines = dict(self.baselines)
        if log_probability := baselines.get("mean_log_probability"):
            baselines["probe_and_log_probability"] = stack_predictions(self.dataset, [predictions, log_probability])
        left_out_scores = predictions.left_out_scores
        left_out_mask = ~np.isnan(left_out_scores)
        set_metrics, left_out_eces = {}, []
        for name, mask in self._set_masks.items():
            left_out_ece = bootstrap.compute_ece(left_out_scores, labels, mask & left_out_mask)
            left_out_eces.append(left_out_ece)
            set_metrics[name] = QuestionSetMetrics(
                **dict(self._compute_basic_metrics(predictions, mask)),
                left_out_auroc=to_estimate(bootstrap.compute_auroc(left_out_scores, labels, mask & left_out_mask)),
                left_out_ece=to_estimate(left_out_ece),
                other_sets_auroc=to_estimate(self.compute_auroc(predictions, self.primary_mask & ~mask)),
                baseline_aurocs=self._compute_baseline_aurocs(mask),
            )
        return HeldOutMetrics(
            method=self._method,
            **dict(self._compute_basic_metrics(predictions, self.primary_mask)),
            within_relation_auroc=self._estimate_within_relation_auroc(predictions),
            left_out_sets_auroc=self._estimate_left_out_sets_auroc(predictions, left_out_mask),
            left_out_sets_ece=to_estimate(bootstrap.compute_macro_average(left_out_eces)),
            baselines={
                name: self._compare_with_baseline(name, baselines[name], predictions)
                for name in self._baseline_costs
                if name in baselines and baselines[name].scored_mask.any()
            },
            sets=set_metrics,
            unanswerable=self._compute_unanswerable_metrics(predictions),
            paraphrases=self._compute_paraphrase_metrics(predictions),
            training_sets=sorted(self._training_sets),
            generalization=self._compute_generalization(predictions),
        )

    def compute_new_set_metrics(
        self, predictions: Predictions, set_names: Sequence[str], uses_left_out_scores: bool
    ) -> NewSetMetrics:
        """Compute the metrics on the sets `set_names`, from the leave-one-set-out fits if `uses_left_out_scores`."""
        labels, bootstrap = self.dataset.labels, self.bootstrap
        baselines = {name: self.baselines[name] for name in _NEW_SET_BASELINES if name in self.baselines}
        if uses_left_out_scores:
            predictions = _select_left_out_predictions(predictions)
            baselines = {name: _select_left_out_predictions(baseline) for name, baseline in baselines.items()}
        set_masks = [self._set_masks[name] & predictions.scored_mask for name in set_names]

        def compute_mean_auroc(series: Predictions, scored_mask: BoolArray) -> BootstrapSamples:
            set_aurocs = [self.compute_auroc(series, set_mask & scored_mask) for set_mask in set_masks]
            return bootstrap.compute_macro_average(set_aurocs)

        comparisons = {}
        for name, baseline in baselines.items():
            baseline_auroc = compute_mean_auroc(baseline, baseline.scored_mask)
            gain = compute_mean_auroc(predictions, baseline.scored_mask) - baseline_auroc
            comparisons[name] = PairedComparison(auroc=to_estimate(baseline_auroc), probe_gain=to_estimate(gain))
        mask = np.logical_or.reduce(set_masks)
        mean_auroc = to_estimate(compute_mean_auroc(predictions, mask))
        set_eces = [bootstrap.compute_ece(predictions.scores, labels, set_mask) for set_mask in set_masks]
        correct_mask = self._serving_kind.is_prediction_correct(predictions.scores, labels)
        return NewSetMetrics(
            **dict(self._compute_basic_metrics(predictions, mask).replace_fields(auroc=mean_auroc)),
            mean_ece=to_estimate(bootstrap.compute_macro_average(set_eces)),
            recall=to_estimate(bootstrap.compute_mean(predictions.accepted_mask, mask & correct_mask)),
            baselines=comparisons,
        )

    def compute_relation_metrics(self, predictions: Predictions) -> dict[str, SubsetMetrics]:
        """Compute the metrics of each of the `_MAX_REPORTED_RELATIONS` largest relations."""
        relations = self.dataset.relations
        relation_names, row_counts = np.unique(relations[self.primary_mask & (relations != "")], return_counts=True)
        reported_relations = sorted(relation_names[np.argsort(-row_counts)[:_MAX_REPORTED_RELATIONS]].tolist())
        return {
            name: self.compute_subset_metrics(predictions, self.primary_mask & (relations == name))
            for name in reported_relations
        }

    def compute_coverage_curves(self, predictions: Predictions) -> CoverageCurves:
        """Compute accuracy against coverage for the probe and the main baselines."""
        plotted = {"probe": predictions}
        plotted |= {name: self.baselines[name] for name in _CURVE_BASELINES if name in self.baselines}
        return {name: self._compute_coverage_curve(series) for name, series in plotted.items()}

    def compute_reliability_bins(self, predictions: Predictions) -> list[ReliabilityBin]:
        """Compute the mean score and the positive rate of each non-empty calibration bin."""
        bin_indices = get_bin_indices(np.nan_to_num(predictions.scores))
        bin_masks = [self.primary_mask & (bin_indices == index) for index in range(ECE_BIN_COUNT)]
        return [
            ReliabilityBin(
                row_count=int(mask.sum()),
                mean_score=round(float(predictions.scores[mask].mean()), 4),
                positive_rate=to_estimate(self.bootstrap.compute_mean(self.dataset.labels, mask)),
            )
            for mask in bin_masks
            if mask.any()
        ]

    def compute_subset_metrics(self, predictions: Predictions, mask: BoolArray) -> SubsetMetrics:
        """Compute the basic metrics, and the AUROCs of the main baselines, on the rows in `mask`."""
        basic_metrics = self._compute_basic_metrics(predictions, mask)
        return SubsetMetrics(**dict(basic_metrics), baseline_aurocs=self._compute_baseline_aurocs(mask))

    def compute_auroc(self, predictions: Predictions, mask: BoolArray) -> BootstrapSamples:
        """Compute the AUROC on those rows in `mask` that have a score."""
        return self.bootstrap.compute_auroc(predictions.scores, self.dataset.labels, mask & predictions.scored_mask)

    def _compute_generalization(self, predictions: Predictions) -> GeneralizationMetrics | None:
        """Measure the unseen sets or else, for a gating probe, the left-out sets. None if neither has an AUROC."""
        unseen_sets = [
            name
            for name, mask in self._set_masks.items()
            if name not in self._training_sets and mask.sum() >= _MIN_UNSEEN_SET_ROWS
        ]
        if unseen_sets and (metrics := self.compute_new_set_metrics(predictions, unseen_sets, False)).auroc:
            return GeneralizationMetrics(**dict(metrics), method="unseen", set_names=unseen_sets)
        if self._serving_kind.role is not ProbeRole.PRIMARY:
            return None
        left_out_sets = list(self._split_by_set(self.primary_mask & ~np.isnan(predictions.left_out_scores)))
        if left_out_sets and (metrics := self.compute_new_set_metrics(predictions, left_out_sets, True)).auroc:
            return GeneralizationMetrics(**dict(metrics), method="left-out", set_names=left_out_sets)
        return None

    def _split_by_set(self, mask: BoolArray) -> dict[str, BoolArray]:
        set_names = self.dataset.set_names
        return {name: mask & (set_names == name) for name in sorted(set(set_names[mask].tolist()))}

    def _compute_basic_metrics(self, predictions: Predictions, mask: BoolArray) -> BasicMetrics:
        labels, bootstrap = self.dataset.labels, self.bootstrap
        error_mask = ~self._serving_kind.is_prediction_correct(predictions.scores, labels)
        return BasicMetrics(
            row_count=int(mask.sum()),
            subject_count=len(set(self.dataset.subject_hashes[mask])),
            positive_rate=to_estimate(bootstrap.compute_mean(labels, mask)),
            auroc=to_estimate(self.compute_auroc(predictions, mask)),
            ece=to_estimate(bootstrap.compute_ece(predictions.scores, labels, mask)),
            coverage=to_estimate(bootstrap.compute_mean(predictions.accepted_mask, mask)),
            error_rate=to_estimate(bootstrap.compute_mean(error_mask, mask & predictions.accepted_mask)),
        )

    def _estimate_within_relation_auroc(self, predictions: Predictions) -> Estimate | None:
        relations = self.dataset.relations
        mask = self.primary_mask & predictions.scored_mask & (relations != "")
        return to_estimate(self.bootstrap.compute_auroc(predictions.scores, self.dataset.labels, mask, relations))

    def _estimate_left_out_sets_auroc(self, predictions: Predictions, left_out_mask: BoolArray) -> Estimate | None:
        """Average the leave-one-set-out AUROCs of the sets, on the rows in `left_out_mask`."""
        left_out_mask = left_out_mask & ~np.isnan(predictions.left_out_scores)
        set_aurocs = [
            self.bootstrap.compute_auroc(predictions.left_out_scores, self.dataset.labels, set_mask & left_out_mask)
            for set_mask in self._set_masks.values()
        ]
        return to_estimate(self.bootstrap.compute_macro_average(set_aurocs))

    def _compare_with_baseline(self, name: str, baseline: Predictions, predictions: Predictions) -> BaselineComparison:
        """Compute a baseline's metrics, and the probe's gain over it on the rows that the baseline scored."""
        mask = self.primary_mask & baseline.scored_mask
        baseline_auroc = self.compute_auroc(baseline, mask)
        gain = self.compute_auroc(predictions, mask) - baseline_auroc
        return BaselineComparison(
            cost=self._baseline_costs[name],
            extra_tokens=round(baseline.extra_tokens, 1),
            row_count=int(mask.sum()),
            auroc=to_estimate(baseline_auroc),
            within_relation_auroc=self._estimate_within_relation_auroc(baseline),
            left_out_sets_auroc=self._estimate_left_out_sets_auroc(baseline, ~np.isnan(predictions.left_out_scores)),
            probe_gain=to_estimate(gain),
            ranking_error_reduction=to_estimate(gain / np.where(baseline_auroc < 1, 1 - baseline_auroc, np.nan)),
        )

    def _compute_baseline_aurocs(self, mask: BoolArray) -> dict[str, Estimate | None]:
        return {
            name: to_estimate(self.compute_auroc(self.baselines[name], mask))
            for name in _SUBSET_BASELINES
            if name in self.baselines
        }

    def _compute_unanswerable_metrics(self, predictions: Predictions) -> dict[str, AbstentionMetrics]:
        """Compute the abstention rate on invented subjects, and on each set of unknowable rows.

        Of the unknowable rows that augmentation added, only those in unseen wordings count.
        """
        dataset, compute_mean = self.dataset, self.bootstrap.compute_mean
        unanswerable_mask = self.test_mask & ~dataset.answerable_mask & ~dataset.excluded_mask
        input_unknowable_mask = dataset.original_mask & np.array([row.is_unknowable for row in dataset.questions])
        added_unknowable_mask = (dataset.styles == "unknowable") & dataset.unseen_wording_mask
        unknowable_mask = unanswerable_mask & (input_unknowable_mask | added_unknowable_mask)
        invented_mask = unanswerable_mask & ~unknowable_mask & np.isin(dataset.styles, ("", SYNTHETIC_ENTITY_STYLE))
        group_masks = {"invented subjects": invented_mask} | self._split_by_set(unknowable_mask)
        baseline = self.baselines.get("plain_recipe")
        return {
            name: AbstentionMetrics(
                row_count=int(mask.sum()),
                abstention_rate=to_estimate(compute_mean(~predictions.accepted_mask, mask)),
                linear_probe_abstention_rate=(
                    to_estimate(compute_mean(~baseline.accepted_mask, mask)) if baseline else None
                ),
            )
            for name, mask in group_masks.items()
            if mask.any()
        }

    def _compute_paraphrase_metrics(self, predictions: Predictions) -> dict[str, ParaphraseMetrics]:
        """Compute the AUROC of each paraphrase style, and how often paraphrasing changes the decision or the label."""
        dataset, original_indices = self.dataset, self.dataset.original_indices
        paraphrase_mask = original_indices != np.arange(len(dataset))
        eligible_mask = self.test_mask & dataset.answerable_mask & ~dataset.excluded_mask
        eligible_mask &= dataset.original_mask | paraphrase_mask
        styles = sorted(set(dataset.styles[eligible_mask].tolist()) - {""})
        group_masks = {
            style: eligible_mask & (dataset.styles == style) & ~dataset.unseen_wording_mask for style in styles
        }
        group_masks["never_trained_on"] = eligible_mask & dataset.unseen_wording_mask
        decision_changed_mask = predictions.accepted_mask != predictions.accepted_mask[original_indices]
        label_changed_mask = dataset.labels != dataset.labels[original_indices]
        metrics = {}
        for name, mask in group_masks.items():
            if not mask.any():
                continue
            augmented_mask = mask & ~dataset.original_mask
            metrics[name] = ParaphraseMetrics(
                row_count=int(mask.sum()),
                auroc=to_estimate(self.compute_auroc(predictions, mask)),
                baseline_aurocs=self._compute_baseline_aurocs(mask),
                decision_change_rate=to_estimate(self.bootstrap.compute_mean(decision_changed_mask, augmented_mask)),
                label_change_rate=to_estimate(self.bootstrap.compute_mean(label_changed_mask, augmented_mask)),
            )
        return metrics

    def _compute_coverage_curve(self, predictions: Predictions) -> list[CoveragePoint]:
        """Compute (coverage, accuracy) points, accepting rows in order of descending confidence."""
        scores = predictions.scores[self.primary_mask]
        order = np.argsort(-self._serving_kind.compute_confidence(scores), kind="stable")
        correct_mask = self._serving_kind.is_prediction_correct(scores, self.dataset.labels[self.primary_mask])[order]
        accepted_counts = np.ceil(_COVERAGE_GRID * len(scores)).astype(int)
        accuracies = correct_mask.cumsum()[accepted_counts - 1] / accepted_counts
        return list(map(CoveragePoint, _COVERAGE_GRID.tolist(), accuracies.round(4).tolist(), strict=True))


def _select_left_out_predictions(predictions: Predictions) -> Predictions:
    """Return `predictions` with the scores and decisions of the leave-one-set-out fits as the main ones."""
    return replace(predictions, scores=predictions.left_out_scores, accepted_mask=predictions.left_out_accepted_mask)
