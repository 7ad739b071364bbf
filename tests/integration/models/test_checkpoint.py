"""A checkpoint's files either load as the model that a probe was trained on, or are rejected."""

import json
import os
import shutil
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from foreknow import Gate
from foreknow.core.prompt import PromptConfig
from foreknow.datafiles.questions import Question
from foreknow.errors import ModelError, ProbeError
from foreknow.loading import (
    get_model_identity,
    load_bundled_grounded_probe,
    load_checkpoint_and_probes,
    open_checkpoint,
)
from foreknow.models.checkpoint import Checkpoint
from foreknow.probe import bundled
from foreknow.probe.file import save_probe
from foreknow_training.extraction.extractor import ActivationExtractor
from tests.support.models import tiny_models

PROJECTION_NAME = "model.layers.1.self_attn.q_proj"
UNREFERENCED_SHARD = "model-00002-of-00002.safetensors"


@pytest.fixture
def directory(model_directory, tmp_path):
    """A mutable copy of the tiny Llama checkpoint."""
    return Path(shutil.copytree(model_directory(), tmp_path / "model"))


def save_current_probe(directory):
    """Save a probe with the identity that training records for `directory` as it is now."""
    probe = tiny_models.make_random_probe(str(directory)).replace_header(
        model=get_model_identity(Checkpoint(str(directory)))
    )
    return save_probe(probe, directory.parent / "probes")


def update_config(directory, **fields):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def update_tensors(directory, compute_updates):
    tensors = {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}
    save_file(tensors | compute_updates(tensors), directory / "model.safetensors", {"format": "pt"})


def compute_score(directory, probe_path):
    with Gate(directory, probe_path, device="cpu", dtype="fp32") as gate:
        return gate.score("Who?").score


def extract_features(directory, output_directory):
    """Run training's extraction on one question, caching in `output_directory`, and return its features."""
    checkpoint = Checkpoint(str(directory))
    with closing(ActivationExtractor(checkpoint, PromptConfig(), output_directory, "cpu", "fp32")) as extractor:
        extraction = extractor.extract_questions([Question("Who?", answers=("Ida",))])
    store = extraction.activations
    feature_spec = tiny_models.make_random_probe(str(directory)).feature_spec
    return store.read_features(feature_spec, store.get_record_indices(extraction.activation_keys))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rope_parameters": {"rope_theta": 500}}, r"rope_parameters.rope_theta is 500, expected 10000.0"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, r'factor is 2.0.*rope_type is "linear"'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5, expected null"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"num_hidden_layers": 3}, "num_hidden_layers"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "granite"}, "model_type"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quant_method"),
    ],
)
def test_loading_rejects_config_change_and_names_field(directory, fields, message):
    probe_path = save_current_probe(directory)
    update_config(directory, **fields)
    with pytest.raises(ProbeError, match=rf"in its config\.json \(.*{message}"):
        load_checkpoint_and_probes(str(directory), [probe_path])


def test_loading_rejects_context_length_change_with_dynamic_rope(directory):
    update_config(directory, rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    probe_path = save_current_probe(directory)
    update_config(directory, max_position_embeddings=512)
    with pytest.raises(ProbeError, match="max_position_embeddings is 512, expected 1024"):
        load_checkpoint_and_probes(str(directory), [probe_path])


def test_loading_rejects_text_config_change(model_directory, tmp_path):
    directory = Path(shutil.copytree(model_directory("gemma4_unified"), tmp_path / "model"))
    probe_path = save_current_probe(directory)
    config = AutoConfig.from_pretrained(directory)
    config.save_pretrained(directory)
    assert load_checkpoint_and_probes(str(directory), [probe_path])
    config.get_text_config().rope_parameters["sliding_attention"]["rope_theta"] = 500.0
    config.save_pretrained(directory)
    with pytest.raises(ProbeError, match=r"rope_parameters\.sliding_attention\.rope_theta is 500"):
        load_checkpoint_and_probes(str(directory), [probe_path])


def test_loading_accepts_equivalent_config_and_weights(directory, tmp_path):
    # The format of transformers 4, with third-party metadata.
    legacy_fields = {"rope_parameters": None, "rope_theta": 10000, "rope_scaling": {"type": "linear", "factor": 2.0}}
    update_config(directory, **legacy_fields, head_dim=None, unsloth_version="1", _name_or_path="/home/ida/model")
    probe_path = save_current_probe(directory)
    assert b"/home/ida" not in probe_path.read_bytes()
    copy_directory = tmp_path / "copy"
    AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16).save_pretrained(
        copy_directory, max_shard_size="30KB"
    )
    tiny_models.make_tokenizer(tiny_models.CHAT_TEMPLATE).save_pretrained(copy_directory)
    update_config(copy_directory, use_cache=False, pad_token_id=3, attention_dropout=0.1, max_position_embeddings=512)
    update_config(
        copy_directory, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}, unsloth_version="2"
    )
    assert load_checkpoint_and_probes(str(copy_directory), [probe_path])


