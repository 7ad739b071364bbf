"""Fits and audits the probes of one kind. This stage needs no model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from foreknow_training.estimators.fitted_estimator import FittedProbe, ProbeConfig
from foreknow_training.evaluation.audit import audit_predictions, audit_splits
from foreknow_training.evaluation.evaluator import Evaluator
from foreknow_training.evaluation.predictions import FittedBaselines, Predictions
from foreknow_training.kinds import TRAINING_KINDS
from foreknow_training.metrics.diagnostics import AuditCheck, LayerMap
from foreknow_training.metrics.held_out import EvaluationMethod
from foreknow_training.model_selection.cross_validation import CrossValidationSplits
from foreknow_training.model_selection.probe_dataset import (
    ProbeDataset,
    TrainTestSplit,
)


@dataclass(frozen=True)
class FitResult:
    """Everything that is costly to compute for the probes of one kind. The three lists are parallel.

    Attributes:
        baselines: Includes the prompted baselines if `sample_size` is not 0.
        sample_size: The value of --sample with which those and `layer_map` were computed.
    """

    fitted_probes: list[FittedProbe]
    predictions: list[Predictions]
    audit_checks: list[list[AuditCheck]]
    baselines: dict[str, Predictions]
    sample_size: int = 0
    layer_map: LayerMap = field(default_factory=dict)


def fit_and_audit(
    dataset: ProbeDataset,
    config: ProbeConfig,
    splits: Sequence[TrainTestSplit],
    precomputed_baselines: dict[str, Predictions],
) -> FitResult:
    """Run `fit_and_evaluate`, and audit its probes."""
    fitted_probes, probe_predictions, evaluator = fit_and_evaluate(dataset, config, splits, precomputed_baselines)
    # These checks are on the data and its splits, so the main probe's results hold for those derived from it.
    dataset_checks = TRAINING_KINDS[config.kind].audit_dataset(dataset)
    split_checks = audit_splits(dataset, fitted_probes[0].probe, splits)
    return FitResult(
        [replace(fitted, left_out_probes={}) for fitted in fitted_probes],
        probe_predictions,
        [
            dataset_checks + audit_predictions(evaluator, predictions) + split_checks
            for predictions in probe_predictions
        ],
        dict(evaluator.baselines),
    )


def get_evaluation_method(splits: Sequence[TrainTestSplit]) -> EvaluationMethod:
    return "cross-fitting" if len(splits) > 1 else "split"


def fit_and_evaluate(
    dataset: ProbeDataset,
    config: ProbeConfig,
    splits: Sequence[TrainTestSplit],
    precomputed_baselines: dict[str, Predictions],
) -> tuple[list[FittedProbe], list[Predictions], Evaluator]:
    """Fit probes and baselines on each of `splits`, and score its test rows.

    A large dataset has one split, and the returned probes never see its test subjects. A small dataset cannot spare
    those rows: the returned probes are fitted on all rows, and the predictions come from nested cross-validation,
    which repeats the whole fitting procedure for each fold.

    Returns:
        The probes, the out-of-sample predictions of each, and an evaluator that compares those with the baselines.
    """
    kind = TRAINING_KINDS[config.kind]
    is_cross_fitted = len(splits) > 1
    baselines = FittedBaselines(dataset, config)
    predictions_by_name: dict[str, Predictions] = defaultdict(lambda: Predictions.create_empty(dataset))
    for fold_number, (train_indices, test_indices) in enumerate(splits, 1):
        description = f"Fold {fold_number}/{len(splits)}:" if is_cross_fitted else "Fitting"
        inner_splits = CrossValidationSplits(dataset, train_indices)
        linear_probe = baselines.fit_split(inner_splits, test_indices, description)
        fitted_probes = kind.fit_probes(inner_splits, config, linear_probe, description)
        for fitted in fitted_probes:
            predictions_by_name[fitted.probe.name].record_probe_scores(dataset, fitted, test_indices)
    if is_cross_fitted:
        fitted_probes = kind.fit_probes(CrossValidationSplits(dataset, np.arange(len(dataset))), config)

    method = get_evaluation_method(splits)
    test_mask = predictions_by_name[kind.name].scored_mask
    evaluator = kind.create_evaluator(dataset, test_mask, baselines.predictions | precomputed_baselines, method)
    return fitted_probes, list(predictions_by_name.values()), evaluator
