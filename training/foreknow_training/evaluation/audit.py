"""Checks that a probe's AUROC does not come from data leakage or from shortcuts such as text length.

Any failed check blocks the probe.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from foreknow.probe.probe import Probe
from foreknow_training.datasets.keys import compute_question_key
from foreknow_training.estimators.fitting import build_training_targets, fit_network
from foreknow_training.evaluation.evaluator import Evaluator
from foreknow_training.evaluation.predictions import Predictions
from foreknow_training.metrics.bootstrap import Bootstrap, BootstrapSamples, to_estimate
from foreknow_training.metrics.diagnostics import AuditCheck
from foreknow_training.metrics.types import BoolArray, ScoreArray
from foreknow_training.model_selection.cross_validation import CrossValidationSplits
from foreknow_training.model_selection.probe_dataset import ProbeDataset, TrainTestSplit

_LENGTH_AUROC_LIMIT = 0.85
_LENGTH_AUROC_WARNING_LEVEL = 0.7
# In standard errors above chance. A run without leakage exceeds it about once in a few thousand.
_SHUFFLED_Z_SCORE_LIMIT = 3.5
# Baseline name -> (check name, description in the finding)
_SHORTCUT_BASELINES = {
    "question_text": ("words", "The TF-IDF baseline"),
    "layer_0": ("layer 0", "The embedding baseline"),
}

_AurocMethod = Callable[[Bootstrap, ScoreArray, BoolArray, BoolArray], BootstrapSamples]


def run_audit(
    evaluator: Evaluator, probe: Probe, predictions: Predictions, train_test_splits: Sequence[TrainTestSplit]
) -> list[AuditCheck]:
    """Run the checks that all kinds share. Those that need splits are skipped if there are none."""
    return audit_predictions(evaluator, predictions) + audit_splits(evaluator.dataset, probe, train_test_splits)


def audit_predictions(evaluator: Evaluator, predictions: Predictions) -> list[AuditCheck]:
    """Compare a probe with the baselines that have no access to the model's knowledge."""
    baseline_names = (name for name in _SHORTCUT_BASELINES if name in evaluator.baselines)
    return [_check_shortcut_baseline(evaluator, predictions, name) for name in baseline_names]


def audit_splits(dataset: ProbeDataset, probe: Probe, train_test_splits: Sequence[TrainTestSplit]) -> list[AuditCheck]:
    """Check for leakage across `train_test_splits`, with a refit on the features of `probe`."""
    if not train_test_splits:
        return []
    return [check_shuffled_labels(dataset, probe, train_test_splits), *check_leakage(dataset, train_test_splits)]


def check_length(
    dataset: ProbeDataset,
    texts: Sequence[str] | None = None,
    description: str = "Length",
    within_subjects: bool = False,
) -> AuditCheck:
    """Check whether the word or character count predicts the label, in either direction.

    Args:
        texts: The text to measure for each row. The default is the question.
        description: What is measured, as the subject of the finding.
        within_subjects: Whether to also compare the rows of each subject with one another.
    """
    labels, mask = dataset.labels, dataset.primary_mask
    if texts is None:
        texts = [question.text for question in dataset.questions]
    lengths = np.array([[len(text.split()) for text in texts], [len(text) for text in texts]], float)
    auroc_methods: list[_AurocMethod] = [Bootstrap.compute_auroc]
    if within_subjects:
        auroc_methods.append(Bootstrap.compute_within_subject_auroc)
    point_estimator = Bootstrap(dataset.subject_hashes, resample_count=0)

    def compute_point_auroc(candidate: tuple[_AurocMethod, ScoreArray]) -> float:
        method, scores = candidate
        return float(method(point_estimator, scores, labels, mask)[0])

    best_method, best_scores = max(product(auroc_methods, [*lengths, *-lengths]), key=compute_point_auroc)
    auroc = to_estimate(best_method(Bootstrap(dataset.subject_hashes, resample_count=200), best_scores, labels, mask))
    if not auroc:
        return AuditCheck(name="length", result="passed", auroc=None, finding="All rows have the same label.")
    finding = f"{description} alone reaches AUROC {auroc.value:.2f}"
    if auroc.value >= _LENGTH_AUROC_LIMIT:
        finding += (
            f", and the limit is {_LENGTH_AUROC_LIMIT}: a probe would learn length as a shortcut. "
            "Balance the lengths of the two classes."
        )
        return AuditCheck(name="length", result="failed", auroc=auroc, finding=finding)
    if auroc.value >= _LENGTH_AUROC_WARNING_LEVEL:
        return AuditCheck(name="length", result="warning", auroc=auroc, finding=f"{finding}.")
    return AuditCheck(name="length", result="passed", auroc=auroc, finding=f"{finding}.")


