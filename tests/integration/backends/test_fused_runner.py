"""The fused int8 runner: agreement with transformers, independence of the batch, and its cached weights."""

import numpy as np
import pytest
import torch

from foreknow.backends.pytorch.model_runner import ModelRunner
from foreknow.backends.pytorch.runners.base import Segment
from foreknow.backends.pytorch.runners.fused import FusedRunner
from foreknow.core.features import ActivationSite, FeatureSpec
from foreknow.errors import ModelError
from foreknow.models import quantization
from foreknow.models.checkpoint import Checkpoint
from tests.support.models.tiny_models import FUSED_SIZES, save_model
from tests.support.models.tiny_tokenizer import VOCAB_SIZE

pytestmark = pytest.mark.skipif(not quantization.supports_int8(torch.device("cpu")), reason="requires AVX2")

SLIDING_LAYERS = {
    "use_sliding_window": True,
    "sliding_window": 13,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
CONFIG_FIELDS = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0},
    },
    "mistral": {"sliding_window": 13},
    "qwen2": SLIDING_LAYERS,
    "qwen3": {"tie_word_embeddings": True},
    "smollm3": SLIDING_LAYERS,
}
TOKEN_IDS = np.random.default_rng(0).integers(5, VOCAB_SIZE, 60).tolist()


def randomize_vectors(model):
    """Biases start at 0 and norm weights at 1, which would hide their omission."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter) * 0.3)


def load_runner(directory, dtype="int8"):
    return ModelRunner(Checkpoint(directory), "cpu", dtype)


def compute_outputs(model_runner):
    """Return the logits after `TOKEN_IDS`, then their mean state at each layer."""
    sites = tuple(ActivationSite("question_mean", layer) for layer in range(5))
    segment = Segment(model_runner.create_kv_cache(()), TOKEN_IDS, True, [range(20, 60)])
    output = model_runner.forward([segment], FeatureSpec(sites, uses_first_token=True))
    return [output.logits[0].numpy(), *output.hidden_states[0]]


@pytest.fixture(scope="module")
def llama_directory(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("fused"), **FUSED_SIZES)


@pytest.mark.parametrize("model_type", CONFIG_FIELDS)
def test_fused_runner_matches_fp32(model_type, tmp_path):
    directory = save_model(
        tmp_path, model_type, edit_model=randomize_vectors, **FUSED_SIZES, **CONFIG_FIELDS[model_type]
    )
    model_runner = load_runner(directory)
    assert isinstance(model_runner.runner, FusedRunner)
    expected_outputs = compute_outputs(load_runner(directory, "fp32"))
    for actual, expected in zip(compute_outputs(model_runner), expected_outputs, strict=True):
        assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "fields",
    [
        {"hidden_act": "gelu"},
        {"intermediate_size": 96},
        {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}},
    ],
)
def test_unsupported_variant_uses_another_runner(fields, tmp_path, caplog):
    assert not isinstance(load_runner(save_model(tmp_path, **FUSED_SIZES | fields)).runner, FusedRunner)
    assert "fused" not in caplog.text


def test_logits_are_identical_in_every_batch_and_after_the_pool_grows(llama_directory):
    model_runner = load_runner(llama_directory)
    expected = compute_outputs(model_runner)[0]
    random = np.random.default_rng(0)
    initial_capacity = model_runner.runner.kv_cache_pool.capacity
    for _ in range(5):
        kv_cache = model_runner.create_kv_cache(())
        for chunk in np.split(TOKEN_IDS, sorted(random.choice(range(1, 60), 4, replace=False))):
            other_segment = Segment(model_runner.create_kv_cache(()), [7] * random.integers(1, 300))
            logits = model_runner.forward([other_segment, Segment(kv_cache, chunk.tolist(), True)]).logits
        np.testing.assert_array_equal(logits[0], expected)
    assert model_runner.runner.kv_cache_pool.capacity > initial_capacity


def test_second_start_reuses_the_quantized_weights(llama_directory, monkeypatch):
    expected = compute_outputs(load_runner(llama_directory))[0]
    monkeypatch.delattr(quantization, "_quantize_matrices")
    np.testing.assert_array_equal(compute_outputs(load_runner(llama_directory))[0], expected)


def test_changed_weights_are_quantized_again(tmp_path):
    def negate_head(model):
        model.lm_head.weight.neg_()

    logits = compute_outputs(load_runner(save_model(tmp_path, seed=11, **FUSED_SIZES)))[0]
    save_model(tmp_path, seed=11, edit_model=negate_head, **FUSED_SIZES)
    np.testing.assert_array_equal(compute_outputs(load_runner(str(tmp_path)))[0], -logits)


def test_weights_that_change_during_quantization_are_rejected(tmp_path, monkeypatch):
    quantize_weights = quantization._quantize_weights

    def quantize_and_touch(*arguments):
        (tmp_path / "model.safetensors").touch()
        return quantize_weights(*arguments)

    monkeypatch.setattr(quantization, "_quantize_weights", quantize_and_touch)
    with pytest.raises(ModelError, match="changed"):
        load_runner(save_model(tmp_path, seed=12, **FUSED_SIZES))
