"""The probe file format, and the score that its contents define."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from foreknow.core.features import ProbeFeatures
from foreknow.errors import ProbeError
from foreknow.probe.file import load_probes, save_probe
from foreknow.probe.probe import Calibration, DenseLayer
from tests.support.fake_backend import make_fake_probe


def test_probe_file_round_trips(tmp_path):
    probe = make_fake_probe(name="custom", first_token=True)
    weights = np.random.default_rng(0).normal(size=(1, 128)).astype(np.float32)
    probe = replace(
        probe, layers=(DenseLayer(weights, np.ones(1, np.float32)),), fitted_row_hashes=np.array([3, 2**63], "u8")
    )
    (loaded,) = load_probes(save_probe(probe, tmp_path))
    assert (loaded.name, loaded.header) == ("custom", probe.header)
    np.testing.assert_equal(loaded.layers, probe.layers)
    for field_name in ("calibration_scores", "calibration_labels", "fitted_row_hashes"):
        np.testing.assert_array_equal(getattr(loaded, field_name), getattr(probe, field_name))


def test_compute_score_matches_documented_formula():
    probe = make_fake_probe(first_token=True)
    calibration = Calibration(slope=2, intercept=-1, threshold=None, error=None, coverage=0)
    hidden_layer = DenseLayer(np.array([[1, 0, 2], [0, -1, 0]]), np.array([0.5, 0]))
    probe = replace(probe, layers=(hidden_layer, DenseLayer(np.array([[-1, 7]]), np.array([3])))).replace_header(
        calibration=calibration
    )
    logit = -(1 + 2 * 0.5 + 0.5) + 7 * 0 + 3
    assert probe.compute_score(ProbeFeatures(np.array([[1], [4]]), [0.5])) == pytest.approx(
        1 / (1 + math.exp(1 - 2 * logit))
    )
    assert probe.compute_score(ProbeFeatures(np.array([[1], [4]]), [1e6])) == 0


@pytest.mark.parametrize(
    ("header", "arrays", "message"),
    [
        ({"format_version": 2}, {}, "format version 2.*upgrade"),
        ({"sites": [["invalid", 1, 0]]}, {}, "sites.0.0"),
        ({"sites": [["answer_end", 1, 0]]}, {}, "token position must be one of"),
        ({}, {"weights.0": np.zeros((3, 128), np.float32)}, "expected output size 1"),
        ({}, {"weights.0": np.full((1, 128), np.nan, np.float32)}, "NaN or infinity"),
    ],
)
def test_load_probes_reports_cause_of_invalid_file(tmp_path, header, arrays, message):
    probe = make_fake_probe()
    path = save_probe(probe, tmp_path)
    save_file(load_file(path) | arrays, path, {"foreknow": json.dumps(probe.header.model_dump() | header)})
    with pytest.raises(ProbeError, match=message):
        load_probes(path)


def test_load_probes_rejects_paths_without_probe(tmp_path):
    with pytest.raises(ProbeError, match="no probe file"):
        load_probes(tmp_path)
    with pytest.raises(ProbeError, match="No such file"):
        load_probes(tmp_path / "missing")
    (tmp_path / "knows.safetensors").write_bytes(b"\x80\x04pickle")
    with pytest.raises(ProbeError, match="Can't load the probe"):
        load_probes(tmp_path)


def save_truncated_probe(kind, output_count, directory):
    probe = make_fake_probe(kind)
    (layer,) = probe.layers
    truncated_layer = DenseLayer(layer.weights[:output_count], layer.bias[:output_count])
    return save_probe(replace(probe, layers=(truncated_layer,)), directory)


def test_chat_scope_probe_without_last_output_lists_the_others(tmp_path):
    (probe,) = load_probes(save_truncated_probe("chat-scope", 3, tmp_path))
    scores = probe.compute_scores(ProbeFeatures(np.ones_like(probe.layers[0].weights[:1]), np.zeros(0)))
    assert probe.list_positive_outputs(scores) == ["unknown_subject", "fiction"]


def test_claim_probe_without_is_claim_output_is_rejected(tmp_path):
    with pytest.raises(ProbeError, match="expected output size 2"):
        load_probes(save_truncated_probe("claim", 1, tmp_path))