def check_shuffled_labels(
    dataset: ProbeDataset, probe: Probe, train_test_splits: Sequence[TrainTestSplit]
) -> AuditCheck:
    """Refit with one random label for each subject. Only leakage lets that probe predict the test labels."""
    unique_subjects, subject_indices = np.unique(dataset.subject_hashes, return_inverse=True)
    labels = np.random.default_rng(0).permutation(len(unique_subjects))[subject_indices] % 2 == 0
    shuffled_dataset = replace(dataset, labels=labels, soft_labels=labels.astype(float))
    logits = np.full(len(dataset), np.nan)
    for train_rows, test_rows in train_test_splits:
        splits = CrossValidationSplits(shuffled_dataset, train_rows, leave_sets_out=False)
        estimator = fit_network(splits, probe.feature_spec, build_training_targets(splits).select_last_split())
        logits[test_rows] = dataset.compute_logits(replace(probe, layers=estimator.get_layers(-1)), test_rows)
    test_mask = ~np.isnan(logits)
    auroc = Bootstrap(dataset.subject_hashes).compute_auroc(logits, labels, test_mask)
    # A few subjects that rank well by chance do so in every resample, so the bootstrap can underestimate the standard
    # error. That of the Mann-Whitney statistic under the null hypothesis is its lower limit.
    positive_count = max(len(set(dataset.subject_hashes[test_mask & labels])), 1)
    negative_count = max(len(set(dataset.subject_hashes[test_mask & ~labels])), 1)
    null_standard_error = ((positive_count + negative_count + 1) / (12 * positive_count * negative_count)) ** 0.5
    finding = f"Fitted on shuffled labels, the probe reaches AUROC {auroc[0]:.2f}"
    if auroc[0] - 0.5 > _SHUFFLED_Z_SCORE_LIMIT * max(np.nanstd(auroc), null_standard_error):
        finding += f", over {_SHUFFLED_Z_SCORE_LIMIT} standard errors above chance: labels leak across the split."
        return AuditCheck(name="shuffled labels", result="failed", auroc=to_estimate(auroc), finding=finding)
    return AuditCheck(name="shuffled labels", result="passed", auroc=to_estimate(auroc), finding=f"{finding}.")


def check_leakage(dataset: ProbeDataset, train_test_splits: Sequence[TrainTestSplit]) -> list[AuditCheck]:
    """Check that no subject, and no normalized question, is in both the training and the test set of a split."""
    question_hashes = np.array([int(compute_question_key(question), 16) for question in dataset.questions], np.uint64)
    checks = []
    for name, hashes, problem in (
        ("subjects across the split", dataset.subject_hashes, "share a subject with a training row"),
        ("duplicates across the split", question_hashes, "duplicate a training row"),
    ):
        leaked_rows = np.concatenate([test[np.isin(hashes[test], hashes[train])] for train, test in train_test_splits])
        if not len(leaked_rows):
            checks.append(AuditCheck(name=name, result="passed", auroc=None, finding="None."))
            continue
        # The report may be shared, so it gives the file name without the directory.
        location = dataset.questions[leaked_rows[0]].location.replace("\\", "/").rpartition("/")[2]
        finding = f"{len(leaked_rows)} held-out rows {problem}, for example {location}. Correct the 'held_out' column."
        checks.append(AuditCheck(name=name, result="failed", auroc=None, finding=finding))
    return checks


def _check_shortcut_baseline(evaluator: Evaluator, predictions: Predictions, baseline_name: str) -> AuditCheck:
    """Warn unless the probe significantly outperforms a baseline that has no access to the model's knowledge."""
    name, description = _SHORTCUT_BASELINES[baseline_name]
    baseline_auroc = evaluator.compute_auroc(evaluator.baselines[baseline_name], evaluator.primary_mask)
    gain = to_estimate(evaluator.compute_auroc(predictions, evaluator.primary_mask) - baseline_auroc)
    finding = f"{description} reaches AUROC {baseline_auroc[0]:.2f}"
    if gain and gain.low > 0:
        finding += ", significantly below the probe."
        return AuditCheck(name=name, result="passed", auroc=to_estimate(baseline_auroc), finding=finding)
    finding += ", and the probe is not significantly better: it may only distinguish question types."
    return AuditCheck(name=name, result="warning", auroc=to_estimate(baseline_auroc), finding=finding)
