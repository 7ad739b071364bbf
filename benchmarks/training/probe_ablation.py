"""Compares the `knows` ensemble with its members, with no back-off, and with a single MLP, on sets left out.

python -m benchmarks.training.probe_ablation MODEL RUN [--limit N]

RUN is the output directory of `foreknow train` on the default data, with the same --limit. Only training subjects are
used. The figures serve to choose the design, so they are not saved to the results page.
"""

from contextlib import closing
from pathlib import Path

import numpy as np
import typer
from scipy.special import expit
from sklearn.metrics import log_loss

from benchmarks.harness.results import print_table
from benchmarks.report.schema import TableCells
from foreknow.loading import open_checkpoint
from foreknow_training.estimators.ensemble.estimator import Ensemble
from foreknow_training.estimators.ensemble.mixing import MixingWeights
from foreknow_training.estimators.fitting import (
    FULL_PASS_DEPTHS,
    balance_sets,
    build_feature_spec,
    build_training_targets,
    fit_network,
)
from foreknow_training.extraction.engines import LazyEngine
from foreknow_training.extraction.loop_passes import list_layer_indices
from foreknow_training.model_selection.cross_validation import CrossValidationSplits
from foreknow_training.workflows.quantization_check import select_training_dtype
from foreknow_training.workflows.stages.kind_run import KindRun
from foreknow_training.workflows.stages.options import TrainingOptions


def main(model: str, run_directory: Path, limit: int | None = None) -> None:
    """Print the AUROCs and the left-out cross-entropy of each variant."""
    options, checkpoint = TrainingOptions(model=model, out=run_directory, limit=limit), open_checkpoint(model)
    run = KindRun(options)
    run.create_grader()
    with closing(LazyEngine(None, checkpoint, options.device, select_training_dtype(checkpoint, options))) as engine:
        run.label_rows(checkpoint, engine, [])
    splits = CrossValidationSplits(run.dataset, np.flatnonzero(~run.dataset.held_out_mask))
    targets = balance_sets(splits, build_training_targets(splits))
    layer_indices = list_layer_indices(run.dataset.store.model_sites)
    feature_spec = build_feature_spec(layer_indices, FULL_PASS_DEPTHS, uses_first_token=True)

    ensemble = Ensemble.fit(splits, feature_spec, targets)
    left_out_logits = np.array(list(map(splits.select_left_out_logits, ensemble.member_logits)))
    fixed_weights = MixingWeights.fit(
        left_out_logits, np.zeros(len(splits.labels)), targets.targets[-1].astype(float), splits.set_weights
    )
    logits_by_variant = {
        "`knows`": ensemble.to_estimator().logits,
        "without the back-off": fixed_weights.compute_logits(ensemble.member_logits, 0 * ensemble.distance.distances),
        **dict(zip(("only the regression", "only the MLP", "only the entropy"), ensemble.member_logits, strict=True)),
        "the two MLPs of `fact`, mixed 3:1": fit_network(splits, feature_spec, targets).logits,
    }
    cells: TableCells = {}
    for variant, logits in logits_by_variant.items():
        scores = expit(splits.select_left_out_logits(logits))
        loss = log_loss(splits.labels, scores, sample_weight=splits.set_weights * splits.primary_mask)
        metrics = splits.evaluate_logits(logits).to_json() | {"left-out cross-entropy": loss}
        cells[variant] = {name: f"{value:.3f}" for name, value in metrics.items()}
    print_table("Variants of `knows`", "Variant", cells)


if __name__ == "__main__":
    typer.run(main)
