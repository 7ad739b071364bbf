"""The metrics on unseen and left-out sets, compared with scikit-learn's on synthetic scores."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from foreknow.datafiles.questions import Question
from foreknow.probe.kinds import SERVING_KINDS
from foreknow_training.evaluation.evaluator import Evaluator
from foreknow_training.evaluation.predictions import Predictions
from foreknow_training.model_selection.probe_dataset import ProbeDataset
from tests.support.fake_backend import make_fake_probe

# Set name -> the numbers of training and test rows
ROW_COUNTS = {
    "training only": (40, 0),
    "both": (40, 60),
    "large": (0, 160),
    "small": (0, 40),
    "tiny": (0, 5),
    "changing": (5, 12),
    "invented": (5, 7),
}


@pytest.fixture(scope="module")
def dataset():
    questions = [
        Question(
            f"{name} {index}",
            dataset_name=name,
            held_out=index >= train_count,
            invented=name == "invented",
            is_unknowable=name == "changing",
        )
        for name, (train_count, test_count) in ROW_COUNTS.items()
        for index in range(train_count + test_count)
    ]
    rng = np.random.default_rng(0)
    labels = [not question.is_unanswerable and rng.random() < 0.5 for question in questions]
    return ProbeDataset.from_labels(questions, labels, Mock(), [], "fp32")


def make_predictions(dataset, seed):
    """Make predictions whose left-out scores and decisions differ from the main ones."""
    scores, left_out_scores = expit(np.random.default_rng(seed).normal(dataset.labels, size=(2, len(dataset))))
    return replace(
        Predictions.from_scores(scores),
        accepted_mask=scores >= 0.6,
        left_out_scores=left_out_scores,
        left_out_accepted_mask=left_out_scores >= 0.6,
    )


def make_evaluator(dataset, method, kind="knows"):
    test_mask = dataset.held_out_mask if method == "split" else np.ones(len(dataset), bool)
    baselines = {"first_token_entropy": make_predictions(dataset, 2)}
    return Evaluator(dataset, test_mask, baselines, method, SERVING_KINDS[kind])


@pytest.mark.parametrize(
    ("method", "expected_method", "expected_sets", "score_field"),
    [
        ("split", "unseen", ["large", "small"], "scores"),
        ("cross-fitting", "left-out", ["both", "large", "small", "tiny", "training only"], "left_out_scores"),
    ],
)
def test_generalization_weights_sets_equally_and_pools_decisions(
    dataset, method, expected_method, expected_sets, score_field
):
    predictions = make_predictions(dataset, 1)
    metrics = make_evaluator(dataset, method).compute_metrics(predictions).generalization
    assert (metrics.method, metrics.set_names) == (expected_method, expected_sets)

    scores, baseline_scores = getattr(predictions, score_field), getattr(make_predictions(dataset, 2), score_field)
    set_masks = [dataset.set_names == name for name in expected_sets]
    auroc, baseline_auroc = (
        np.mean([roc_auc_score(dataset.labels[mask], values[mask]) for mask in set_masks])
        for values in (scores, baseline_scores)
    )
    pooled_mask = np.isin(dataset.set_names, expected_sets)
    labels, accepted_mask = dataset.labels[pooled_mask], scores[pooled_mask] >= 0.6
    gain = metrics.baselines["first_token_entropy"].probe_gain
    estimates = [metrics.auroc, gain, metrics.coverage, metrics.error_rate, metrics.recall]
    assert [estimate.value for estimate in estimates] == pytest.approx(
        [
            auroc,
            auroc - baseline_auroc,
            accepted_mask.mean(),
            1 - labels[accepted_mask].mean(),
            accepted_mask[labels].mean(),
        ],
        abs=1e-4,
    )


def test_only_gating_probes_fall_back_to_left_out_sets(dataset):
    evaluator = make_evaluator(dataset, "cross-fitting", "truth")
    assert "generalization" not in evaluator.compute_metrics(make_predictions(dataset, 1)).to_json()


@pytest.mark.parametrize("stored_key", ["training_sets", "sets"])
def test_evaluation_treats_the_probes_training_sets_as_seen(dataset, stored_key):
    evaluator = make_evaluator(dataset, "new data")
    evaluator.add_training_sets([make_fake_probe(held_out={stored_key: ["both", "training only"]})])
    assert evaluator.compute_metrics(make_predictions(dataset, 1)).generalization.set_names == ["large", "small"]


def test_unknowable_sets_are_reported_apart_from_invented_subjects(dataset):
    metrics = make_evaluator(dataset, "split").compute_metrics(make_predictions(dataset, 1))
    row_counts = {name: group.row_count for name, group in metrics.unanswerable.items()}
    assert row_counts == {"invented subjects": 7, "changing": 12}


def test_test_rows_are_described_by_their_own_sets_if_the_training_sets_differ(dataset):
    description = make_evaluator(dataset, "split").describe_test_rows("all.jsonl")
    assert description == "this mix of held-out rows: 60 both, 12 changing, 7 invented, 160 large, 40 small, 5 tiny"
