"""Tiny randomly initialized checkpoints of each supported architecture, and random probes for them."""

from dataclasses import replace

import numpy as np
import torch
import transformers

from foreknow.core.features import LOGIT_FEATURE_NAMES, ActivationSite
from foreknow.core.prompt import PromptConfig
from foreknow.models.checkpoint import Checkpoint
from foreknow.models.ouro import OuroConfig, OuroForCausalLM
from foreknow.probe.probe import Calibration, DenseLayer, Int8Check, ModelIdentity, Probe, ProbeHeader
from tests.support.models.tiny_tokenizer import CHAT_TEMPLATE, VOCAB_SIZE, make_tokenizer

TOKEN_CONFIG = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3}
BASE_CONFIG = TOKEN_CONFIG | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    # Large enough that every token changes the hidden states, so that tests detect leakage between sequences.
    "initializer_range": 0.2,
}
# The smallest sizes that the fused int8 runner supports.
FUSED_SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.08}
GEMMA_CONFIG = BASE_CONFIG | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"] * 2}
INKLING_CONFIG = {name: value for name, value in BASE_CONFIG.items() if name != "intermediate_size"} | {
    "unpadded_vocab_size": VOCAB_SIZE,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 8,
    "sliding_window_size": 12,
    "d_rel": 4,
    "rel_extent": 16,
    "layer_types": ["hybrid_sliding", "hybrid"] * 2,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_layers_per_attn_res_block": 1,
    "loop_layer_index_start": 1,
    "loop_layer_index_end": 3,
    "loop_gate_rank": 4,
}

# test_architectures.py is parametrized over the packed and sequential architectures, but not over these.
EXTRA_ARCHITECTURES = {
    "qwen3_moe": BASE_CONFIG | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    **dict.fromkeys(["mistral", "qwen2", "smollm3"], BASE_CONFIG),
}
PACKED_ARCHITECTURES = {
    "llama": BASE_CONFIG,
    "qwen3": BASE_CONFIG,
    "gpt2": TOKEN_CONFIG | {"n_embd": 32, "n_layer": 4, "n_head": 4, "initializer_range": 0.2},
    "gemma4_unified": {"text_config": GEMMA_CONFIG | {"global_head_dim": 16, "num_kv_shared_layers": 2}},
    "ouro": BASE_CONFIG | {"num_hidden_layers": 2, "total_ut_steps": 4, "use_cache": False},
    "hrm_text": BASE_CONFIG | {"num_hidden_layers": 2, "num_key_value_heads": 4, "H_cycles": 2, "L_cycles": 2},
}
SEQUENTIAL_ARCHITECTURES = {
    "qwen3_5_text": BASE_CONFIG
    | {"layer_types": ["linear_attention", "full_attention"] * 2, "head_dim": 16}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "inkling2_loop_text": INKLING_CONFIG,
    "gemma2": GEMMA_CONFIG,  # soft-caps its attention logits
    "bloom": TOKEN_CONFIG | {"hidden_size": 32, "n_layer": 4, "n_head": 4, "initializer_range": 0.2},
    "mamba": TOKEN_CONFIG | {"hidden_size": 32, "num_hidden_layers": 4, "state_size": 4},
    # Stores its recurrent state in its modules, where sequences would overwrite each other's.
    "recurrent_gemma": BASE_CONFIG | {"block_types": ["recurrent", "attention"], "w_init_variance_scale": 1.0},
}
# Mamba accesses a linear layer's weight directly, bypassing its quantized `forward`.
QUANTIZABLE_ARCHITECTURES = [name for name in PACKED_ARCHITECTURES | SEQUENTIAL_ARCHITECTURES if name != "mamba"]


def save_model(
    directory, architecture="llama", seed=0, chat_template=CHAT_TEMPLATE, edit_model=lambda model: None, **config_fields
):
    """Save a randomly initialized checkpoint to `directory` and return the path as a string.

    `edit_model` may modify the model in place before it is saved. The `gpt2` checkpoint has no chat template.
    """
    torch.manual_seed(seed)
    if architecture == "ouro":
        model = OuroForCausalLM(OuroConfig(**PACKED_ARCHITECTURES["ouro"]))
    else:
        default_fields = (PACKED_ARCHITECTURES | SEQUENTIAL_ARCHITECTURES | EXTRA_ARCHITECTURES)[architecture]
        config = transformers.AutoConfig.for_model(architecture, **default_fields | config_fields)
        model = transformers.AutoModelForCausalLM.from_config(config)
    edit_model(model.requires_grad_(False))
    model.save_pretrained(directory)
    make_tokenizer(None if architecture == "gpt2" else chat_template).save_pretrained(directory)
    return str(directory)


def save_4bit_model(source_directory, directory):
    """Save a copy of a checkpoint that bitsandbytes has quantized to NF4, and return its path as a string."""
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(source_directory, quantization_config=config)
    model.save_pretrained(directory)
    make_tokenizer(CHAT_TEMPLATE).save_pretrained(directory)
    return str(directory)


def make_random_probe(
    model_directory,
    name="knows",
    layers=(1, 2),
    entropy_weight=0.0,
    threshold=0.5,
    scale=0.025,
    end_position="prompt_end",
    supports_int8=False,
    hidden_size=BASE_CONFIG["hidden_size"],
):
    """Create a linear probe with random weights for the checkpoint in `model_directory`.

    The default `scale` keeps scores from saturating at 0 or 1, where any two would compare equal. A non-zero
    `entropy_weight` makes the probe use the first-token features, which rules out an early exit.
    """
    sites = [ActivationSite(position, layer) for layer in layers for position in (end_position, "question_mean")]
    header = ProbeHeader(
        model=ModelIdentity(name=model_directory, revision=None, fingerprint=Checkpoint(model_directory).fingerprint),
        prompt=PromptConfig(),
        numeric_mode="fp32",
        int8=Int8Check(passed=True, rows=1, auroc_cost=0, mean_shift=0) if supports_int8 else None,
        sites=sites,
        first_token=bool(entropy_weight),
        calibration=Calibration(slope=1, intercept=0, threshold=threshold, error=0.25, coverage=0.5),
    )
    weights = np.random.default_rng(0).normal(0, scale, len(sites) * hidden_size)
    if entropy_weight:
        weights = np.concatenate([weights, [entropy_weight], np.zeros(len(LOGIT_FEATURE_NAMES) - 1 + hidden_size)])
    layer = DenseLayer(weights[None].astype(np.float32), np.array([-5 * entropy_weight], np.float32))
    return Probe(name, header, (layer,), np.array([0.2, 0.7], np.float32), np.array([False, True]), np.zeros(0, "u8"))


def force_answer(backend, text):
    """Patch `backend` so that it generates `text` for every prompt."""
    token_ids = (*backend.model_runner.tokenizer.encode_answer(text), TOKEN_CONFIG["eos_token_id"])
    add_request = backend.engine_core.add_request

    def add_forced_request(request):
        sampling_params = tuple(replace(params, forced_token_ids=token_ids) for params in request.sampling_params)
        add_request(replace(request, sampling_params=sampling_params))

    backend.engine_core.add_request = add_forced_request
