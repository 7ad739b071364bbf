"""The workflows that apply existing probes to new data: evaluation and recalibration."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from foreknow.config import ProbeKind
from foreknow.datafiles.questions import Question
from foreknow.errors import DataError, ForeknowError, ProbeError
from foreknow.loading import load_checkpoint_and_probes, select_dtype
from foreknow.probe.file import PROBE_FILE_SUFFIX, save_probe
from foreknow.probe.kinds import SERVING_KINDS
from foreknow.probe.kinds.base import ProbeRole
from foreknow.probe.probe import Probe
from foreknow.probe.ranking import is_chance_level
from foreknow_training.datasets.decision_logs.reader import SAMPLING_ADVICE
from foreknow_training.estimators.calibration import fit_calibration
from foreknow_training.estimators.fitted_estimator import FittedProbe, ProbeConfig
from foreknow_training.evaluation.audit import run_audit
from foreknow_training.evaluation.error_bounds import build_error_bounds, clamp_thresholds
from foreknow_training.evaluation.evaluator import Evaluator
from foreknow_training.evaluation.layer_sweep import compute_layer_map
from foreknow_training.evaluation.predictions import FittedBaselines, Predictions, compute_logprob_baselines
from foreknow_training.extraction.extractor import ActivationExtractor
from foreknow_training.grading.grader import Grader
from foreknow_training.kinds import TRAINING_KINDS
from foreknow_training.kinds.base import TrainingKind
from foreknow_training.model_selection.cross_validation import CrossValidationSplits
from foreknow_training.model_selection.probe_dataset import (
    MIN_SUBJECTS_PER_CLASS,
    ProbeDataset,
    TrainTestSplit,
    hash_questions,
)
from foreknow_training.reporting.report import ReportBuilder
from foreknow_training.workflows.common import (
    RunOptions,
    build_run_summary,
    create_labeling_context,
    lock_output_directory,
    run_auxiliary_inference,
)
from foreknow_training.workflows.data_sources import LoadedDataset, load_dataset

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(RunOptions):
    """The options of `foreknow evaluate` and `foreknow calibrate`."""

    probe: Sequence[str | Path] | None = None
    model: str | None = None
    kind: ProbeKind | None = None


class _EvaluationContext(NamedTuple):
    kind: TrainingKind
    probes: list[Probe]  # those of `kind`
    other_probes: list[Probe]
    extractor: ActivationExtractor
    dataset: ProbeDataset
    input_data: LoadedDataset


def evaluate_probes(options: EvaluationOptions) -> list[Probe]:
    """Write a report on new data, and return copies of the probes with its metrics. Probe files are not modified."""
    if any(options.out.glob("*" + PROBE_FILE_SUFFIX)):
        raise ForeknowError(f"{options.out} contains probes, whose report would be overwritten; give another --out")
    with _open_context(options) as (kind, probes, _, extractor, dataset, input_data), threadpool_limits(1, "blas"):
        header = probes[0].header
        all_indices = np.arange(len(dataset))
        # The fitted baselines have no other training data, so they are cross-fitted on these rows.
        has_enough_subjects = dataset.count_minority_subjects(dataset.original_mask) >= 2 * MIN_SUBJECTS_PER_CLASS
        folds = dataset.make_folds(all_indices) if has_enough_subjects else []
        baselines, token_datasets = run_auxiliary_inference(
            extractor, dataset, folds[0] if folds else None, all_indices, options.sample, kind
        )
        extractor.close()
        if folds:
            config = kind.create_probe_config(header.model, header.prompt)
            baselines = _cross_fit_baselines(dataset, config, folds) | baselines

        evaluator = kind.create_evaluator(dataset, np.ones(len(dataset), bool), baselines, "new data")
        evaluator.add_training_sets(probes)
        layer_map = compute_layer_map(token_datasets, folds[0]) if folds else {}
        report = ReportBuilder(evaluator, build_run_summary(dataset, kind, layer_map, input_data.name), TRAINING_KINDS)
        shortcut_strata = options.build_shortcut_strata(dataset, kind, extractor.checkpoint)
        for index, probe in enumerate(probes):
            predictions = Predictions.create_empty(dataset)
            predictions.record_probe_scores(dataset, FittedProbe(probe), all_indices)
            metrics = kind.compute_metrics(evaluator, predictions, shortcut_strata, folds)
            audit_checks = kind.audit_dataset(dataset) + run_audit(evaluator, probe, predictions, folds)
            if audit_failures := [check.finding for check in audit_checks if check.result == "failed"]:
                metrics = metrics.replace_fields(audit_failures=audit_failures)
            # These metrics are against grades, even if the probe was trained on agreement labels.
            probes[index] = probe.replace_header(held_out=metrics.to_json(), measures="correctness")
            report.add_probe(probes[index], predictions, metrics, audit_checks)
        report.write_files(options.out, probes)
    return probes


def calibrate_probes(options: EvaluationOptions) -> list[Probe]:
    """Refit the probes' calibration, default threshold and error bounds, keep their weights, and save them.

    The other loaded probes are copied unchanged, so that `options.out` can replace the source directory in serving.

    Returns:
        The recalibrated probes.
    """
    with _open_context(options, requires_random_sample=True) as (kind, probes, other_probes, _, dataset, input_data):
        subject_count = dataset.count_minority_subjects(dataset.original_mask)
        if subject_count < MIN_SUBJECTS_PER_CLASS:
            class_names = " and ".join(kind.class_names)
            raise DataError(
                f"Calibration needs {MIN_SUBJECTS_PER_CLASS} subjects of each class ({class_names}), but one class "
                f"has {subject_count}. Add rows; the same --out reuses the cached ones"
            )
        baselines = compute_logprob_baselines(dataset) if kind.has_per_answer_labels else {}
        evaluator = kind.create_evaluator(dataset, np.ones(len(dataset), bool), baselines, "cross-fitted calibration")
        evaluator.add_training_sets(probes)
        gating_probes = input_data.gating_probes
        if gating_probes:
            # Rows selected by one probe would give any other probe an optimistically biased calibration.
            other_probes += [probe for probe in probes if {probe.name} != gating_probes]
            probes = [probe for probe in probes if {probe.name} == gating_probes]
            if not probes:
                gating_names = " and ".join(sorted(gating_probes))
                raise DataError(f"{input_data.name} was gated by {gating_names}; record the log with --shadow")
            logger.warning("The log was gated, so the threshold can only rise. With --shadow, it could also fall")
        probes = [_recalibrate_probe(probe, evaluator, input_data) for probe in probes]
        for probe in probes + other_probes:
            save_probe(probe, options.out)
    return probes


def _cross_fit_baselines(
    dataset: ProbeDataset, config: ProbeConfig, folds: Sequence[TrainTestSplit]
) -> dict[str, Predictions]:
    baselines = FittedBaselines(dataset, config)
    for fold_number, (train_indices, test_indices) in enumerate(folds, 1):
        inner_splits = CrossValidationSplits(dataset, train_indices, leave_sets_out=False)
        baselines.fit_split(inner_splits, test_indices, f"Fold {fold_number}/{len(folds)}:")
    return baselines.predictions


def _recalibrate_probe(probe: Probe, evaluator: Evaluator, input_data: LoadedDataset) -> Probe:
    """Return a copy of `probe` that is calibrated on `evaluator.dataset`, with cross-fitted metrics."""
    dataset_name, is_gated = input_data.name, bool(input_data.gating_probes)
    dataset, kind = evaluator.dataset, TRAINING_KINDS[probe.header.kind]
    policy = kind.calibration_policy
    all_indices = np.arange(len(dataset))
    calibration_mask = policy.select_rows(dataset)
    logits = dataset.compute_logits(probe, all_indices)
    gate_calibration = probe.header.calibration if is_gated else None

    predictions = Predictions.create_empty(dataset)
    for train_indices, test_indices in dataset.make_folds(all_indices):
        fit_indices = train_indices[calibration_mask[train_indices]]
        fold_calibration = fit_calibration(logits[fit_indices], dataset.labels[fit_indices], policy, gate_calibration)
        fold_probe = kind.adjust_threshold(probe.replace_header(calibration=fold_calibration), dataset, train_indices)
        predictions.record_probe_scores(dataset, FittedProbe(fold_probe), test_indices)

    calibration_logits, calibration_labels = logits[calibration_mask], dataset.labels[calibration_mask]
    calibration = fit_calibration(calibration_logits, calibration_labels, policy, gate_calibration)
    calibration = kind.adjust_threshold(
        probe.replace_header(calibration=calibration), dataset, all_indices
    ).header.calibration
    scores = calibration.compute_scores(logits)
    # A few correct answers to questions that the gate rejected would stand for all of the unlabeled ones.
    rejected_locations = input_data.log_sample.rejected_locations
    evidence_mask = ~(dataset.labels & [question.location in rejected_locations for question in dataset.questions])
    if not (dataset.labels & evidence_mask).any():
        raise DataError(f"{dataset_name} has no correct answer that the gate accepted; record the log with --shadow")
    bound_scores = np.where(evidence_mask, scores, np.nan)
    error_bounds = build_error_bounds(dataset, bound_scores, dataset_name) if kind.has_error_bounds else None
    # With an intercept, the base rate alone can lift an uninformative probe's scores above a threshold.
    if not is_gated and policy.fits_intercept and is_chance_level(calibration_logits, calibration_labels):
        logger.warning(
            "The probe %r ranks the rows of %s no better than chance, so it gets no threshold and no error bounds. "
            "Check the labels, or add rows",
            probe.name,
            dataset_name,
        )
        calibration = calibration.model_copy(update={"threshold": None, "error": None, "coverage": 0})
        error_bounds = None
    if is_gated and error_bounds:  # The data has no evidence about the scores that the gate rejected.
        min_threshold = float(calibration.compute_scores(logits[dataset.labels & evidence_mask].min()))
        error_bounds = clamp_thresholds(error_bounds, min_threshold)
        if calibration.threshold:
            calibration = calibration.model_copy(update={"threshold": max(calibration.threshold, min_threshold)})

    calibration_scores = scores[calibration_mask].astype(np.float32)
    return replace(probe, calibration_scores=calibration_scores, calibration_labels=calibration_labels).replace_header(
        measures="correctness",
        calibration=calibration,
        error_bounds=error_bounds,
        held_out=kind.compute_metrics(evaluator, predictions, {}, []).to_json(),
        made_by=probe.header.made_by | {"calibrated_on": dataset_name},
    )


@contextmanager
def _open_context(options: EvaluationOptions, requires_random_sample: bool = False) -> Iterator[_EvaluationContext]:
    """Load the probes, lock the output directory, and grade the rows that the probes were not trained on."""
    checkpoint, probes_by_name = load_checkpoint_and_probes(
        options.model, options.probe or (), options.trust_remote_code, options.kind
    )
    all_probes = list(probes_by_name.values())
    kind = _select_kind(all_probes, options.kind)
    probes = [probe for probe in all_probes if probe.header.kind == kind.name]
    other_probes = [probe for probe in all_probes if probe.header.kind != kind.name]
    prompt = probes[0].header.prompt
    if any(probe.header.prompt != prompt for probe in probes):
        raise ProbeError(
            f"The probes {', '.join(probes_by_name)} have different prompts; pass one --probe at a time", "probe"
        )

    grades_by_alias = kind.requires_grading and not options.judge
    input_data = load_dataset(options.data, None, kind.name, grades_by_alias, options.extra_columns, checkpoint.name)
    if requires_random_sample and input_data.log_sample.is_biased:
        # The bias would distort the scores and the default threshold, not only the bounds.
        raise DataError(f"Can't calibrate on labels that are not a random sample of the log. {SAMPLING_ADVICE}")
    questions = _select_unseen_questions(input_data, probes, options.limit)
    cutoff = options.validate_questions(kind, questions)
    questions = kind.complete_evaluation_questions(questions)
    # Select the dtype as the service does, so that the graded answers are those that it would serve.
    dtype = options.call_on_model_host(partial(select_dtype, all_probes, options.device, options.dtype))

    with lock_output_directory(options.out):
        grader = Grader(options.create_judge())
        if kind.requires_grading:
            grader.validate_questions(questions)
        with closing(
            ActivationExtractor(
                checkpoint,
                prompt,
                options.out,
                options.device,
                dtype,
                options.cluster,
                plan=kind.plan_evaluation(probes),
            )
        ) as extractor:
            context = create_labeling_context(extractor, input_data, grader, options.out)
            graded_dataset = kind.build_dataset(questions, context)
            dataset = kind.assign_labels(graded_dataset, cutoff)
            if not dataset.primary_mask.any():
                raise DataError(f"No row of {input_data.name} {kind.primary_row_description}")
            yield _EvaluationContext(kind, probes, other_probes, extractor, dataset, input_data)


def _select_kind(probes: Sequence[Probe], requested_kind: ProbeKind | None) -> TrainingKind:
    """Return `requested_kind`; by default the primary kind, or else the only kind among `probes`."""
    available_kinds = [kind for kind in TRAINING_KINDS if any(probe.header.kind == kind for probe in probes)]
    kind = requested_kind or available_kinds[0]
    is_ambiguous = not requested_kind and len(available_kinds) > 1 and SERVING_KINDS[kind].role is not ProbeRole.PRIMARY
    if is_ambiguous:
        raise ProbeError(f"The probes have the kinds {', '.join(available_kinds)}; select one with --kind", "kind")
    return TRAINING_KINDS[kind]


def _select_unseen_questions(input_data: LoadedDataset, probes: Sequence[Probe], limit: int | None) -> list[Question]:
    """Return up to `limit` questions whose subject and text no probe was trained on. Others would inflate metrics."""
    for probe in probes:
        if probe.header.made_by.get("data") and not len(probe.fitted_row_hashes):
            logger.warning(
                "Only the user who trained %r has the hashes of its training rows, so none can be left out. "
                "If %s contains any, the results are too optimistic",
                probe.name,
                input_data.name,
            )
    fitted_hashes = np.concatenate([probe.fitted_row_hashes for probe in probes])
    subject_overlap_mask, text_overlap_mask = np.isin(hash_questions(input_data.questions), fitted_hashes)
    overlap_mask = subject_overlap_mask | text_overlap_mask
    questions = list(compress(input_data.questions, ~overlap_mask))[:limit]
    if all(question.invented for question in questions):
        raise DataError(f"{input_data.name} has no question about a real subject that is new to the probe")
    if overlap_mask.any():
        logger.warning(
            "Excluded %d of %d rows, because the probe was trained on their subjects",
            overlap_mask.sum(),
            len(overlap_mask),
        )
    return questions
