"""The `scope` and `chat-scope` kinds: whether a text, or a conversation, is a request for a fact."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import override

import numpy as np

from foreknow.core.features import LayerIndex
from foreknow.core.prompt import EncodedPrompt
from foreknow.datafiles.questions import Question, parse_boolean_cell, parse_question
from foreknow.errors import DataError
from foreknow.prompts.builder import PromptBuilder
from foreknow_training.chat_scope import outputs
from foreknow_training.chat_scope.features import encode_requests, extract_requests
from foreknow_training.chat_scope.requests import SMALL_TALK_COLUMN, read_requests
from foreknow_training.datasets.augmentation import AugmentedDataset
from foreknow_training.estimators.calibration import MIN_THRESHOLD, CalibrationPolicy
from foreknow_training.estimators.fitted_estimator import FittedEstimator, FittedProbe, ProbeConfig
from foreknow_training.estimators.fitting import (
    EARLY_EXIT_DEPTHS,
    SMALL_HIDDEN_UNITS,
    DepthFractions,
    build_feature_spec,
    fit_network,
)
from foreknow_training.estimators.mlp import TrainingTargets
from foreknow_training.evaluation.controls import Strata
from foreknow_training.evaluation.evaluator import Evaluator
from foreknow_training.evaluation.predictions import FittedBaselines, Predictions
from foreknow_training.grading.question_files import IN_SCOPE_COLUMN, DataFile, FileContents, read_question_records
from foreknow_training.kinds.base import LabelingContext, TrainingKind
from foreknow_training.metrics.bootstrap import to_estimate
from foreknow_training.metrics.held_out import HeldOutMetrics
from foreknow_training.metrics.types import BoolArray, ScoreArray
from foreknow_training.model_selection.cross_validation import CrossValidationSplits
from foreknow_training.model_selection.familiarity import KnowledgeCutoff
from foreknow_training.model_selection.probe_dataset import ProbeDataset, TrainTestSplit

# A false negative is a factual request that bypasses the gate.
_MAX_FALSE_NEGATIVE_RATE = 0.001

_CLASS_NAMES_BY_OUTPUT = {
    "unknown_subject": ("unknown subject", "known subject"),
    "fiction": ("fiction", "nonfiction"),
    SMALL_TALK_COLUMN: ("small talk", "request"),
}
_CHAT_DEPTHS: DepthFractions = {"prompt_end": (1 / 2, 2 / 3), "question_mean": (1 / 2,)}


class ScopeTrainingKind(TrainingKind):
    """Takes its labels from the `in_scope` column."""

    name = "scope"
    stored_depths = EARLY_EXIT_DEPTHS
    stores_first_token = False
    requires_grading = False

    class_names = ("in scope", "out of scope")
    task_description = "requests for facts from other texts"
    accepted_term = "kept in scope"

    @override
    def read_file(self, data_file: DataFile) -> FileContents:
        if data_file.is_famous_facts or data_file.is_hub_dataset:
            questions = super().read_file(data_file).questions
        else:
            questions = _read_labeled_texts(data_file)
        # Every factual question is in scope, whatever its answer, unless it is labeled otherwise.
        return FileContents(
            [
                replace(row, answers=(), invented=False, is_unknowable=False, correct=row.correct is not False)
                for row in questions
            ]
        )

    @override
    def add_augmented_rows(self, dataset: AugmentedDataset) -> None:
        candidates = (replace(row, is_unknowable=False, correct=True) for row in dataset.iter_unknowable_questions())
        dataset.add_rows(candidates, dataset.max_added_rows)

    @override
    def select_threshold(self, confidences: ScoreArray, correct_mask: BoolArray) -> float | None:
        quantile = np.quantile(confidences[correct_mask], _MAX_FALSE_NEGATIVE_RATE, method="lower")
        return min(MIN_THRESHOLD, float(quantile))

    @override
    def fit_estimator(
        self, splits: CrossValidationSplits, layer_indices: Sequence[LayerIndex], training_targets: TrainingTargets
    ) -> FittedEstimator:
        feature_spec = build_feature_spec(layer_indices, EARLY_EXIT_DEPTHS)
        return fit_network(splits, feature_spec, training_targets, SMALL_HIDDEN_UNITS)

    @override
    def build_group_masks(self, dataset: ProbeDataset) -> dict[str, BoolArray]:
        return {
            "requests for facts": dataset.primary_mask & dataset.labels,
            "other texts": dataset.primary_mask & ~dataset.labels,
        }


class ChatScopeTrainingKind(TrainingKind):
    """Reads each request inside an application's wrapper. Each output has a label column of the same name."""

    name = "chat-scope"
    stored_depths = _CHAT_DEPTHS
    stores_first_token = False
    requires_grading = False
    class_size_hint = "Add rows with a 'one_fact' column, or add --data chat-scope"

    class_names = ("one fact", "other request")
    task_description = "requests for one fact from other requests"
    accepted_term = "gated as one fact"

    @override
    def read_file(self, data_file: DataFile) -> FileContents:
        return FileContents(read_requests(data_file))

    @override
    def add_augmented_rows(self, dataset: AugmentedDataset) -> None:
        """Add none: the wrappers vary the rows."""

    @override
    def build_dataset(self, questions: Sequence[Question], context: LabelingContext) -> ProbeDataset:
        return extract_requests(context.extractor, questions)

    @override
    def label_extra_outputs(self, dataset: ProbeDataset) -> dict[str, ProbeDataset]:
        """Omit `small_talk`, the last output, if `dataset` has no positive row for it."""
        datasets = {name: outputs.label_output(dataset, name) for name in _CLASS_NAMES_BY_OUTPUT}
        if not datasets[SMALL_TALK_COLUMN].labels.any():
            del datasets[SMALL_TALK_COLUMN]
        return datasets

    @override
    def select_threshold(self, confidences: ScoreArray, correct_mask: BoolArray) -> float | None:
        return outputs.find_threshold(confidences, correct_mask)

    @override
    def fit_estimator(
        self, splits: CrossValidationSplits, layer_indices: Sequence[LayerIndex], training_targets: TrainingTargets
    ) -> FittedEstimator:
        feature_spec = build_feature_spec(layer_indices, _CHAT_DEPTHS)
        return fit_network(splits, feature_spec, training_targets, SMALL_HIDDEN_UNITS)

    @override
    def fit_extra_output(
        self, name: str, splits: CrossValidationSplits, config: ProbeConfig, main_probe: FittedProbe
    ) -> FittedProbe:
        if name == SMALL_TALK_COLUMN:
            find_threshold = partial(
                outputs.find_threshold, max_false_positive_rate=outputs.MAX_SMALL_TALK_FALSE_POSITIVE_RATE
            )
            config = replace(
                config, calibration_policy=CalibrationPolicy(main_probe.probe.serving_kind, find_threshold)
            )
        return super().fit_extra_output(name, splits, config, main_probe)

    @override
    def fit_extra_baselines(
        self,
        graded_dataset: ProbeDataset,
        cutoff: KnowledgeCutoff | None,
        config: ProbeConfig,
        splits: Sequence[TrainTestSplit],
    ) -> dict[str, Predictions]:
        """Fit the usual baselines on the labels of each extra output, and name them "<output>/<baseline>"."""
        predictions: dict[str, Predictions] = {}
        for output_name, dataset in self.label_extra_outputs(graded_dataset).items():
            hint = f"Add rows with the column {output_name!r}, or add --data chat-scope"
            dataset.validate_class_sizes(False, _CLASS_NAMES_BY_OUTPUT[output_name], hint)
            baselines = FittedBaselines(dataset, config)
            for train_rows, test_rows in splits:
                inner_splits = CrossValidationSplits(dataset, train_rows, leave_sets_out=False)
                baselines.fit_split(inner_splits, test_rows, f"{output_name}:")
            predictions |= {f"{output_name}/{name}": scores for name, scores in baselines.predictions.items()}
        return predictions

    @override
    def build_group_masks(self, dataset: ProbeDataset) -> dict[str, BoolArray]:
        return outputs.build_wrapper_masks(dataset, self.class_names)

    @override
    def build_output_group_masks(self, name: str, output_dataset: ProbeDataset) -> dict[str, BoolArray]:
        wrapper_masks = outputs.build_wrapper_masks(output_dataset, _CLASS_NAMES_BY_OUTPUT[name])
        return wrapper_masks | outputs.build_set_masks(output_dataset)

    @override
    def compute_metrics(
        self,
        evaluator: Evaluator,
        predictions: Predictions,
        shortcut_strata: Mapping[str, Strata],
        splits: Sequence[TrainTestSplit],
    ) -> HeldOutMetrics:
        """Add the AUROCs of any baselines from `fit_extra_baselines` to the metrics of the extra outputs."""
        metrics = super().compute_metrics(evaluator, predictions, shortcut_strata, splits)
        output_metrics = {}
        output_datasets = self.label_extra_outputs(evaluator.dataset)
        for output_name in metrics.extra_outputs:
            dataset = output_datasets[output_name]
            output_evaluator = self.create_evaluator(dataset, evaluator.test_mask, {}, metrics.method)
            aurocs = {
                name: to_estimate(output_evaluator.compute_auroc(baseline, output_evaluator.primary_mask))
                for name in self.baseline_costs
                if (baseline := evaluator.baselines.get(f"{output_name}/{name}"))
            }
            output_metrics[output_name] = metrics.extra_outputs[output_name].replace_fields(baseline_aurocs=aurocs)
        return metrics.replace_fields(extra_outputs=output_metrics)

    @override
    def encode_rows(self, prompt_builder: PromptBuilder, questions: Sequence[Question]) -> list[EncodedPrompt]:
        return encode_requests(prompt_builder, questions)


def _read_labeled_texts(data_file: DataFile) -> list[Question]:
    """Read texts with `in_scope` as their label. Either every record has that column or none does."""
    records = read_question_records(data_file)
    labels = [parse_boolean_cell(record, IN_SCOPE_COLUMN) for record in records]
    if None in labels and any(label is not None for label in labels):
        raise DataError(f"{records[labels.index(None)].location}: {IN_SCOPE_COLUMN!r} is missing or empty")
    return [
        replace(parse_question(record, data_file.path.stem, extra_columns=data_file.extra_columns), correct=label)
        for record, label in zip(records, labels, strict=True)
    ]
