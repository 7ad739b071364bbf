"""A check that probes score alike with and without int8 weights, which lets the service use either mode."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from foreknow.config import DType
from foreknow.errors import ModelError
from foreknow.models.checkpoint import Checkpoint
from foreknow.models.device import resolve_device
from foreknow.models.quantization import supports_int8
from foreknow.probe.group import ProbeGroup
from foreknow.probe.probe import Int8Check
from foreknow.prompts.builder import PromptBuilder
from foreknow_training.estimators.fitted_estimator import FittedProbe
from foreknow_training.extraction.engines import BatchEngine, create_engine
from foreknow_training.kinds import TRAINING_KINDS
from foreknow_training.metrics.bootstrap import Bootstrap, to_estimate
from foreknow_training.metrics.types import BoolArray, ScoreArray
from foreknow_training.model_selection.probe_dataset import FOLD_COUNT, ProbeDataset
from foreknow_training.workflows.common import RunOptions

_MAX_AUROC_DROP = 0.005
_MAX_MEAN_SHIFT = 0.02  # AUROC alone would pass scores that keep their ranking but lose their calibration


def select_training_dtype(checkpoint: Checkpoint, options: RunOptions) -> DType:
    """Resolve `auto` to int8 for a run on the default data, where the service would use int8: it is three times faster.

    With --data it stays `auto`, so that the probes run on any hardware even if they fail the check.
    """
    if options.dtype != "auto" or options.data or checkpoint.is_quantized:
        return options.dtype
    return "int8" if options.call_on_model_host(partial(_is_int8_supported, options.device)) else "auto"


def create_comparison_engine(checkpoint: Checkpoint, options: RunOptions, training_dtype: str) -> BatchEngine:
    """Load the model in the numeric mode that training did not use.

    Raises:
        ModelError: The device or the model does not support int8.
    """
    if checkpoint.is_quantized:
        raise ModelError(f"The weights of {checkpoint.name} are quantized already, so it never runs in int8")
    if not options.call_on_model_host(partial(_is_int8_supported, options.device)):
        raise ModelError(
            "It requires an x86 CPU with AVX2 as the device, so the probes will be served without int8 weights"
        )
    return create_engine(options.cluster, checkpoint, "cpu", "auto" if training_dtype == "int8" else "int8")


def check_int8(
    fitted_probes: Sequence[FittedProbe], dataset: ProbeDataset, checkpoint: Checkpoint, engine: BatchEngine
) -> list[Int8Check]:
    """Rescore a sample of the training rows on the result of `create_comparison_engine`, and compare each probe.

    Each row is scored out of fold: on rows that a probe has memorized, any perturbation would look like a loss.
    """
    header, fold_probes = fitted_probes[0].probe.header, fitted_probes[0].fold_probes
    fold_by_row = {row: fold for fold, (_, test_rows) in enumerate(fold_probes) for row in test_rows.tolist()}
    fold_groups = [ProbeGroup([fitted.fold_probes[fold][0] for fitted in fitted_probes]) for fold in range(FOLD_COUNT)]
    kind = TRAINING_KINDS[header.kind]
    eligible_rows = np.intersect1d(list(fold_by_row), np.flatnonzero(kind.calibration_policy.select_rows(dataset)))
    shuffled_rows = np.random.default_rng(0).permutation(eligible_rows).tolist()
    probes_by_row = {row: fold_groups[fold_by_row[row]] for row in shuffled_rows}
    prompt_builder = PromptBuilder(checkpoint.tokenizer, header.prompt, checkpoint.max_model_length)

    scores_by_row = kind.rescore_rows(engine, prompt_builder, dataset, probes_by_row)
    sample_rows = list(scores_by_row)
    checks = []
    for probe_index, fitted in enumerate(fitted_probes):
        training_scores = np.concatenate(
            [dataset.compute_scores(fitted.fold_probes[fold_by_row[row]][0], np.array([row])) for row in sample_rows]
        )
        other_scores = np.array([scores[probe_index] for scores in scores_by_row.values()])
        if dataset.dtype == "int8":
            result = compare_int8_scores(other_scores, training_scores, dataset.labels[sample_rows])
        else:
            result = compare_int8_scores(training_scores, other_scores, dataset.labels[sample_rows])
        checks.append(result)
    return checks


def compare_int8_scores(unquantized_scores: ScoreArray, int8_scores: ScoreArray, labels: BoolArray) -> Int8Check:
    """Measure the AUROC drop and the mean absolute score change that int8 causes, and compare both to their limits.

    In a small sample, one swapped pair exceeds the AUROC limit, so a drop fails only if it is also significant.
    """
    row_count = len(labels)
    bootstrap, mask = Bootstrap(np.arange(row_count)), np.ones(row_count, bool)
    unquantized_auroc = bootstrap.compute_auroc(unquantized_scores, labels, mask)
    drop_samples = unquantized_auroc - bootstrap.compute_auroc(int8_scores, labels, mask)
    auroc_drop, drop_estimate = float(np.nan_to_num(drop_samples[0])), to_estimate(drop_samples)
    has_significant_drop = auroc_drop >= _MAX_AUROC_DROP and drop_estimate is not None and drop_estimate.low > 0
    mean_shift = float(np.abs(unquantized_scores - int8_scores).mean())
    return Int8Check(
        passed=not has_significant_drop and mean_shift < _MAX_MEAN_SHIFT,
        rows=row_count,
        auroc_cost=round(auroc_drop, 4),
        mean_shift=round(mean_shift, 4),
    )


def _is_int8_supported(device: str) -> bool:
    return supports_int8(resolve_device(device))
