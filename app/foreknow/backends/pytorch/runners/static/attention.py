"""Paged attention with static shapes: gathers each segment's slots, and calls `scaled_dot_product_attention`.

Everything is computed on the device from `BatchInputs`, so a CUDA graph stays valid when their values change. It is
registered as a torch operator, which `torch.compile` calls without tracing it.
"""

from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from foreknow.backends.pytorch.runners.attention import build_additive_mask
from foreknow.backends.pytorch.runners.kv_cache import KVCachePool
from foreknow.backends.pytorch.runners.static.batch import BatchInputs, GroupInputs

STATIC_ATTENTION_IMPLEMENTATION = "foreknow_static"

_WINDOW_KEY_MULTIPLE = 128  # The attention kernel copies a mask whose rows are not aligned.


class PagedAttention:
    """The attention calls of one forward pass."""

    def __init__(self, kv_cache_pool: KVCachePool, inputs: BatchInputs) -> None:
        self._kv_cache_pool = kv_cache_pool
        self._inputs = inputs
        self._call_index = 0
        self._slots_and_masks: dict[tuple[int | None, int], list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def compute_output(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """Write `key` and `value` to the pool and attend over it, or over the last `window` positions.

        The inputs are [1, heads, tokens, head_dim] and the output is [1, tokens, heads, head_dim].
        """
        kv_tensors = self._kv_cache_pool.write_kv(self._call_index, self._inputs.new_slots, key, value)
        self._call_index += 1
        kv_head_count = key.shape[1]
        queries_per_kv_head = query.shape[1] // kv_head_count
        if (cache_key := (window, queries_per_kv_head)) not in self._slots_and_masks:
            self._slots_and_masks[cache_key] = [
                self._build_slots_and_mask(group, window, queries_per_kv_head, query.dtype)
                for group in self._inputs.groups
            ]
        # Heads that share a KV head are stacked along the query axis, which avoids repeating the keys and values.
        # `queries` and `outputs` are [tokens, queries_per_kv_head, kv_heads, head_dim].
        queries = torch.unflatten(query[0], 0, (kv_head_count, -1)).permute(2, 1, 0, 3)
        outputs = []
        for group, (slots, mask) in zip(self._inputs.groups, self._slots_and_masks[cache_key], strict=True):
            group_keys, group_values = (_gather_rows(states, slots) for states in kv_tensors)
            group_output = scaled_dot_product_attention(
                _gather_rows(queries, group.query_indices), group_keys, group_values, attn_mask=mask, scale=scale
            )
            outputs.append(group_output.transpose(1, 2).reshape(-1, *queries.shape[1:3], value.shape[3]))
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output.transpose(1, 2).index_select(0, self._inputs.output_indices).flatten(1, 2)[None]

    def _build_slots_and_mask(
        self, group: GroupInputs, window: int | None, queries_per_kv_head: int, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the slots that `group` attends to, [segments, keys], and its mask, [segments, 1, queries, keys]."""
        query_positions = self._inputs.position_ids[group.query_indices]
        slots = group.slots
        key_positions = torch.arange(slots.shape[1], device=slots.device)[None]
        if window is not None:
            key_count = window + query_positions.shape[1] - 1
            key_count += -key_count % _WINDOW_KEY_MULTIPLE
            if key_count < slots.shape[1]:  # Skip the keys before the first query's window.
                key_positions = key_positions[:, :key_count] + (query_positions[:, :1] - window + 1).clamp(min=0)
                slots = slots.gather(1, key_positions.clamp(max=slots.shape[1] - 1))
        # Padding keys have positions after every query's, so the causal mask excludes them.
        mask = build_additive_mask(query_positions[:, :, None] - key_positions[:, None], window, dtype)
        return slots, mask[:, None, :, None].expand(-1, -1, -1, queries_per_kv_head, -1).flatten(2, 3)


current_attention: ContextVar[PagedAttention] = ContextVar("foreknow_paged_attention")


def _gather_rows(states: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Gather each segment's `indices` from [rows, ..., kv_heads, head_dim] into [segments, kv_heads, -1, head_dim]."""
    return states.index_select(0, indices.flatten()).view(len(indices), -1, *states.shape[-2:]).transpose(1, 2)


@torch.library.custom_op("foreknow::paged_attention", mutates_args=())
def _run_paged_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, window: int | None
) -> torch.Tensor:
    return current_attention.get().compute_output(query, key, value, scale, window)


@_run_paged_attention.register_fake
def _create_empty_output(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, window: int | None
) -> torch.Tensor:
    return query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])


def _compute_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Ignores the other arguments: only a model that the packed runner has accepted gets this implementation."""
    return _run_paged_attention(query, key, value, scaling, sliding_window), None


AttentionInterface.register(STATIC_ATTENTION_IMPLEMENTATION, _compute_attention)
