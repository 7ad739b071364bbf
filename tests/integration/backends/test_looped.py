"""Looped models, which run their layers several times, and models with remote code."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from foreknow import Gate
from foreknow.core.features import ActivationSite
from foreknow.core.prompt import PromptConfig
from foreknow.errors import ModelError, ProbeError
from foreknow.models.checkpoint import Checkpoint
from foreknow.probe.file import save_probe
from foreknow.prompts.builder import PromptBuilder
from foreknow_training.extraction.loop_passes import count_passes, list_layer_indices
from foreknow_training.workflows.train import train_probes
from tests.support.models import tiny_models
from tests.support.servers import invoke_cli
from tests.support.training_runs import make_statement_rows, read_report

REMOTE_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker_path!r}).touch()

class CustomConfig(LlamaConfig):
    model_type = "custom"

class CustomModel(LlamaForCausalLM):
    config_class = CustomConfig
"""


def copy_checkpoint(source, destination, **config_overrides):
    shutil.copytree(source, destination)
    config_path = destination / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | config_overrides))
    return destination


def compute_ouro_reference_states(directory, token_ids):
    """Return the last token's hidden state after each block of each loop, concatenated.

    This independent implementation reads the weights by their published tensor names.
    """
    weights = load_file(Path(directory, "model.safetensors"))
    angles = torch.arange(len(token_ids))[:, None] / 1e6 ** (torch.arange(4) / 4)

    def apply_norm(states, name):
        return rms_norm(states, (32,), weights[f"{name}.weight"], 1e-6)

    def apply_linear(states, name):
        return states @ weights[f"{name}.weight"].T

    def apply_rope(states):
        first, second = states.chunk(2, -1)
        return torch.cat(
            [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1
        )

    def apply_attention(states, name):
        query, key, value = (
            apply_linear(states, f"{name}.{projection}_proj").view(len(states), -1, 8).transpose(0, 1)
            for projection in "qkv"
        )
        output = scaled_dot_product_attention(
            apply_rope(query), apply_rope(key), value, is_causal=True, enable_gqa=True
        )
        return apply_linear(output.transpose(0, 1).flatten(1), f"{name}.o_proj")

    def apply_mlp(states, name):
        gated_states = silu(apply_linear(states, f"{name}.gate_proj")) * apply_linear(states, f"{name}.up_proj")
        return apply_linear(gated_states, f"{name}.down_proj")

    residual = weights["model.embed_tokens.weight"][token_ids]
    last_token_states = []
    for _ in range(4):
        for layer in ("model.layers.0", "model.layers.1"):
            attention_output = apply_attention(apply_norm(residual, f"{layer}.input_layernorm"), f"{layer}.self_attn")
            residual = residual + apply_norm(attention_output, f"{layer}.input_layernorm_2")
            mlp_output = apply_mlp(apply_norm(residual, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
            residual = residual + apply_norm(mlp_output, f"{layer}.post_attention_layernorm_2")
            last_token_states.append(residual[-1])
        residual = apply_norm(residual, "model.norm")
    return torch.cat(last_token_states).numpy()


def test_ouro_features_match_reference_in_every_loop(tmp_path):
    def randomize_norms(model):
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)

    # The field names and values of the published config.json.
    config_fields = {"rope_parameters": None, "rope_scaling": None, "rope_theta": 1e6, "early_exit_threshold": 1.0}
    config_fields |= {"layer_types": ["full_attention"] * 2, "sliding_window": None, "use_sliding_window": False}
    source_directory = tiny_models.save_model(tmp_path / "source", "ouro", edit_model=randomize_norms)
    directory = str(copy_checkpoint(source_directory, tmp_path / "model", **config_fields))
    sites = tuple(ActivationSite("prompt_end", layer, loop) for loop in range(4) for layer in (1, 2))
    save_probe(tiny_models.make_random_probe(directory, layers=[1] * 4).replace_header(sites=sites), tmp_path)
    token_ids = PromptBuilder(Checkpoint(directory).tokenizer, PromptConfig(), 1000).encode_question("Who?").token_ids
    expected = compute_ouro_reference_states(directory, token_ids)
    with Gate(probe=tmp_path, device="cpu", dtype="fp32") as gate:
        np.testing.assert_allclose(gate.features(["Who?"])[0], expected, atol=1e-3)

    two_loop_directory = copy_checkpoint(directory, tmp_path / "two_loops", total_ut_steps=2)
    with pytest.raises(ProbeError, match="layer 1 in pass 3, which this model doesn't run"):
        Gate(two_loop_directory, tmp_path, device="cpu", dtype="fp32")
    early_exit_directory = copy_checkpoint(directory, tmp_path / "early_exit", early_exit_threshold=0.5)
    with pytest.raises(ModelError, match="early exit is unsupported"):
        Gate(early_exit_directory, tmp_path, device="cpu", dtype="fp32")


def test_pass_of_partly_looped_model_excludes_the_layers_after_the_loop(probe_directory):
    with Gate(probe=probe_directory("inkling2_loop_text"), device="cpu", dtype="fp32") as gate:
        sites = gate.service.backend.model_info.sites
    assert [list_layer_indices(sites, loop) for loop in range(count_passes(sites))] == [
        [(1, 0), (2, 0), (3, 0)],
        [(2, 1), (3, 1)],
        [(2, 2), (3, 2)],
    ]
    assert list_layer_indices(sites)[-1] == (4, 0)


@pytest.mark.parametrize("architecture", ["ouro", "hrm_text"])
def test_training_uses_requested_loop_and_reports_every_loop(model_directory, make_options, architecture):
    rows = [row | {"held_out": index // 4 % 3 == 0} for index, row in enumerate(make_statement_rows(45))]
    options = make_options(rows[::2], kind="truth", read_pass=2, sample=60, model=model_directory(architecture))
    (probe,) = train_probes(options)
    assert {site.loop for site in probe.header.sites} == {1}
    loop_metrics = read_report(options.out)["runs"]["truth"]["layer_map"]["question_end"]["passes"]
    assert [metrics["loop"] for metrics in loop_metrics] == [0, 1, 2, 3]
    assert 'aria-label="AUROC by pass"' in (options.out / "report.html").read_text()
    with Gate(probe=options.out, device="cpu", dtype="fp32") as gate:
        true_result, false_result = gate.verify(["BDCDBCB is yes yes.", "BDCDBCB is now now."])
    assert true_result.score > false_result.score


def test_remote_code_runs_only_with_trust_remote_code(model_directory, probe_directory, gate, tmp_path):
    auto_map = {"AutoConfig": "custom.CustomConfig", "AutoModelForCausalLM": "custom.CustomModel"}
    directory = copy_checkpoint(model_directory(), tmp_path / "model", model_type="custom", auto_map=auto_map)
    marker_path = tmp_path / "executed"
    (directory / "custom.py").write_text(REMOTE_CODE.format(marker_path=str(marker_path)))
    arguments = ("ask", "Who?", "--json", "--model", directory, "--probe", probe_directory(), "--dtype", "fp32")
    with pytest.raises(ModelError, match="add --trust-remote-code"):
        invoke_cli(*arguments)
    assert not marker_path.exists()
    result = json.loads(invoke_cli(*arguments, "--trust-remote-code").stdout)
    assert marker_path.exists()
    assert result["score"] == pytest.approx(gate.score("Who?").score, abs=1e-4)


def test_ouro_falls_back_to_builtin_implementation_if_remote_code_fails(
    model_directory, probe_directory, tmp_path, caplog
):
    auto_map = {"AutoConfig": "legacy.Config", "AutoModelForCausalLM": "legacy.Ouro"}
    directory = copy_checkpoint(model_directory("ouro"), tmp_path / "model", auto_map=auto_map)
    marker_path = tmp_path / "executed"
    (directory / "legacy.py").write_text(f"open({str(marker_path)!r}, 'w').close()\nraise KeyError('default')")
    scores = []
    for is_trusted in (False, True):
        with Gate(directory, probe_directory("ouro"), device="cpu", dtype="fp32", trust_remote_code=is_trusted) as gate:
            scores.append(gate.score("Who?").score)
        assert marker_path.exists() == ("Ouro's remote code failed" in caplog.text) == is_trusted
    assert scores[0] == scores[1]