def test_loading_accepts_config_fields_added_or_renamed_by_transformers(directory, monkeypatch):
    class UpgradedConfig(LlamaConfig):
        attention_temperature: float = 1.0
        norm_epsilon: float = 1e-5

        def __post_init__(self, **kwargs):
            self.norm_epsilon = vars(self).pop("rms_norm_eps")
            super().__post_init__(**kwargs)

    probe_path = save_current_probe(directory)
    monkeypatch.setattr(AutoConfig, "from_pretrained", lambda path, **_: UpgradedConfig.from_pretrained(path))
    update_config(directory, attention_temperature=1.0)
    checkpoint, _ = load_checkpoint_and_probes(str(directory), [probe_path])
    assert isinstance(checkpoint.config, UpgradedConfig)


def test_loading_rejects_invalid_recorded_config(directory):
    identity = get_model_identity(Checkpoint(str(directory))).model_copy(update={"config": "{"})
    probe_path = save_probe(
        tiny_models.make_random_probe(str(directory)).replace_header(model=identity), directory.parent
    )
    with pytest.raises(ProbeError, match="the recorded config is invalid"):
        load_checkpoint_and_probes(str(directory), [probe_path])


def test_bundled_probes_reject_rope_change_in_local_copy(tmp_path):
    for file in open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").directory.iterdir():
        (shutil.copyfile if file.name == "config.json" else os.symlink)(file, tmp_path / file.name)
    update_config(tmp_path, rope_theta=10000)
    with pytest.raises(ProbeError, match="rope_theta is 10000, expected 100000"):
        load_checkpoint_and_probes(str(tmp_path), [])
    assert not load_bundled_grounded_probe(Checkpoint(str(tmp_path)), [], "fp32")


@pytest.mark.parametrize(("probe_names", "expected_count"), [([], 9), (["knows-fast"], 1)])
def test_loading_reads_only_selected_bundled_probes(monkeypatch, probe_names, expected_count):
    load_probes = Mock(wraps=bundled.load_probes)
    monkeypatch.setattr(bundled, "load_probes", load_probes)
    _, probes = load_checkpoint_and_probes("huggingfacetb/smollm2-135m-instruct", list(map(Path, probe_names)))
    assert len(probes) == load_probes.call_count == expected_count


@pytest.mark.parametrize("missing_name", [None, "trees", "tokenizer.json"])
def test_cached_commit_is_downloaded_only_if_incomplete(tmp_path, monkeypatch, missing_name):
    original = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    repository = original.directory.parents[1]
    ignore_missing = shutil.ignore_patterns(*filter(None, [missing_name]))
    shutil.copytree(repository, tmp_path / repository.name, ignore=ignore_missing, copy_function=os.symlink)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    download = Mock(return_value=original.directory)

    def download_unless_local(*arguments, **options):
        return (snapshot_download if options.get("local_files_only") else download)(*arguments, **options)

    monkeypatch.setattr("foreknow.models.checkpoint.snapshot_download", download_unless_local)
    assert Checkpoint(original.name, original.revision).revision == original.revision
    assert download.called == bool(missing_name)


def test_config_change_invalidates_activations_but_not_answers(directory, tmp_path, fast_training):
    original_features = extract_features(directory, tmp_path / "run")
    answers = (tmp_path / "run/answers.jsonl").read_bytes()
    update_config(directory, rope_parameters={"rope_theta": 500})
    new_features = extract_features(directory, tmp_path / "run")
    assert not np.allclose(new_features, original_features, atol=0.01)
    np.testing.assert_allclose(new_features, extract_features(directory, tmp_path / "uncached"), atol=1e-4)
    assert (tmp_path / "run/answers.jsonl").read_bytes() == answers


def test_loading_rejects_swapped_tensors(directory):
    probe_path = save_current_probe(directory)
    first, second = (f"model.layers.{index}.mlp.up_proj.weight" for index in (1, 2))
    update_tensors(directory, lambda tensors: {first: tensors[second], second: tensors[first]})
    with pytest.raises(ProbeError, match="the same values are in other tensors"):
        load_checkpoint_and_probes(str(directory), [probe_path])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, rf"ignores 1 of .* such as {PROJECTION_NAME}\.weight_scale"),
        ({"quantization_config": {"quant_method": "unknown-fp8"}}, "doesn't support its quant_method, 'unknown-fp8'"),
    ],
)
def test_load_model_rejects_fp8_weights_with_ignored_scales(directory, config, message):
    def quantize_tensors(tensors):
        scale = tensors[f"{PROJECTION_NAME}.weight"].abs().max() / 448
        weight = (tensors[f"{PROJECTION_NAME}.weight"] / scale).to(torch.float8_e4m3fn)
        return {f"{PROJECTION_NAME}.weight": weight, f"{PROJECTION_NAME}.weight_scale": scale}

    update_tensors(directory, quantize_tensors)
    update_config(directory, **config)
    with pytest.raises(ModelError, match=message):
        compute_score(directory, save_current_probe(directory))


