"""The interface that each probe kind implements for training, with the defaults that most kinds share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foreknow.backends.batch import IndexedOutput
from foreknow.config import ProbeKind
from foreknow.core.features import ActivationSite, FeatureSpec, LayerIndex, TokenPosition
from foreknow.core.prompt import EncodedPrompt, PromptConfig
from foreknow.core.request import EngineRequest
from foreknow.datafiles.questions import Question
from foreknow.probe.group import ProbeGroup
from foreknow.probe.kinds import SERVING_KINDS
from foreknow.probe.probe import ModelIdentity, Probe
from foreknow.progress import track_progress
from foreknow.prompts.builder import PromptBuilder
from foreknow_training.datasets.augmentation import AugmentedDataset
from foreknow_training.datasets.keys import merge_questions
from foreknow_training.estimators.calibration import CalibrationPolicy, find_default_threshold
from foreknow_training.estimators.fitted_estimator import FittedEstimator, FittedProbe, ProbeConfig
from foreknow_training.estimators.fitting import (
    CLOSED_BOOK_DEPTHS,
    EMBEDDING_SITE,
    SMALL_HIDDEN_UNITS,
    DepthFractions,
    build_feature_spec,
    build_training_targets,
    fit_network,
)
from foreknow_training.estimators.linear_probe import fit_linear_probe
from foreknow_training.estimators.mlp import TrainingTargets
from foreknow_training.evaluation.audit import check_length
from foreknow_training.evaluation.controls import (
    ShortcutVariables,
    Strata,
    compute_extra_output_metrics,
    compute_metrics_with_controls,
)
from foreknow_training.evaluation.evaluator import BASELINE_COSTS, Evaluator
from foreknow_training.evaluation.predictions import Predictions
from foreknow_training.extraction.activation_store import merge_feature_specs
from foreknow_training.extraction.engines import BatchEngine
from foreknow_training.extraction.extractor import ActivationExtractor, ExtractionPlan
from foreknow_training.extraction.loop_passes import list_layer_indices
from foreknow_training.extraction.token_costs import select_within_budget
from foreknow_training.grading.grades_csv import GRADES_FILE_NAME
from foreknow_training.grading.llm_judge import LLMJudge
from foreknow_training.grading.question_files import DataFile, FileContents, read_question_file
from foreknow_training.metrics.diagnostics import AuditCheck
from foreknow_training.metrics.held_out import EvaluationMethod, HeldOutMetrics
from foreknow_training.metrics.types import BoolArray, IndexArray, ScoreArray
from foreknow_training.model_selection.cross_validation import CrossValidationSplits
from foreknow_training.model_selection.familiarity import KnowledgeCutoff
from foreknow_training.model_selection.output_merging import append_output
from foreknow_training.model_selection.probe_dataset import ProbeDataset, TrainTestSplit

_TYPICAL_ANSWER_TOKENS = 5
_MAX_INT8_CANDIDATE_ROWS = 2000  # bounds the time for tokenization


@dataclass(frozen=True)
class LabelingContext:
    """What a kind may use to build its dataset.

    Attributes:
        grade_questions: Runs the model on questions in the probe's prompt, and labels them by the answers' grades.
    """

    extractor: ActivationExtractor
    judge: LLMJudge | None
    output_directory: Path
    grade_questions: Callable[[Sequence[Question]], ProbeDataset]


class TrainingKind(ABC):
    """How one probe kind is trained, evaluated and reported. Its methods are in the order of a training run.

    A subclass sets the attributes that have no default, and implements `fit_estimator`. The attributes from
    `class_names` on implement `ReportWording`, which documents them.

    Attributes:
        name: The kind, which is also the name of its main probe.
        prompt: The default prompt.
        stored_depths: The hidden states that are stored for each row. The estimators can read no others.
        stores_first_token: Whether the first-token features are stored. Without them, a prompt's pass exits early.
        uses_samples: Whether sampled answers may contribute to the labels.
        requires_grading: Whether the labels are derived from grades of the model's answers.
        has_judged_labels: Whether --judge applies even without `requires_grading`.
        review_file_name: The file in the output directory in which users correct labels, if the run writes one.
        holds_out_templates: Whether some question templates are reserved for the test set.
        requires_synthetic_entities: Whether data without synthetic entities gets some even with --as-given.
        supports_agreement_labels: Whether --label-by agreement applies.
        supports_cutoff: Whether --cutoff applies.
        int8_check_token_count: The number of tokens, besides the shared prefix, that the int8 check runs.
        class_size_hint: Advice that replaces the generic advice in the error for a class with too few rows.
        primary_row_description: Completes "No row of the data ...", the error for data without a primary row.
        linear_probe_token: The token position that the linear probe reads.
        baseline_costs: What the model must compute for each baseline.
        has_paired_rows: Whether a subject has rows of both classes, so that a within-subject AUROC is reported.
    """

    name: ProbeKind
    prompt = PromptConfig()
    stored_depths: DepthFractions = CLOSED_BOOK_DEPTHS
    stores_first_token = True
    uses_samples = True
    requires_grading = True
    has_judged_labels = False
    review_file_name = GRADES_FILE_NAME
    holds_out_templates = False
    requires_synthetic_entities = False
    supports_agreement_labels = False
    supports_cutoff = False
    int8_check_token_count = 600
    class_size_hint: str | None = None
    primary_row_description = "is about a familiar subject: one with two facts answered correctly"
    linear_probe_token: TokenPosition = "prompt_end"
    baseline_costs: Mapping[str, str] = BASELINE_COSTS
    has_paired_rows = False

    class_names: tuple[str, str]
    task_description: str
    accepted_term: str
    abstained_term = "abstained"
    correct_term: str | None = None
    probe_cost = "the prompt"
    has_per_answer_labels = False
    has_error_bounds = False

    # Data

    def read_file(self, data_file: DataFile) -> FileContents:
        """Read the examples of one --data file."""
        return read_question_file(data_file)

    def merge_questions(self, question_lists: Sequence[Sequence[Question]], limit: int | None) -> list[Question]:
        """Merge the examples of all --data files, without duplicates, and keep at most `limit`."""
        return merge_questions(question_lists, limit)

    def augment_questions(
        self, questions: Sequence[Question], as_given: bool = False, is_default: bool = False
    ) -> list[Question]:
        """Return `questions`, followed by the added training rows. `as_given` leaves only the required ones."""
        dataset = AugmentedDataset(questions, is_default)
        if self.requires_synthetic_entities:
            dataset.ensure_synthetic_entities()
        if not as_given:
            self.add_augmented_rows(dataset)
        return dataset.questions

    def add_augmented_rows(self, dataset: AugmentedDataset) -> None:
        """Add the optional training rows to `dataset`. The default is a sample of unknowable questions."""
        dataset.add_rows(dataset.iter_unknowable_questions(), dataset.max_added_rows)

    def complete_evaluation_questions(self, questions: list[Question]) -> list[Question]:
        """Return `questions`, followed by any rows without which evaluation or calibration would lack a class."""
        return questions

    # Extraction

    def plan_extraction(self, generates_samples: bool, loop: int | None, stores_all_layers: bool) -> ExtractionPlan:
        """Select what a training run computes and stores.

        Args:
            loop: The zero-based pass of a looped model that `stored_depths` refers to; None for all passes.
            stores_all_layers: Whether to add every layer of `linear_probe_token`.
        """

        def select_features(model_sites: Sequence[ActivationSite]) -> FeatureSpec:
            feature_spec = _select_depths(self.stored_depths, self.stores_first_token, loop, model_sites)
            token_sites = (site for site in model_sites if stores_all_layers and site.token == self.linear_probe_token)
            return merge_feature_specs(feature_spec, FeatureSpec(tuple(token_sites), uses_first_token=False))

        select_shared_features = partial(_select_depths, CLOSED_BOOK_DEPTHS, True, loop)
        return ExtractionPlan(select_features, select_shared_features, generates_samples and self.uses_samples)

    def plan_evaluation(self, probes: Sequence[Probe]) -> ExtractionPlan:
        """Select what `evaluate` and `calibrate` store: the features of `probes` and of the fixed baselines."""
        baseline_spec = FeatureSpec((EMBEDDING_SITE,), self.stores_first_token)
        feature_spec = merge_feature_specs(baseline_spec, *(probe.feature_spec for probe in probes))
        return ExtractionPlan(lambda _: feature_spec, generates_samples=self.uses_samples)

    def estimate_answer_tokens(self, question: Question) -> int:
        """Estimate the tokens that labeling generates for `question`, for the progress report."""
        return _TYPICAL_ANSWER_TOKENS if question.answers and question.correct is None else 0

    def encode_rows(self, prompt_builder: PromptBuilder, questions: Sequence[Question]) -> list[EncodedPrompt]:
        """Encode the prompts whose hidden states are the features of `questions`."""
        return [prompt_builder.encode_question(question.text) for question in questions]

    def run_requests(self, engine: BatchEngine, requests: Sequence[EngineRequest]) -> Iterator[IndexedOutput]:
        """Run requests on prompts from `encode_rows`."""
        return engine.run_requests(requests)

    # Labels

    def build_dataset(self, questions: Sequence[Question], context: LabelingContext) -> ProbeDataset:
        """Run the model, and label the rows. A kind with its own prompts or sites uses `ProbeDataset.from_labels`."""
        return context.grade_questions(questions)

    def assign_labels(self, graded_dataset: ProbeDataset, cutoff: KnowledgeCutoff | None = None) -> ProbeDataset:
        """Convert a dataset that is labeled by grades to the kind's classes.

        Rows keep their indices; those in neither class are marked in `excluded_mask`.
        """
        return graded_dataset

    def label_extra_outputs(self, dataset: ProbeDataset) -> dict[str, ProbeDataset]:
        """Return `dataset.relabel_rows(...)` for each of the serving kind's `extra_output_names`, in that order."""
        return {}

    def get_label_names(self, dataset: ProbeDataset) -> NDArray[np.str_]:
        """Return the name under which report.json counts each row."""
        return np.where(dataset.labels, *self.class_names)

    # Estimator and threshold

    @property
    def calibration_policy(self) -> CalibrationPolicy:
        return CalibrationPolicy(SERVING_KINDS[self.name], self.select_threshold)

    def select_threshold(self, confidences: ScoreArray, correct_mask: BoolArray) -> float | None:
        """Select the default threshold on the calibration rows, or return None if none is acceptable."""
        return find_default_threshold(confidences, correct_mask)

    def adjust_threshold(self, probe: Probe, dataset: ProbeDataset, row_indices: IndexArray) -> Probe:
        """Replace the threshold of a `probe` that was recalibrated on `row_indices`, if scores don't determine it."""
        return probe

    def create_probe_config(self, model: ModelIdentity, prompt: PromptConfig) -> ProbeConfig:
        """Create the configuration of a run with default options."""
        return ProbeConfig(model, prompt, self.name, self.calibration_policy, self.linear_probe_token)

    def fit_probes(
        self,
        splits: CrossValidationSplits,
        config: ProbeConfig,
        linear_estimator: FittedEstimator | None = None,
        progress_label: str = "Fitting",
    ) -> list[FittedProbe]:
        """Fit the main probe, followed by any derived from it. All model selection uses only `splits`.

        Args:
            linear_estimator: The linear probe, if it is already fitted on `splits`. It becomes the main probe if
                `config.method` is "plain".
        """
        layer_indices = list_layer_indices(splits.dataset.store.model_sites, config.loop)
        training_targets = build_training_targets(splits, config.exclude_best_guesses)
        if config.method == "plain":
            estimator = linear_estimator or fit_linear_probe(splits, config, progress_label)
        else:
            estimator = self.fit_estimator(splits, layer_indices, training_targets)
        main_probe = estimator.build_probe(self.name, splits, config)
        output_probes = {}
        for name, output_dataset in self.label_extra_outputs(splits.dataset).items():
            output_splits = CrossValidationSplits(output_dataset, splits.all_row_indices, leave_sets_out=False)
            output_probes[name] = self.fit_extra_output(name, output_splits, config, main_probe)
        main_probe = replace(main_probe, probe=self.merge_outputs(main_probe, output_probes, splits))
        derived = self.fit_derived_estimators(splits, layer_indices, training_targets, estimator, progress_label)
        return [main_probe, *(estimator.build_probe(name, splits, config) for name, estimator in derived.items())]

    @abstractmethod
    def fit_estimator(
        self, splits: CrossValidationSplits, layer_indices: Sequence[LayerIndex], training_targets: TrainingTargets
    ) -> FittedEstimator:
        """Select features among `layer_indices`, which are in execution order, and fit the main estimator."""

    def fit_extra_output(
        self, name: str, splits: CrossValidationSplits, config: ProbeConfig, main_probe: FittedProbe
    ) -> FittedProbe:
        """Fit the output `name` as a separate probe, whose default threshold becomes the output's.

        `splits.dataset` is that of `label_extra_outputs`. The default is an MLP on the features of `main_probe`.
        """
        training_targets = build_training_targets(splits)
        estimator = fit_network(splits, main_probe.probe.feature_spec, training_targets, SMALL_HIDDEN_UNITS)
        return estimator.build_probe(name, splits, config)

    def merge_outputs(
        self, main_probe: FittedProbe, output_probes: Mapping[str, FittedProbe], splits: CrossValidationSplits
    ) -> Probe:
        """Append the results of `fit_extra_output`, by name, to `main_probe`."""
        probe = main_probe.probe
        for name, output_probe in output_probes.items():
            probe = append_output(probe, name, output_probe.probe, splits.dataset.store.hidden_size)
        return probe

    def fit_derived_estimators(
        self,
        splits: CrossValidationSplits,
        layer_indices: Sequence[LayerIndex],
        training_targets: TrainingTargets,
        main_estimator: FittedEstimator,
        progress_label: str,
    ) -> dict[str, FittedEstimator]:
        """Fit the estimators of the run's other probes, by probe name."""
        return {}

    # Baselines, in addition to `FittedBaselines`

    def compute_inference_baselines(
        self, extractor: ActivationExtractor, dataset: ProbeDataset, sample_rows: IndexArray
    ) -> dict[str, Predictions]:
        """Compute the baselines that need no fitting, by name. Those that run the model score only `sample_rows`."""
        return {}

    def fit_extra_baselines(
        self,
        graded_dataset: ProbeDataset,
        cutoff: KnowledgeCutoff | None,
        config: ProbeConfig,
        splits: Sequence[TrainTestSplit],
    ) -> dict[str, Predictions]:
        """Fit the baselines that only this kind has, by name. `graded_dataset` is the input of `assign_labels`."""
        return {}

    # Metrics, controls and audit

    def create_evaluator(
        self,
        dataset: ProbeDataset,
        test_mask: BoolArray,
        baselines: Mapping[str, Predictions],
        method: EvaluationMethod,
    ) -> Evaluator:
        """Create an evaluator that applies the kind's decision rule."""
        return Evaluator(dataset, test_mask, baselines, method, SERVING_KINDS[self.name], self.baseline_costs)

    def get_shortcut_variables(self, dataset: ProbeDataset, count_tokens: Callable[[str], int]) -> ShortcutVariables:
        """Return the variables that a probe could learn instead of its label. The keys are stored in report.json."""
        return {"length": [len(question.text) for question in dataset.questions]}

    def build_group_masks(self, dataset: ProbeDataset) -> dict[str, BoolArray]:
        """Select the subgroups whose acceptance rate is reported. The keys are stored in report.json."""
        return {}

    def build_output_group_masks(self, name: str, output_dataset: ProbeDataset) -> dict[str, BoolArray]:
        """Select the subgroups for which the report states how often the output `name` reaches its threshold."""
        return {}

    def compute_metrics(
        self,
        evaluator: Evaluator,
        predictions: Predictions,
        shortcut_strata: Mapping[str, Strata],
        splits: Sequence[TrainTestSplit],
    ) -> HeldOutMetrics:
        """Compute the held-out metrics of a probe, including the kind's controls."""
        group_masks = self.build_group_masks(evaluator.dataset)
        metrics = compute_metrics_with_controls(
            evaluator, predictions, shortcut_strata, splits, group_masks, self.has_paired_rows
        )
        output_metrics = {
            name: compute_extra_output_metrics(
                self.create_evaluator(output_dataset, evaluator.test_mask, {}, metrics.method),
                predictions.extra_outputs[name],
                self.build_output_group_masks(name, output_dataset),
            )
            for name, output_dataset in self.label_extra_outputs(evaluator.dataset).items()
            if name in predictions.extra_outputs
        }
        return metrics.replace_fields(extra_outputs=output_metrics) if output_metrics else metrics

    def audit_dataset(self, dataset: ProbeDataset) -> list[AuditCheck]:
        """Run the audit checks that depend on the kind. `run_audit` has those that apply to all kinds."""
        return [check_length(dataset)]

    # The int8 check

    def rescore_rows(
        self,
        engine: BatchEngine,
        prompt_builder: PromptBuilder,
        dataset: ProbeDataset,
        probes_by_row: Mapping[int, ProbeGroup],
    ) -> dict[int, Sequence[float]]:
        """Score a sample of the rows, which are in random order, on `engine`. Return the score of each probe by row."""
        rows = list(probes_by_row)[:_MAX_INT8_CANDIDATE_ROWS]
        prompts = self.encode_rows(prompt_builder, [dataset.questions[row] for row in rows])
        selected_indices = select_within_budget(prompts, prompt_builder.prefix_token_ids, self.int8_check_token_count)
        rows, prompts = [rows[index] for index in selected_indices], [prompts[index] for index in selected_indices]
        requests = [
            EngineRequest(prompt, probes_by_row[row].feature_spec, probes_by_row[row].compute_scores)
            for row, prompt in zip(rows, prompts, strict=True)
        ]
        outputs = dict(track_progress(self.run_requests(engine, requests), "Checking int8", len(rows)))
        return {row: outputs[index].scores for index, row in enumerate(rows)}

    # Report

    def describe_default_threshold(self, metrics: HeldOutMetrics) -> list[str]:
        """Return the summary's sentences about the default threshold."""
        return []


def _select_depths(
    depths: DepthFractions, uses_first_token: bool, loop: int | None, model_sites: Sequence[ActivationSite]
) -> FeatureSpec:
    """Resolve `depths` to sites, and add that of the embedding baseline."""
    feature_spec = build_feature_spec(list_layer_indices(model_sites, loop), depths, uses_first_token)
    return merge_feature_specs(feature_spec, FeatureSpec((EMBEDDING_SITE,), uses_first_token=False))
