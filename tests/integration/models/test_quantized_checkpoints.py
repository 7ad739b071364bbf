"""A quantized checkpoint runs as transformers runs it; other formats and device maps are rejected with the cause."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from foreknow import Gate
from foreknow.backends.pytorch.model_runner import ModelRunner
from foreknow.backends.pytorch.runners.base import Segment
from foreknow.backends.pytorch.runners.packed import PackedRunner
from foreknow.errors import InvalidRequestError, ModelError, ProbeError
from foreknow.models.checkpoint import Checkpoint
from tests.support.models import tiny_models


@pytest.fixture(scope="module")
def quantized_directory(model_directory, tmp_path_factory):
    return tiny_models.save_4bit_model(model_directory(), tmp_path_factory.mktemp("quantized"))


def test_4bit_checkpoint_is_batched_and_matches_transformers(quantized_directory):
    token_ids = list(range(5, 25))
    model_runner = ModelRunner(Checkpoint(quantized_directory), "cpu", "fp32")
    assert isinstance(model_runner.runner, PackedRunner)
    logits = model_runner.forward([Segment(model_runner.create_kv_cache(()), token_ids, needs_logits=True)]).logits
    expected = AutoModelForCausalLM.from_pretrained(quantized_directory)(torch.tensor([token_ids])).logits[:, -1]
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_4bit_checkpoint_rejects_int8_and_probes_of_original(quantized_directory, probe_directory):
    with pytest.raises(ModelError, match="already quantized; use --dtype bf16"):
        ModelRunner(Checkpoint(quantized_directory), "cpu", "int8")
    with pytest.raises(ProbeError, match="differs from that in its weights"):
        Gate(quantized_directory, probe_directory())


@pytest.mark.parametrize(("method", "package"), [("gptq", "optimum"), ("awq", "gptqmodel")])
def test_format_without_its_package_names_the_package(model_directory, tmp_path, method, package):
    config_path = Path(shutil.copytree(model_directory(), tmp_path / "model")) / "config.json"
    quantization = {"quantization_config": {"quant_method": method, "bits": 4}}
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | quantization))
    with pytest.raises(ModelError, match=f"pip install {package}"):
        ModelRunner(Checkpoint(str(config_path.parent)), "cpu", "fp32")


def test_gguf_is_rejected_without_download(mock_hub, tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    mock_hub.repositories["ida/model-GGUF"] = {"main": {"model-Q4_K_M.gguf": b"GGUF", "config.json": b"{}"}}
    mock_hub.repositories["ida/bare-GGUF"] = {"main": {"model-Q4_K_M.gguf": b"GGUF"}}
    for model in (tmp_path, tmp_path / "model-Q4_K_M.gguf", *mock_hub.repositories):
        with pytest.raises(ModelError, match="GGUF format, which is not supported"):
            Checkpoint(str(model))
    assert mock_hub.downloads == ["config.json"]


@pytest.mark.parametrize("device", ["cuda:0,cuda:1", "balanced"])
def test_device_map_is_rejected_with_alternatives(probe_directory, device):
    with pytest.raises(InvalidRequestError, match=r"doesn't split it across GPUs.*--workers"):
        Gate(probe=probe_directory(), device=device)


def test_model_too_large_for_device_is_rejected_with_alternatives(model_directory, monkeypatch):
    def raise_out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(PreTrainedModel, "to", raise_out_of_memory)
    with pytest.raises(ModelError, match=r"doesn't fit in the free memory of cpu.*4-bit"):
        ModelRunner(Checkpoint(model_directory()), "cpu", "fp32")
