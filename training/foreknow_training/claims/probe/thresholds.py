"""Sets the thresholds of a `claim` probe, and the kinds of span that it may withhold."""

import numpy as np

from foreknow.probe.probe import Probe
from foreknow_training.claims.dataset import IS_CLAIM_OUTPUT, ClaimDataset
from foreknow_training.claims.probe.withholding import WithholdingSimulator
from foreknow_training.estimators.fitted_estimator import FittedProbe
from foreknow_training.metrics.types import BoolArray, IndexArray, ScoreArray

# A claim that `is_claim` rejects is returned unchecked.
_MAX_MISSED_CLAIM_RATE = 0.015
_MAX_IS_CLAIM_THRESHOLD = 0.5


def select_is_claim_threshold(scores: ScoreArray, is_claim: BoolArray) -> float:
    return min(_MAX_IS_CLAIM_THRESHOLD, float(np.quantile(scores[is_claim], _MAX_MISSED_CLAIM_RATE, method="lower")))


def configure_withholding(
    probe: Probe,
    dataset: ClaimDataset,
    train_rows: IndexArray,
    correctness_probe: FittedProbe,
    is_claim_probe: FittedProbe,
) -> Probe:
    """Return `probe` with `span_kinds`, and the default threshold for the out-of-fold scores of `train_rows`."""
    train_mask = np.isin(np.arange(len(dataset)), train_rows)
    # The metrics cover the held-out rows of a single split, and all rows otherwise.
    is_single_split = np.array_equal(train_mask, ~dataset.held_out_mask) and not train_mask.all()
    span_kinds = dataset.find_measurable_kinds(dataset.held_out_mask | (not is_single_split))
    unchecked_mask = ~np.isin(dataset.span_kinds, span_kinds)
    scores = compute_out_of_fold_scores(correctness_probe, dataset, train_rows)
    is_claim_scores = compute_out_of_fold_scores(is_claim_probe, dataset, train_rows)
    exempt_mask = unchecked_mask | (is_claim_scores < probe.get_output_threshold(IS_CLAIM_OUTPUT))
    return _replace_threshold(probe.replace_header(span_kinds=span_kinds), dataset, scores, exempt_mask, train_mask)


def select_claim_threshold(probe: Probe, dataset: ClaimDataset, row_indices: IndexArray) -> Probe:
    """Return `probe` with the default threshold for `row_indices`, which it was not fitted on."""
    all_rows = np.arange(len(dataset))
    scores, exempt_mask = dataset.compute_scores(probe, all_rows), dataset.select_exempt_rows(probe, all_rows)
    mask = np.isin(all_rows, row_indices)
    return _replace_threshold(probe, dataset, scores, exempt_mask, mask)


def compute_out_of_fold_scores(fitted_probe: FittedProbe, dataset: ClaimDataset, train_rows: IndexArray) -> ScoreArray:
    """Score each of `train_rows`, excluded ones too, with a probe that was fitted without its subject."""
    scores = np.full(len(dataset), np.nan)
    remaining_rows = train_rows
    for fold_probe, fold_rows in fitted_probe.fold_probes:
        fold_mask = np.isin(dataset.subject_hashes[remaining_rows], dataset.subject_hashes[fold_rows])
        scores[remaining_rows[fold_mask]] = dataset.compute_scores(fold_probe, remaining_rows[fold_mask])
        remaining_rows = remaining_rows[~fold_mask]
    scores[remaining_rows] = dataset.compute_scores(fitted_probe.probe, remaining_rows)  # No fit saw these subjects.
    return scores


def _replace_threshold(
    probe: Probe, dataset: ClaimDataset, scores: ScoreArray, exempt_mask: BoolArray, mask: BoolArray
) -> Probe:
    threshold = WithholdingSimulator(dataset).select_threshold(scores, exempt_mask, mask)
    claim_mask = mask & ~dataset.excluded_mask
    accepted_mask = scores[claim_mask] >= threshold
    error_rate = float(1 - dataset.labels[claim_mask][accepted_mask].mean()) if accepted_mask.any() else None
    fields = {"threshold": threshold, "error": error_rate, "coverage": float(accepted_mask.mean())}
    return probe.replace_header(calibration=probe.header.calibration.model_copy(update=fields))