@pytest.mark.parametrize("prefix", ["model.", ""])  # transformers adds a missing prefix
@pytest.mark.parametrize("name", ["q_proj.bias", "q_proj.lora_A.weight", "q_norm.weight"])
def test_load_model_rejects_ignored_layer_tensors(directory, prefix, name):
    update_tensors(directory, lambda _: {f"{prefix}layers.1.self_attn.{name}": torch.ones(32)})
    with pytest.raises(ModelError, match=name):
        compute_score(directory, save_current_probe(directory))


def test_load_model_accepts_tensors_that_do_not_affect_output(directory):
    expected = compute_score(directory, save_current_probe(directory))
    names = ["v_head.summary.weight", "model.visual.blocks.0.proj.weight", "model.layers.4.eh_proj.weight"]
    names += ["model.layers.1.self_attn.masked_bias", f"{PROJECTION_NAME}._extra_state"]
    update_tensors(directory, lambda _: {name: torch.ones(32) for name in names})
    assert compute_score(directory, save_current_probe(directory)) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["adapter_config.json", "adapter_model.safetensors"], "PEFT adapter.*merge_and_unload"),
        (["shard-00001-model-00001-of-00001.safetensors"], "distributed checkpoint"),
    ],
)
def test_checkpoint_rejects_adapters_and_distributed_shards(directory, names, message):
    probe_path = save_current_probe(directory)
    for name in names:
        (directory / name).write_text("{}")
    with pytest.raises(ModelError, match=message):
        load_checkpoint_and_probes(str(directory), [probe_path])


@pytest.mark.parametrize("layout", ["single", "sharded", "explicit", "pickle"])
def test_fingerprint_ignores_unreferenced_shard(directory, layout):
    probe_path = save_current_probe(directory)
    expected = compute_score(directory, probe_path)
    weights_path = directory / "model.safetensors"
    if layout == "sharded":
        model = AutoModelForCausalLM.from_pretrained(directory)
        model.save_pretrained(directory, max_shard_size="30KB")
        weights_path.unlink(missing_ok=True)
    elif layout == "explicit":
        weights_path.rename(directory / "tuned.safetensors")
        update_config(directory, transformers_weights="tuned.safetensors")
    elif layout == "pickle":
        torch.save(load_file(weights_path), directory / "pytorch_model.bin")
        weights_path.unlink()
    save_file({"model.norm.weight": torch.zeros(32)}, directory / UNREFERENCED_SHARD)
    assert compute_score(directory, probe_path) == expected


def test_extraction_ignores_unreadable_unreferenced_shard(directory, tmp_path, fast_training):
    (directory / UNREFERENCED_SHARD).write_bytes(b"truncated")
    assert extract_features(directory, tmp_path / "run").size


def test_checkpoint_error_names_missing_shard(directory):
    (directory / "model.safetensors").rename(directory / "model-00001-of-00002.safetensors")
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": UNREFERENCED_SHARD}}))
    with pytest.raises(ModelError, match=f"{UNREFERENCED_SHARD} is missing"):
        Checkpoint(str(directory))


def test_legacy_fingerprint_keeps_probes_and_answers_valid(directory, tmp_path, fast_training):
    """The legacy fingerprint covers every weight file, so it equals that of one file with all of their tensors."""
    unreferenced_tensors = {"v_head.weight": torch.zeros(32)}
    merged_directory = Path(shutil.copytree(directory, tmp_path / "merged"))
    update_tensors(merged_directory, lambda _: unreferenced_tensors)
    probe_path = save_probe(tiny_models.make_random_probe(str(merged_directory)), tmp_path)  # records no config
    extract_features(merged_directory, tmp_path / "run")
    answers = (tmp_path / "run/answers.jsonl").read_bytes()
    save_file(unreferenced_tensors, directory / UNREFERENCED_SHARD)
    assert compute_score(directory, probe_path) == compute_score(merged_directory, probe_path)
    extract_features(directory, tmp_path / "run")
    assert (tmp_path / "run/answers.jsonl").read_bytes() == answers


def test_extraction_rejects_reasoning_output_before_storing_answers(model_directory, tmp_path):
    with closing(
        ActivationExtractor(Checkpoint(model_directory()), PromptConfig(), tmp_path, "cpu", "fp32")
    ) as extractor:
        tiny_models.force_answer(extractor.engine.backend, "<think>\nOkay, so")
        with pytest.raises(ModelError, match="starts its answers with reasoning"):
            extractor.extract_questions([Question("Who?", ("Okay",))])
    assert not (tmp_path / "answers.jsonl").exists()
