"""The int8 CPU runner for Llama-style models. It runs their blocks in compiled kernels, instead of transformers' code.

A token's output is bit-identical in every batch and for every split of its sequence into segments.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from foreknow.backends.pytorch.hooks import HiddenStateHooks
from foreknow.backends.pytorch.runners.base import Segment, get_logit_indices, get_max_batch_size, get_step_token_limit
from foreknow.backends.pytorch.runners.kv_cache import PagedKVCache, PagedRunner
from foreknow.core.features import FloatArray
from foreknow.kernels.attention import SUPPORTED_HEAD_SIZES, AttentionShape
from foreknow.kernels.decoder import Decoder, DecoderBlock
from foreknow.kernels.linear import RMSNorm
from foreknow.kernels.matmul import INPUT_MULTIPLE, get_memory_bound_row_count
from foreknow.models.quantization import Int8Linears

FUSED_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # The others depend on the sequence length.


def supports_fused_runner(model: Any) -> bool:
    """Return whether the kernels implement every operation of the quantized `model`."""
    config = model.config
    # Remote code can change a model without changing its type.
    if config.model_type not in FUSED_MODEL_TYPES or not type(model).__module__.startswith("transformers.models."):
        return False
    shape = _get_attention_shape(model)
    sizes = config.hidden_size, config.intermediate_size, shape.head_count * shape.head_size
    return (
        config.hidden_act == "silu"
        and getattr(config, "is_causal", True)
        and config.rope_parameters["rope_type"] in _STATIC_ROPE_TYPES
        and shape.head_size in SUPPORTED_HEAD_SIZES
        and not any(size % INPUT_MULTIPLE for size in sizes)
    )


class FusedRunner(PagedRunner):
    """A `Runner` for a model that passes `supports_fused_runner`. It accepts segments with a `draft_length`.

    Attributes:
        memory_bound_row_count: A pass over this many tokens takes about as long as a pass over one.
    """

    def __init__(self, model: Any, int8_linears: Int8Linears, hooks: HiddenStateHooks) -> None:
        super().__init__()
        self.max_batch_size = get_max_batch_size(model.device)
        self.max_prefill_tokens = get_step_token_limit(model.device)
        self.memory_bound_row_count = get_memory_bound_row_count()
        self._hooks = hooks
        self._embedding, self._rotary_embedding = model.model.embed_tokens, model.model.rotary_emb
        self._final_norm, self._lm_head = _convert_norm(model.model.norm), int8_linears[(model.lm_head,)]
        self._vocab_size = model.lm_head.out_features
        blocks = [_convert_block(layer, int8_linears) for layer in model.model.layers]
        self._decoder = Decoder(blocks, _get_attention_shape(model), self._compute_rotary_table)

    @property
    def bytes_per_token(self) -> int:
        return self._decoder.bytes_per_token

    def remove_last_tokens(self, kv_cache: PagedKVCache, token_count: int) -> None:
        kept_count = len(kv_cache.slots) - token_count
        self.kv_cache_pool.free_slots(kv_cache.slots[kept_count:])
        kv_cache.slots = kv_cache.slots[:kept_count]

    def run_segments(self, segments: Sequence[Segment]) -> torch.Tensor:
        decoder = self._decoder
        self.extend_caches(segments)
        token_ids = torch.tensor([token_id for segment in segments for token_id in segment.token_ids])
        decoder.start_batch(
            self._embedding(token_ids).numpy(),
            [segment.kv_cache.slots for segment in segments],
            [len(segment.token_ids) for segment in segments],
            self.kv_cache_pool.capacity,
        )
        completed_count = 0
        for layer in range(decoder.block_count + 1):
            if self._hooks.is_observed((layer, 0)):
                decoder.run_blocks(completed_count, layer)
                completed_count = layer
                self._hooks.report_output((layer, 0), torch.from_numpy(decoder.hidden_states)[None])
        logit_indices = get_logit_indices(segments)
        if completed_count < decoder.block_count:
            final_states = decoder.run_final_blocks(completed_count, logit_indices)
        else:
            final_states = decoder.hidden_states[logit_indices]
        return torch.from_numpy(self._lm_head.compute_outputs(final_states, self._final_norm)[:, : self._vocab_size])

    def _compute_rotary_table(self, position_count: int) -> FloatArray:
        cosines, sines = self._rotary_embedding(torch.empty(0), torch.arange(position_count)[None])
        half_size = cosines.shape[-1] // 2  # The second half repeats the first.
        return np.concatenate([cosines[0, :, :half_size].numpy(), sines[0, :, :half_size].numpy()], axis=1)


def _get_attention_shape(model: Any) -> AttentionShape:
    head_size = model.model.layers[0].self_attn.head_dim
    return AttentionShape(model.config.num_attention_heads, model.config.num_key_value_heads, head_size)


def _convert_norm(*norms: Any) -> RMSNorm:
    return RMSNorm(np.concatenate([norm.weight.numpy() for norm in norms]), norms[0].variance_epsilon)


def _convert_block(layer: Any, int8_linears: Int8Linears) -> DecoderBlock:
    attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
    window_source = config if config.model_type == "mistral" else attention
    return DecoderBlock(
        attention_norm=_convert_norm(layer.input_layernorm),
        query_key_value=int8_linears[attention.q_proj, attention.k_proj, attention.v_proj],
        head_norm=_convert_norm(attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None,
        has_rotary=bool(getattr(attention, "use_rope", True)),
        attention_scale=attention.scaling,
        sliding_window=getattr(window_source, "sliding_window", None),
        attention_output=int8_linears[(attention.o_proj,)],
        mlp_norm=_convert_norm(layer.post_attention_layernorm),
        gate_up=int8_linears[mlp.gate_proj, mlp.up_proj],
        down=int8_linears[(mlp.down_proj,)],
    )
