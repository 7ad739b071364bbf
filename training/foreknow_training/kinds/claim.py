"""The `claim` kind: whether a span of the model's own reply is true, and whether it is a claim at all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast, override

import numpy as np

from foreknow.core.features import LayerIndex
from foreknow.datafiles.questions import Question
from foreknow.probe.group import ProbeGroup
from foreknow.probe.probe import Probe
from foreknow.prompts.builder import PromptBuilder
from foreknow_training.claims.dataset import IS_CLAIM_OUTPUT, ClaimDataset, PromptQuestion, build_claim_dataset
from foreknow_training.claims.labels.review import REVIEW_FILE_NAME
from foreknow_training.claims.labels.span_label import SpanLabel
from foreknow_training.claims.probe.estimator import fit_correctness_estimator, fit_is_claim_estimator
from foreknow_training.claims.probe.evaluation import (
    ALL_REAL_SUBJECTS,
    DEFAULT_POLICY,
    compute_claim_metrics,
    compute_span_baselines,
)
from foreknow_training.claims.probe.rescoring import rescore_replies
from foreknow_training.claims.probe.thresholds import (
    configure_withholding,
    select_claim_threshold,
    select_is_claim_threshold,
)
from foreknow_training.claims.prompts import read_prompts, sort_prompts
from foreknow_training.estimators.fitted_estimator import FittedEstimator, FittedProbe, ProbeConfig
from foreknow_training.estimators.mlp import TrainingTargets
from foreknow_training.evaluation.audit import check_length
from foreknow_training.evaluation.controls import ShortcutVariables, Strata
from foreknow_training.evaluation.evaluator import Evaluator
from foreknow_training.evaluation.predictions import Predictions
from foreknow_training.extraction.engines import BatchEngine
from foreknow_training.extraction.extractor import ActivationExtractor
from foreknow_training.grading.question_files import DataFile, FileContents
from foreknow_training.kinds.base import LabelingContext, TrainingKind
from foreknow_training.metrics.diagnostics import AuditCheck
from foreknow_training.metrics.held_out import HeldOutMetrics
from foreknow_training.metrics.types import BoolArray, IndexArray
from foreknow_training.model_selection.cross_validation import CrossValidationSplits
from foreknow_training.model_selection.probe_dataset import ProbeDataset, TrainTestSplit

_BASELINE_COSTS = {
    "span_log_probability": "the reply",
    "span_max_entropy": "the reply",
    "plain_recipe": "the reply",
    "question_text": "the reply's text",
}


class ClaimTrainingKind(TrainingKind):
    """Its input rows are prompts, and its dataset is a `ClaimDataset` of the spans in the replies."""

    name = "claim"
    requires_grading = False
    has_judged_labels = True
    review_file_name = REVIEW_FILE_NAME
    class_size_hint = (
        f"Add subjects that the model knows in part, or label more spans with --judge or {REVIEW_FILE_NAME}"
    )
    primary_row_description = "led to a claim about a real subject that could be labeled true or false"
    linear_probe_token = "span_end"
    baseline_costs = _BASELINE_COSTS
    has_paired_rows = True

    class_names = ("true", "false")
    task_description = "true claims from false ones"
    accepted_term = "accepted"
    abstained_term = "unsure"
    probe_cost = "the reply"

    @override
    def read_file(self, data_file: DataFile) -> FileContents:
        prompts = read_prompts(data_file.path, data_file.extra_columns)
        return FileContents(list(map(PromptQuestion.from_prompt, prompts)))

    @override
    def merge_questions(self, question_lists: Sequence[Sequence[Question]], limit: int | None) -> list[Question]:
        prompts = (cast(PromptQuestion, question).prompt for questions in question_lists for question in questions)
        return list(map(PromptQuestion.from_prompt, sort_prompts(prompts)[:limit]))

    @override
    def augment_questions(
        self, questions: Sequence[Question], as_given: bool = False, is_default: bool = False
    ) -> list[Question]:
        return list(questions)

    @override
    def estimate_answer_tokens(self, question: Question) -> int:
        return cast(PromptQuestion, question).prompt.max_tokens * 2 // 3

    @override
    def build_dataset(self, questions: Sequence[Question], context: LabelingContext) -> ProbeDataset:
        prompts = [cast(PromptQuestion, question).prompt for question in questions]
        return build_claim_dataset(prompts, context.extractor, context.judge, context.output_directory)

    @override
    def label_extra_outputs(self, dataset: ProbeDataset) -> dict[str, ProbeDataset]:
        is_claim = cast(ClaimDataset, dataset).span_labels != SpanLabel.NOT_A_CLAIM
        return {IS_CLAIM_OUTPUT: dataset.relabel_rows(is_claim, np.zeros(len(dataset), bool))}

    @override
    def fit_estimator(
        self, splits: CrossValidationSplits, layer_indices: Sequence[LayerIndex], training_targets: TrainingTargets
    ) -> FittedEstimator:
        return fit_correctness_estimator(splits, layer_indices)

    @override
    def fit_extra_output(
        self, name: str, splits: CrossValidationSplits, config: ProbeConfig, main_probe: FittedProbe
    ) -> FittedProbe:
        policy = replace(config.calibration_policy, select_threshold=select_is_claim_threshold)
        estimator = fit_is_claim_estimator(splits, main_probe.probe.feature_spec)
        return estimator.build_probe(name, splits, replace(config, calibration_policy=policy))

    @override
    def merge_outputs(
        self, main_probe: FittedProbe, output_probes: Mapping[str, FittedProbe], splits: CrossValidationSplits
    ) -> Probe:
        probe = super().merge_outputs(main_probe, output_probes, splits)
        dataset = cast(ClaimDataset, splits.dataset)
        return configure_withholding(probe, dataset, splits.all_row_indices, main_probe, output_probes[IS_CLAIM_OUTPUT])

    @override
    def adjust_threshold(self, probe: Probe, dataset: ProbeDataset, row_indices: IndexArray) -> Probe:
        return select_claim_threshold(probe, cast(ClaimDataset, dataset), row_indices)

    @override
    def compute_inference_baselines(
        self, extractor: ActivationExtractor, dataset: ProbeDataset, sample_rows: IndexArray
    ) -> dict[str, Predictions]:
        return compute_span_baselines(cast(ClaimDataset, dataset))

    @override
    def get_shortcut_variables(self, dataset: ProbeDataset, count_tokens: Callable[[str], int]) -> ShortcutVariables:
        spans = cast(ClaimDataset, dataset).spans
        return {"length": [len(span.text) for span in spans], "position": [span.start for span in spans]}

    @override
    def build_output_group_masks(self, name: str, output_dataset: ProbeDataset) -> dict[str, BoolArray]:
        dataset = cast(ClaimDataset, output_dataset)
        invented_mask = np.array([question.invented for question in dataset.questions])
        return {
            "claims": dataset.labels,
            "false claims about invented subjects": invented_mask & (dataset.span_labels == SpanLabel.FALSE),
            "spans that are no claims": ~dataset.labels,
        }

    @override
    def compute_metrics(
        self,
        evaluator: Evaluator,
        predictions: Predictions,
        shortcut_strata: Mapping[str, Strata],
        splits: Sequence[TrainTestSplit],
    ) -> HeldOutMetrics:
        claim_metrics = compute_claim_metrics(cast(ClaimDataset, evaluator.dataset), evaluator, predictions)
        metrics = super().compute_metrics(evaluator, predictions, shortcut_strata, splits)
        return metrics.replace_fields(claims=claim_metrics)

    @override
    def audit_dataset(self, dataset: ProbeDataset) -> list[AuditCheck]:
        return [check_length(dataset, [span.text for span in cast(ClaimDataset, dataset).spans], "The span's length")]

    @override
    def rescore_rows(
        self,
        engine: BatchEngine,
        prompt_builder: PromptBuilder,
        dataset: ProbeDataset,
        probes_by_row: Mapping[int, ProbeGroup],
    ) -> dict[int, Sequence[float]]:
        return rescore_replies(
            engine, prompt_builder, cast(ClaimDataset, dataset), probes_by_row, self.int8_check_token_count
        )

    @override
    def describe_default_threshold(self, metrics: HeldOutMetrics) -> list[str]:
        if not metrics.claims:
            return []
        sentences = []
        policy = metrics.claims.policies[DEFAULT_POLICY]
        if policy.false_claims_withheld and policy.true_sentences_returned:
            sentences.append(
                f"At the default threshold, {policy.false_claims_withheld.value:.0%} of false claims are withheld, and "
                f"{policy.true_sentences_returned.value:.0%} of the sentences whose claims are all true are returned."
            )
        ranking = metrics.claims.subsets.get(ALL_REAL_SUBJECTS)
        if ranking and ranking.auroc and ranking.log_probability_auroc:
            sentences.append(
                f"Within an entity type and a kind of span, its AUROC is {ranking.auroc.value:.2f}, and that of the "
                f"span's log-probability is {ranking.log_probability_auroc.value:.2f}."
            )
        return sentences
