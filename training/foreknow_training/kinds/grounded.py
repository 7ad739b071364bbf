"""The `grounded` kind: whether a passage answers a question, and whether it supports a given answer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast, override

import numpy as np

from foreknow.backends.batch import IndexedOutput
from foreknow.core.features import LayerIndex, TokenPosition
from foreknow.core.prompt import EncodedPrompt
from foreknow.core.request import EngineRequest
from foreknow.datafiles.questions import Question
from foreknow.errors import DataError
from foreknow.probe.probe import DenseLayer
from foreknow.prompts.builder import PromptBuilder
from foreknow.prompts.passage_prompts import PASSAGE_PROMPT
from foreknow_training.datasets.augmentation import AugmentedDataset
from foreknow_training.estimators.calibration import find_default_threshold
from foreknow_training.estimators.fitted_estimator import FittedEstimator, FittedProbe, ProbeConfig
from foreknow_training.estimators.fitting import build_feature_spec, build_training_targets, compute_linear_logits
from foreknow_training.estimators.logistic_regression import fit_logistic_regressions
from foreknow_training.estimators.mlp import TrainingTargets
from foreknow_training.estimators.pca import PCAProjection
from foreknow_training.evaluation.predictions import Predictions, compute_logprob_baselines
from foreknow_training.extraction.engines import BatchEngine
from foreknow_training.extraction.extractor import ActivationExtractor
from foreknow_training.extraction.loop_passes import list_layer_indices
from foreknow_training.grading.question_files import DataFile, FileContents
from foreknow_training.kinds.base import LabelingContext, TrainingKind
from foreknow_training.metrics.types import BoolArray, IndexArray, ScoreArray
from foreknow_training.model_selection.cross_validation import CrossValidationSplits
from foreknow_training.model_selection.probe_dataset import MIN_ROWS_PER_CLASS, ProbeDataset
from foreknow_training.passages import features
from foreknow_training.passages.rows import PassageQuestion, read_passage_questions

_L2_PENALTY = 1500
_DEPTHS: dict[TokenPosition, tuple[float, ...]] = {
    "prompt_end": (0.58, 0.67, 0.75),
    "question_mean": (0.5, 0.58, 0.67),
}
_MIN_THRESHOLD = 0.4
_MAX_ERROR_RATE = 1 / 4
_MIN_TEXT_THRESHOLD = 0.3
_MIN_YES_NO_ACCEPTED_ROWS = 15  # An output at chance gets a few rows right by luck.
_MAX_YES_NO_ERROR_RATE = 0.15


class GroundedTrainingKind(TrainingKind):
    """Contrasts passages that answer a question with those that don't.

    The output `is_supported` is fitted on further rows: the model's own graded answers, and the data's labeled
    sentences. The output `is_yes` is fitted on the rows whose reference is "yes" or "no".
    """

    name = "grounded"
    prompt = PASSAGE_PROMPT
    stored_depths = _DEPTHS
    uses_samples = False

    class_names = ("answerable", "unanswerable")
    task_description = "passages that answer the question from those that don't"
    accepted_term = "answered"

    @override
    def read_file(self, data_file: DataFile) -> FileContents:
        if data_file.is_famous_facts:
            raise DataError(f"{data_file.name} has no passages, which --kind grounded needs")
        return FileContents(read_passage_questions(data_file))

    @override
    def add_augmented_rows(self, dataset: AugmentedDataset) -> None:
        """Add nothing: the generated rows have no passages."""

    @override
    def encode_rows(self, prompt_builder: PromptBuilder, questions: Sequence[Question]) -> list[EncodedPrompt]:
        return [features.encode_row(prompt_builder, cast(PassageQuestion, question)) for question in questions]

    @override
    def run_requests(self, engine: BatchEngine, requests: Sequence[EngineRequest]) -> Iterator[IndexedOutput]:
        passages = [request.prompt.token_ids[: request.prompt.question_span.start] for request in requests]
        for indices in features.batch_by_passage(engine, map(tuple, passages)):
            for position, output in features.run_passage_requests(engine, [requests[index] for index in indices]):
                yield indices[position], output

    @override
    def build_dataset(self, questions: Sequence[Question], context: LabelingContext) -> ProbeDataset:
        rows = cast(Sequence[PassageQuestion], questions)
        answers = features.extract_passage_rows(context.extractor, rows)
        graded = context.grade_questions(rows)
        grades = dict(zip((question.text for question in graded.questions), graded.labels.tolist(), strict=True))
        checks = [
            check
            for row, answer in zip(rows, answers, strict=True)
            if row.text in grades
            for check in row.iterate_checks(answer, grades[row.text])
        ]
        all_rows = [*rows, *checks]
        labels = [row.is_answerable for row in all_rows]
        keys = map(features.get_row_key, all_rows)
        dataset = ProbeDataset.from_labels(all_rows, labels, graded.store, keys, graded.dtype)
        return replace(dataset, excluded_mask=np.arange(len(all_rows)) >= len(rows))

    @override
    def label_extra_outputs(self, dataset: ProbeDataset) -> dict[str, ProbeDataset]:
        """Return the outputs up to the first for which the data has too few rows."""
        rows = cast(Sequence[PassageQuestion], dataset.questions)
        labels_by_output = {
            "is_supported": [row.correct if row.checked_text else None for row in rows],
            "is_yes": [row.yes_no_answer for row in rows],
        }
        datasets = {}
        for name, labels in labels_by_output.items():
            if min(labels.count(True), labels.count(False)) < MIN_ROWS_PER_CLASS:
                break
            excluded_mask = np.array([label is None for label in labels])
            datasets[name] = dataset.relabel_rows(np.array(list(map(bool, labels))), excluded_mask)
        return datasets

    @override
    def select_threshold(self, confidences: ScoreArray, correct_mask: BoolArray) -> float | None:
        return find_default_threshold(confidences, correct_mask, _MIN_THRESHOLD, _MAX_ERROR_RATE)

    @override
    def fit_estimator(
        self, splits: CrossValidationSplits, layer_indices: Sequence[LayerIndex], training_targets: TrainingTargets
    ) -> FittedEstimator:
        """Fit a logistic regression, since an MLP misses the low-variance components that matter here."""
        feature_spec = build_feature_spec(layer_indices, _DEPTHS, uses_first_token=True)
        projection = PCAProjection.fit_high_rank(splits.dataset, splits.row_indices, feature_spec)
        inputs = projection.transform(splits.dataset, splits.row_indices)
        targets, weights = training_targets.targets, training_targets.weights
        parameters = fit_logistic_regressions(inputs, targets, weights, _L2_PENALTY).astype(np.float32)

        def get_layers(split_index: int) -> tuple[DenseLayer]:
            layer = DenseLayer(parameters[split_index, None, :-1], parameters[split_index, -1:])
            return (projection.fuse_into_layer(layer),)

        return FittedEstimator(feature_spec, get_layers, compute_linear_logits(parameters, inputs).astype(float))

    @override
    def fit_extra_output(
        self, name: str, splits: CrossValidationSplits, config: ProbeConfig, main_probe: FittedProbe
    ) -> FittedProbe:
        layer_indices = list_layer_indices(splits.dataset.store.model_sites, config.loop)
        estimator = self.fit_estimator(splits, layer_indices, build_training_targets(splits))
        select_threshold = _select_yes_no_threshold if name == "is_yes" else _select_text_threshold
        policy = replace(config.calibration_policy, select_threshold=select_threshold)
        return estimator.build_probe(name, splits, replace(config, calibration_policy=policy))

    @override
    def compute_inference_baselines(
        self, extractor: ActivationExtractor, dataset: ProbeDataset, sample_rows: IndexArray
    ) -> dict[str, Predictions]:
        return compute_logprob_baselines(dataset)

    @override
    def build_group_masks(self, dataset: ProbeDataset) -> dict[str, BoolArray]:
        return {
            "passages that answer": dataset.primary_mask & dataset.labels,
            "passages that don't": dataset.primary_mask & ~dataset.labels,
        }


def _select_text_threshold(scores: ScoreArray, labels: BoolArray) -> float | None:
    return find_default_threshold(scores, labels, _MIN_TEXT_THRESHOLD, _MAX_ERROR_RATE)


def _select_yes_no_threshold(scores: ScoreArray, labels: BoolArray) -> float | None:
    """Select the probability that the more likely of "yes" and "no" must reach."""
    confidences = np.maximum(scores, 1 - scores)
    return find_default_threshold(
        confidences,
        (scores >= 0.5) == labels,
        max_error_rate=_MAX_YES_NO_ERROR_RATE,
        min_accepted_count=_MIN_YES_NO_ACCEPTED_ROWS,
    )
