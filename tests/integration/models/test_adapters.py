"""A LoRA adapter runs as PEFT runs it, under its own fingerprint, or is rejected with the cause."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from foreknow import Gate
from foreknow.errors import ModelError, ProbeError
from foreknow.loading import load_checkpoint_and_probes
from foreknow.models.checkpoint import Checkpoint
from foreknow.probe.file import save_probe
from tests.support.models import tiny_models
from tests.support.models.mock_hub import compute_commit, read_files

TOKEN_IDS = torch.arange(5, 25)[None]


def save_adapter(base_directory, directory, **fields):
    """Save an adapter with random weights, and return PEFT's unmerged model."""
    torch.manual_seed(0)
    config = LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "down_proj"]} | fields)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base_directory), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory, save_embedding_layers=False)
    return model.eval().requires_grad_(False)


def update_adapter_config(directory, **fields):
    path = directory / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def load_model(model):
    return Checkpoint(str(model)).load_model(torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module")
def saved_adapter(model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("adapter")
    return directory, save_adapter(model_directory(), directory)


@pytest.fixture
def directory(saved_adapter, tmp_path):
    return Path(shutil.copytree(saved_adapter[0], tmp_path / "adapter"))


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    "fields",
    [
        {"use_dora": True, "use_rslora": True},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [5, 6]},
    ],
)
def test_merged_model_with_tied_embeddings_matches_peft(tmp_path, fields):
    base_directory = tiny_models.save_model(tmp_path / "base", tie_word_embeddings=True)
    expected = save_adapter(base_directory, tmp_path / "adapter", **fields)(TOKEN_IDS).logits
    torch.testing.assert_close(load_model(tmp_path / "adapter")(TOKEN_IDS).logits, expected, atol=1e-3, rtol=0)


def test_adapter_on_quantized_model_matches_peft(model_directory, tmp_path):
    base_directory = tiny_models.save_4bit_model(model_directory(), tmp_path / "base")
    expected = save_adapter(base_directory, tmp_path / "adapter")(TOKEN_IDS).logits
    torch.testing.assert_close(load_model(tmp_path / "adapter")(TOKEN_IDS).logits, expected, atol=1e-3, rtol=0)


def test_gate_serves_adapter_as_its_merged_copy(model_directory, directory, tmp_path, gate):
    merged_directory = Path(shutil.copytree(model_directory(), tmp_path / "merged"))
    save_adapter(model_directory(), tmp_path / "unused").merge_and_unload().save_pretrained(merged_directory)
    results = []
    for model in (directory, merged_directory):
        probe_path = save_probe(tiny_models.make_random_probe(str(model), entropy_weight=0.5), tmp_path / "probes")
        with Gate(probe=probe_path, device="cpu", dtype="fp32") as model_gate:
            results.append(model_gate.generate("Who?", threshold=0, max_tokens=4))
    assert (results[0].score, results[0].answer) == (pytest.approx(results[1].score, abs=1e-4), results[1].answer)
    assert abs(results[0].score - gate.score("Who?").score) > 1e-3


def test_fingerprint_covers_base_model_tensors_and_settings(model_directory, directory, tmp_path):
    def get_weights_hash():
        return Checkpoint(str(directory)).fingerprint.weights

    hashes = [Checkpoint(model_directory()).fingerprint.weights, get_weights_hash()]
    update_adapter_config(directory, peft_version="9", target_modules=["down_proj", "q_proj"])
    assert get_weights_hash() == hashes[-1]
    update_adapter_config(directory, lora_alpha=16)
    hashes.append(get_weights_hash())
    tensors = load_file(directory / "adapter_model.safetensors")
    save_file({name: -tensor for name, tensor in tensors.items()}, directory / "adapter_model.safetensors")
    hashes.append(get_weights_hash())
    update_adapter_config(directory, base_model_name_or_path=tiny_models.save_model(tmp_path / "other", seed=1))
    assert len({*hashes, get_weights_hash()}) == 5


def test_adapter_rejects_probes_of_base_model(model_directory, directory, tmp_path):
    """With an unreferenced shard, a probe without a recorded config could match by the legacy fingerprint."""
    base_directory = Path(shutil.copytree(model_directory(), tmp_path / "base"))
    shutil.copy(base_directory / "model.safetensors", base_directory / "model-copy.safetensors")
    update_adapter_config(directory, base_model_name_or_path=str(base_directory))
    probe_path = save_probe(tiny_models.make_random_probe(str(base_directory)), tmp_path)
    with pytest.raises(ProbeError, match="differs from that in its weights"):
        load_checkpoint_and_probes(str(directory), [probe_path])


def test_adapter_tokenizer_replaces_that_of_base_model(directory):
    tiny_models.make_tokenizer(tiny_models.CHAT_TEMPLATE + "Answer:").save_pretrained(directory)
    assert Checkpoint(str(directory)).tokenizer.effective_template.endswith("Answer:")


def test_hub_adapter_loads_pinned_base_model(mock_hub, model_directory, saved_adapter, directory):
    update_adapter_config(directory, base_model_name_or_path="ida/base", revision="v1")
    mock_hub.repositories["ida/base"] = {"v1": read_files(Path(model_directory()))}
    mock_hub.repositories["ida/adapter"] = {"main": read_files(directory)}
    checkpoint = Checkpoint("ida/adapter")
    assert (checkpoint.name, checkpoint.revision) == ("ida/adapter", compute_commit(read_files(directory)))
    expected = saved_adapter[1](TOKEN_IDS).logits
    torch.testing.assert_close(load_model("ida/adapter")(TOKEN_IDS).logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "only LORA is supported"),
        ({"task_type": "SEQ_CLS"}, "expected 'CAUSAL_LM'"),
        ({"alora_invocation_tokens": [5]}, "only after its invocation tokens"),
        ({"base_model_name_or_path": "/missing/base"}, "/missing/base, the base_model_name_or_path"),
        ({"target_modules": ["q_proj"]}, "unexpected adapter keys"),
        ({"target_modules": ["q_proj", "down_proj", "v_proj"]}, "missing adapter keys"),
        ({"r": 4}, "size mismatch"),
    ],
)
def test_unusable_adapter_is_rejected_with_cause(directory, fields, message):
    update_adapter_config(directory, **fields)
    with pytest.raises(ModelError, match=message):
        load_model(directory)


def test_adapter_without_peft_names_the_extra(directory, monkeypatch):
    monkeypatch.setattr("foreknow.models.adapter.find_spec", lambda name: None)
    with pytest.raises(ModelError, match="`lora` extra"):
        Checkpoint(str(directory))
