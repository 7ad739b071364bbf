"""The stages that one probe kind goes through in a training run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from foreknow.errors import AuditError
from foreknow.models.checkpoint import Checkpoint
from foreknow.probe.file import save_probe
from foreknow.probe.probe import Int8Check, Probe
from foreknow_training.estimators.fitted_estimator import FittedProbe
from foreknow_training.evaluation.error_bounds import build_error_bounds
from foreknow_training.evaluation.evaluator import Evaluator
from foreknow_training.evaluation.label_agreement import compare_agreement_with_grades
from foreknow_training.evaluation.layer_sweep import compute_layer_map
from foreknow_training.evaluation.predictions import Predictions
from foreknow_training.extraction.engines import LazyEngine
from foreknow_training.extraction.extractor import ActivationExtractor
from foreknow_training.extraction.loop_passes import list_layer_indices
from foreknow_training.grading.grader import Grader
from foreknow_training.kinds import TRAINING_KINDS
from foreknow_training.metrics.held_out import HeldOutMetrics
from foreknow_training.reporting.report import ReportBuilder
from foreknow_training.workflows.common import (
    GradedRows,
    build_run_summary,
    create_labeling_context,
    run_auxiliary_inference,
)
from foreknow_training.workflows.stages.fit_cache import FitCache
from foreknow_training.workflows.stages.fitting import FitResult, fit_and_audit, get_evaluation_method
from foreknow_training.workflows.stages.options import (
    TrainingOptions,
    build_probe_config,
    build_provenance,
    load_questions,
)


@dataclass(frozen=True)
class TrainingResult:
    """Probes that are fitted, evaluated and audited. The three lists are parallel."""

    checkpoint: Checkpoint
    fitted_probes: list[FittedProbe]
    predictions: list[Predictions]
    metrics: list[HeldOutMetrics]
    evaluator: Evaluator
    report: ReportBuilder


class KindRun:
    """Call `create_grader`, `label_rows` and `fit_probes` before the other methods. Each stage is cached on disk."""

    def __init__(self, options: TrainingOptions, stores_all_layers: bool = False) -> None:
        """Load and validate the data, which needs no model.

        Args:
            stores_all_layers: Whether the linear probe selects among all layers even if it is only a baseline.
        """
        self.options = options
        self.kind = options.training_kind
        self._input_data, self.questions = load_questions(options)
        self._cutoff = options.validate_questions(self.kind, self.questions)
        self._stores_all_layers = stores_all_layers or options.recipe == "plain"
        self._result: TrainingResult | None = None

    @property
    def probes(self) -> list[Probe]:
        return [fitted.probe for fitted in self.evaluate_probes().fitted_probes]

    @property
    def needs_costly_baselines(self) -> bool:
        return self.options.sample_size not in (0, self.fit_result.sample_size)

    def create_grader(self) -> None:
        """Connect to any judge, whose cache is in the output directory, and check that all rows can be graded."""
        self._grader = Grader(self.options.create_judge(), self.options.uses_agreement_labels)
        if self.kind.requires_grading:
            self._grader.validate_questions(self.questions)

    def label_rows(self, checkpoint: Checkpoint, lazy_engine: LazyEngine, graded_rows: GradedRows) -> None:
        """Run inference and grading.

        Raises:
            TooFewRowsError: A class has too few rows or subjects.
        """
        options, kind = self.options, self.kind
        self._config = config = build_probe_config(options, checkpoint)
        plan = kind.plan_extraction(options.generates_samples, config.loop, self._stores_all_layers)
        self._extractor = extractor = ActivationExtractor(
            checkpoint,
            config.prompt,
            options.out,
            options.device,
            lazy_engine.dtype,
            plan=plan,
            lazy_engine=lazy_engine,
        )
        if config.loop is not None:  # Reject an out-of-range --read-pass before hours of inference.
            list_layer_indices(extractor.model_info.sites, config.loop)
        context = create_labeling_context(extractor, self._input_data, self._grader, options.out, graded_rows)
        self._graded_dataset = kind.build_dataset(self.questions, context)
        self.dataset = kind.assign_labels(self._graded_dataset, self._cutoff)
        class_names = ("steady", "unsteady") if options.uses_agreement_labels else kind.class_names
        self.dataset.validate_class_sizes(config.exclude_best_guesses, class_names, kind.class_size_hint)
        self._splits = self.dataset.make_train_test_splits()

    def fit_probes(self) -> None:
        """Fit and audit the probes and the baselines that need no further inference, unless that is cached."""
        kind, dataset, extractor = self.kind, self.dataset, self._extractor
        # The policy follows from the kind, and its `repr` has memory addresses.
        config_fields = {name: value for name, value in vars(self._config).items() if name != "calibration_policy"}
        settings = config_fields, self._cutoff, extractor.cache_key, dataset.dtype, dataset.store.sites
        self._cache = FitCache(extractor.cache_directory, kind.name, [self._graded_dataset, dataset], settings)
        if fit_result := self._cache.load_result():
            self.fit_result = fit_result
            return
        baselines = kind.compute_inference_baselines(extractor, dataset, np.zeros(0, np.intp))
        # On two cores, contention between BLAS and OpenMP threads makes fitting four times slower.
        with threadpool_limits(1):
            baselines |= kind.fit_extra_baselines(self._graded_dataset, self._cutoff, self._config, self._splits)
            self._update_fit_result(fit_and_audit(dataset, self._config, self._splits, baselines))

    def add_costly_baselines(self) -> None:
        """Compute the prompted baselines and the layer map."""
        sample_size, first_split = self.options.sample_size, self._splits[0]
        test_indices = np.concatenate([indices for _, indices in self._splits])
        baselines, token_datasets = run_auxiliary_inference(
            self._extractor, self.dataset, first_split, test_indices, sample_size, self.kind
        )
        with threadpool_limits(1):
            layer_map = compute_layer_map(token_datasets, first_split, self._config.pca_components)
        baselines = self.fit_result.baselines | baselines
        self._update_fit_result(
            replace(self.fit_result, baselines=baselines, sample_size=sample_size, layer_map=layer_map)
        )
        self._result = None

    def add_int8_checks(self, checks: Sequence[Int8Check]) -> None:
        """Store each of `checks` in the header of its probe."""

        def attach_checks(fitted_probes: Sequence[FittedProbe]) -> list[FittedProbe]:
            pairs = zip(fitted_probes, checks, strict=True)
            return [replace(fitted, probe=fitted.probe.replace_header(int8=check)) for fitted, check in pairs]

        self._update_fit_result(replace(self.fit_result, fitted_probes=attach_checks(self.fit_result.fitted_probes)))
        if self._result:
            self._result = replace(self._result, fitted_probes=attach_checks(self._result.fitted_probes))

    def write_files(self) -> None:
        """Write the probes and the report.

        Raises:
            AuditError: The audit failed. The report is written, but no probe is.
        """
        report = self.evaluate_probes().report
        if not report.audit_failures:
            for probe in self.probes:
                save_probe(probe, self.options.out)
        report_path = report.write_files(self.options.out, self.probes)
        if failures := report.audit_failures:
            raise AuditError("\n".join(["The audit failed, so no probe was written.", *failures, f"See {report_path}"]))

    def evaluate_probes(self) -> TrainingResult:
        """Return the probes with their metrics against the baselines so far, and their part of the report."""
        if not self._result:
            with threadpool_limits(1):
                self._result = self._compute_result()
        return self._result

    def _update_fit_result(self, fit_result: FitResult) -> None:
        self.fit_result = fit_result
        self._cache.save_result(fit_result)

    def _compute_result(self) -> TrainingResult:
        options, kind, dataset, fit_result = self.options, self.kind, self.dataset, self.fit_result
        test_mask, checkpoint = fit_result.predictions[0].scored_mask, self._extractor.checkpoint
        evaluator = kind.create_evaluator(dataset, test_mask, fit_result.baselines, get_evaluation_method(self._splits))
        shortcut_strata = options.build_shortcut_strata(dataset, kind, checkpoint)
        report = ReportBuilder(evaluator, build_run_summary(dataset, kind, fit_result.layer_map), TRAINING_KINDS)
        provenance = build_provenance(options, self._input_data, self._grader)
        fitted_probes, probe_metrics = [], []
        for fitted, predictions, audit_checks in zip(
            fit_result.fitted_probes, fit_result.predictions, fit_result.audit_checks, strict=True
        ):
            metrics = kind.compute_metrics(evaluator, predictions, shortcut_strata, self._splits)
            if options.uses_agreement_labels:
                metrics = metrics.replace_fields(label_agreement=compare_agreement_with_grades(evaluator, predictions))
            probe = self._attach_metrics(fitted.probe, predictions, evaluator, metrics).replace_header(
                made_by=provenance
            )
            report.add_probe(probe, predictions, metrics, audit_checks, list(fitted.search_results))
            fitted_probes.append(replace(fitted, probe=probe))
            probe_metrics.append(metrics)
        return TrainingResult(checkpoint, fitted_probes, fit_result.predictions, probe_metrics, evaluator, report)

    def _attach_metrics(
        self, probe: Probe, predictions: Predictions, evaluator: Evaluator, metrics: HeldOutMetrics
    ) -> Probe:
        """Return a copy of `probe` whose header has `metrics` and, where they are valid, error bounds."""
        error_bounds = None
        has_error_bounds = self.kind.has_error_bounds and probe.header.measures == "correctness"
        if has_error_bounds and metrics.method == "split" and not self._input_data.log_sample.is_biased:
            # The bounds need subjects that the saved probe was not fitted on, which cross-fitting does not leave.
            description = evaluator.describe_test_rows(self._input_data.name)
            error_bounds = build_error_bounds(evaluator.dataset, predictions.scores, description)
        return probe.replace_header(held_out=metrics.to_json(), error_bounds=error_bounds)
