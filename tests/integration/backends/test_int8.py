"""int8 quantization: its numerical error, and when it is selected."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from transformers.integrations.finegrained_fp8 import FP8Linear

from foreknow import Gate
from foreknow.errors import ModelError, ProbeError
from foreknow.loading import select_dtype
from foreknow.models.checkpoint import Checkpoint
from foreknow.models.quantization import quantize_model, supports_int8
from foreknow.probe.file import save_probe
from foreknow.probe.probe import Int8Check
from foreknow_training.workflows.quantization_check import compare_int8_scores
from tests.support.models import tiny_models

pytestmark = pytest.mark.skipif(not supports_int8(torch.device("cpu")), reason="requires an x86 CPU with AVX2")


class SingleLinearModel(nn.Module):
    """One linear layer. A token ID is a row index into `inputs`."""

    def __init__(self, inputs, weight):
        super().__init__()
        self.inputs = inputs
        self.linear = nn.Linear(*weight.shape[::-1], dtype=torch.bfloat16).requires_grad_(False)
        self.linear.weight.copy_(weight)

    def forward(self, input_ids, use_cache=False):
        return self.linear(self.inputs[input_ids])


def compute_int8_errors(inputs, weight):
    """Return each row's relative error in int8. The first half of `inputs` is the calibration data."""
    model = SingleLinearModel(inputs, weight)
    expected = nn.functional.linear(inputs, model.linear.weight.float(), model.linear.bias.float())
    quantize_model(model, list(range(len(inputs) // 2)))
    return (model(torch.arange(len(inputs))[None])[0] - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("input_size", [256, 48, 33])
def test_quantize_model_preserves_precision_with_outlier_channels_and_tokens(input_size):
    torch.manual_seed(0)
    inputs, weight = torch.randn(64, input_size), torch.randn(300, input_size)
    inputs[:, 5] *= 100
    weight[:, 5] /= 100
    inputs[40] *= 1e4
    inputs[41] = 0
    errors = compute_int8_errors(inputs, weight)
    assert errors.mean() < 0.03
    assert errors.max() < 0.1


def test_quantize_model_does_not_overflow_on_extreme_values():
    # The rotation spreads a single channel over its block, so every input and weight is at its maximum level.
    rows = torch.eye(32)[0].tile(16, 2)
    assert compute_int8_errors(rows, rows).max() < 0.02


@pytest.mark.parametrize("architecture", tiny_models.QUANTIZABLE_ARCHITECTURES)
def test_int8_scores_are_close_to_fp32_scores(architecture, probe_directory):
    questions = [
        f"{question_word} is {name}"
        for question_word in ("Who", "Where", "what")
        for name in ("Peru?", "Oz", "1989", "it?")
    ]
    scores, runner_types = [], set()
    for dtype in ("fp32", "int8"):
        with Gate(probe=probe_directory(architecture, int8=True), device="cpu", dtype=dtype) as gate:
            scores.append([result.score for result in gate.score(questions)])
            runner_types.add(type(gate.service.backend.model_runner.runner))
    assert 0 < np.abs(np.subtract(*scores)).mean() < np.std(scores[0]) / 3
    assert len(runner_types) == 1


def test_quantize_model_keeps_stacked_experts_in_bf16(probe_directory):
    questions = [f"Who is {7**power}?" for power in range(12)]
    with Gate(probe=probe_directory("qwen3_moe", int8=True), device="cpu", dtype="int8") as gate:
        parameters = gate.service.backend.model_runner.model.named_parameters()
        assert {parameter.dtype for name, parameter in parameters if ".experts." in name} == {torch.bfloat16}
        unbatched_scores = [gate.score(question).score for question in questions]
        assert [result.score for result in gate.score(questions)] == pytest.approx(unbatched_scores, abs=0.02)


class LinearExperts(nn.Module):
    """A linear layer for each expert, as in some remote code. A token's ID is the index of its expert."""

    def __init__(self):
        super().__init__()
        self.inputs = torch.randn(3, 32)
        self.experts = nn.ModuleList(nn.Linear(32, 32, dtype=torch.bfloat16) for _ in range(3))

    def forward(self, input_ids, use_cache=False):
        hidden_states = self.inputs[input_ids]
        # Expert 1 is called even without a token, and expert 2 is not.
        indices = [index for index in range(3) if index == 1 or index in input_ids]
        return torch.cat([self.experts[index](hidden_states[input_ids == index]) for index in indices])


def test_quantize_model_keeps_uncalibrated_experts_in_bf16():
    torch.manual_seed(0)
    model, token_ids = LinearExperts().requires_grad_(False), torch.tensor([[0, 1, 2]])
    expected = copy.deepcopy(model).float()(token_ids)
    quantize_model(model, [0, 0])
    assert [expert.weight.dtype for expert in model.experts[1:]] == [torch.bfloat16] * 2
    torch.testing.assert_close(model(token_ids), expected, atol=0.05, rtol=0)


def test_quantize_model_rejects_fp8_weights():
    model = SingleLinearModel(torch.ones(2, 32), torch.ones(32, 32))
    model.fp8_linear = FP8Linear(32, 32)
    with pytest.raises(ValueError, match="already quantized"):
        quantize_model(model, [0, 1])


def test_gate_reports_architecture_without_int8_support(probe_directory):
    with pytest.raises(ModelError, match=r"Can't run .* in int8"):
        Gate(probe=probe_directory("mamba", int8=True), device="cpu", dtype="int8")


def set_int8_metadata(probe, numeric_mode, passed):
    int8_check = (
        None if passed is None else Int8Check(passed=passed, rows=9, auroc_cost=0, mean_shift=0 if passed else 0.1)
    )
    return probe.replace_header(numeric_mode=numeric_mode, int8=int8_check)


@pytest.mark.parametrize(
    ("cpu_feature", "probe_states", "expected"),
    [
        ("avx2", [("fp32", True), ("bf16", True)], "int8"),
        ("avx2", [("fp32", True), ("fp32", False)], "fp32"),
        ("avx2", [("bf16", None)], "fp32"),
        ("avx512_bf16", [("bf16", True)], "int8"),
        ("avx512_bf16", [("bf16", False)], "bf16"),
        ("amx_bf16", [("bf16", True)], "int8"),
        ("amx_bf16", [("bf16", False)], "bf16"),
    ],
)
def test_select_dtype_auto_requires_support_from_every_probe(
    model_directory, monkeypatch, cpu_feature, probe_states, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, cpu_feature: True})
    monkeypatch.setattr("foreknow.models.device.is_onednn_supported", lambda dtype: True)
    probe = tiny_models.make_random_probe(model_directory())
    assert (
        select_dtype([set_int8_metadata(probe, *probe_state) for probe_state in probe_states], "cpu", "auto")
        == expected
    )


@pytest.mark.parametrize(("numeric_mode", "other_dtype", "expected"), [("int8", "bf16", True), ("bf16", "int8", False)])
def test_small_shift_allows_leaving_int8_but_not_selecting_it(model_directory, numeric_mode, other_dtype, expected):
    int8_check = Int8Check(passed=False, rows=9, auroc_cost=0, mean_shift=0.03)
    probe = tiny_models.make_random_probe(model_directory()).replace_header(numeric_mode=numeric_mode, int8=int8_check)
    assert probe.supports_dtype(other_dtype) is expected


@pytest.mark.parametrize(
    ("probe_state", "requested_dtype", "message"),
    [
        (("fp32", None), "int8", "was not validated in int8. Use --dtype fp32"),
        (("fp32", False), "int8", "failed validation in int8"),
        (("int8", False), "fp32", "failed validation in fp32. Use --dtype int8"),
    ],
)
def test_gate_rejects_unvalidated_dtype_before_loading_model(
    model_directory, tmp_path, monkeypatch, probe_state, requested_dtype, message
):
    monkeypatch.setattr(Checkpoint, "load_model", lambda *_: pytest.fail("the weights were loaded"))
    path = save_probe(set_int8_metadata(tiny_models.make_random_probe(model_directory()), *probe_state), tmp_path)
    with pytest.raises(ProbeError, match=message):
        Gate(probe=path, device="cpu", dtype=requested_dtype)


def test_compare_int8_scores_fails_on_auroc_loss_or_score_shift():
    labels = np.arange(100) >= 50
    scores = np.linspace(0.49, 0.51, 100)
    assert compare_int8_scores(scores, scores + 0.01, labels).passed
    assert not compare_int8_scores(scores, scores + 0.03, labels).passed
    assert not compare_int8_scores(scores, np.roll(scores, 10), labels).passed


def test_compare_int8_scores_fails_on_an_auroc_drop_only_if_it_is_significant():
    scores, labels = np.linspace(0.495, 0.505, 20), np.arange(20) >= 10
    one_swap = compare_int8_scores(scores, scores[[*range(9), 10, 9, *range(11, 20)]], labels)
    assert (one_swap.passed, one_swap.auroc_cost) == (True, 0.01)
    reversed_ranking = compare_int8_scores(scores, scores[::-1], labels)
    assert not reversed_ranking.passed
    assert reversed_ranking.mean_shift < 0.01
