"""Tests of training, evaluating and calibrating a `chat-scope` probe on a tiny random model."""

import random

import numpy as np
import pytest

from foreknow.probe.file import load_probes
from foreknow_training.workflows.evaluate import EvaluationOptions, calibrate_probes, evaluate_probes
from foreknow_training.workflows.train import TrainingOptions, train_probes
from tests.support.training_runs import make_name, write_rows


def make_request_rows(row_count, seed):
    """Make rows in which "when" marks a request for one fact, and a name of X, Y and Z marks an unknown subject."""
    rng = random.Random(seed)
    rows = []
    for index in range(row_count):
        is_one_fact, is_unknown = index % 2 == 0, index % 4 < 2
        question = f"{make_name(rng, 'XYZ' if is_unknown else 'BCD')} {'when when' if is_one_fact else 'poem poem'}"
        labels = {"one_fact": is_one_fact, "unknown_subject": is_unknown, "fiction": not is_one_fact}
        rows.append({"question": question, **labels, "wrap": index % 9 == 0, "held_out": rng.random() < 0.3})
    return rows


def make_small_talk_rows(row_count, seed):
    """Make rows that have only a `small_talk` label, which "hi" marks."""
    rng = random.Random(seed)
    return [
        {
            "question": f"{make_name(rng, 'BCD')} {'hi hi hi' if index % 2 else 'error error'}",
            "small_talk": bool(index % 2),
            "wrap": False,
            "held_out": index % 8 < 2,
        }
        for index in range(row_count)
    ]


@pytest.mark.usefixtures("fast_training")
def test_all_outputs_are_trained_evaluated_and_kept_by_calibration(model_directory, tmp_path):
    options = {"dtype": "fp32", "sample": 0, "kind": "chat-scope"}
    data = [write_rows(tmp_path / "train.jsonl", make_request_rows(200, seed=0))]
    train_probes(TrainingOptions(model=model_directory(), data=data, out=tmp_path / "out", **options))
    (probe,) = load_probes(tmp_path / "out")
    metrics = probe.header.held_out
    assert metrics["auroc"]["value"] > 0.85
    assert metrics["extra_outputs"]["unknown_subject"]["auroc"]["value"] > 0.85
    assert metrics["extra_outputs"]["fiction"]["auroc"]["value"] > 0.85
    assert "question_text" in metrics["extra_outputs"]["unknown_subject"]["baselines"]
    assert probe.extra_output_names == ("unknown_subject", "fiction")

    # The probe is evaluated on rows that are labeled for an output which it lacks.
    new_data = [write_rows(tmp_path / "new.jsonl", make_request_rows(36, seed=1) + make_small_talk_rows(4, seed=2))]
    evaluation_options = EvaluationOptions(probe=[tmp_path / "out"], data=new_data, out=tmp_path / "new", **options)
    (evaluated,) = evaluate_probes(evaluation_options)
    assert evaluated.header.held_out["extra_outputs"]["unknown_subject"]["auroc"]["value"] > 0.85
    (calibrated,) = calibrate_probes(evaluation_options)
    assert calibrated.header.calibration != probe.header.calibration
    assert calibrated.header.output_thresholds == probe.header.output_thresholds

    data.append(write_rows(tmp_path / "small_talk.jsonl", make_small_talk_rows(84, seed=3)))
    (extended,) = train_probes(TrainingOptions(model=model_directory(), data=data, out=tmp_path / "out", **options))
    assert extended.header.held_out["extra_outputs"]["small_talk"]["auroc"]["value"] > 0.85
    # Rows with only a `small_talk` label leave the other outputs unchanged.
    features = np.random.default_rng(0).normal(size=probe.layers[0].weights.shape[1]).astype(np.float32)
    assert extended.compute_logits(features)[:3] == pytest.approx(probe.compute_logits(features), abs=1e-4)
    assert extended.header.calibration == probe.header.calibration
    assert extended.header.output_thresholds.items() > probe.header.output_thresholds.items()
