"""Attention over a `KVCachePool`, registered with transformers' `AttentionInterface` for the packed runner.

The runner partitions a batch into attention groups. Each group is one `scaled_dot_product_attention` call per layer.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from foreknow.backends.pytorch.runners.base import Segment
from foreknow.backends.pytorch.runners.kv_cache import KVCachePool

ATTENTION_IMPLEMENTATION = "foreknow"


class UnsupportedAttentionError(Exception):
    """The model's attention needs a feature that this implementation lacks."""


def compute_position_ids(segments: Sequence[Segment]) -> NDArray[np.int64]:
    """Return each token's position in its sequence. The KV caches must already include the segments' slots."""
    return np.concatenate([np.arange(-len(segment.token_ids), 0) + len(segment.kv_cache.slots) for segment in segments])


def build_additive_mask(distances: torch.Tensor, sliding_window: int | None, dtype: torch.dtype) -> torch.Tensor:
    """Return -inf where `distances`, a query's position minus a key's, is negative or outside the window, else 0."""
    is_masked = distances < 0
    if sliding_window is not None:
        is_masked |= distances >= sliding_window
    return torch.zeros_like(is_masked, dtype=dtype).masked_fill_(is_masked, -torch.inf)


class AttentionGroup:
    """The queries, keys and mask of one attention call.

    Args:
        query_indices: Selects the group's queries from the tokens of the forward pass.
        slots: [keys], the pool slots of the keys and values.
        distances: [queries, keys], the query's position minus the key's. Negative entries are masked.
    """

    def __init__(self, query_indices: slice, slots: torch.Tensor, distances: torch.Tensor) -> None:
        self.query_indices = query_indices
        self.slots = slots
        self._distances = distances
        self._mask_cache: dict[tuple[int | None, int], torch.Tensor] = {}

    def get_mask(self, sliding_window: int | None, queries_per_kv_head: int, dtype: torch.dtype) -> torch.Tensor:
        """Return the additive causal mask, tiled `queries_per_kv_head` times along the query axis."""
        cache_key = sliding_window, queries_per_kv_head
        if cache_key not in self._mask_cache:
            mask = build_additive_mask(self._distances, sliding_window, dtype)
            self._mask_cache[cache_key] = mask.tile(queries_per_kv_head, 1)
        return self._mask_cache[cache_key]

    def gather_states(self, states: torch.Tensor) -> torch.Tensor:
        """Gather keys or values from the pool's [slots, kv_heads, head_dim] into [1, kv_heads, keys, head_dim]."""
        return states.index_select(0, self.slots).transpose(0, 1)[None]


def build_packed_group(segments: Sequence[Segment], token_offset: int, device: torch.device) -> AttentionGroup:
    """Group adjacent segments into one call over the union of their slots. The mask isolates the sequences.

    `token_offset` is the index of the first segment's first token in the forward pass.
    """
    key_counts = [len(segment.kv_cache.slots) for segment in segments]
    query_counts = [len(segment.token_ids) for segment in segments]
    segment_indices = np.arange(len(segments))
    slots = np.concatenate([segment.kv_cache.slots for segment in segments])
    if len(segments) > 1:
        slots, key_indices = np.unique(slots, return_inverse=True)
    else:  # Keep the keys in position order, so that the summation order doesn't depend on slot allocation.
        key_indices = np.arange(len(slots))
    key_positions = np.empty(len(slots), np.int32)
    key_positions[key_indices] = np.concatenate([np.arange(key_count) for key_count in key_counts])
    is_key_in_sequence = np.zeros((len(segments), len(slots)), bool)
    is_key_in_sequence[segment_indices.repeat(key_counts), key_indices] = True
    distances = compute_position_ids(segments).astype(np.int32)[:, None] - key_positions
    distances = np.where(is_key_in_sequence[segment_indices.repeat(query_counts)], distances, -1)
    return AttentionGroup(
        query_indices=slice(token_offset, token_offset + sum(query_counts)),
        slots=torch.from_numpy(slots).to(device),
        distances=torch.from_numpy(distances).to(device),
    )


@dataclass
class ForwardContext:
    """The attention metadata of one forward pass."""

    kv_cache_pool: KVCachePool
    new_slots: torch.Tensor  # the slot of each input token
    groups: list[AttentionGroup]
    sliding_windows: set[int | None]  # collects the `sliding_window` arguments that the model passes
    call_index: int = 0  # of the next attention call


_forward_context: ContextVar[ForwardContext] = ContextVar("foreknow_forward_context")


@contextmanager
def set_forward_context(context: ForwardContext) -> Iterator[None]:
    """Make `context` available to the model's attention calls for the duration of one forward pass."""
    reset_token = _forward_context.set(context)
    try:
        yield
    finally:
        _forward_context.reset(reset_token)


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
    """Write `key` and `value` to the pool and attend over it.

    The inputs are [1, heads, tokens, head_dim] and the output is [1, tokens, heads, head_dim].
    """
    context = _forward_context.get()
    if context.call_index == len(context.kv_cache_pool.tensors):  # Validate each attention call once.
        extra_tensor_names = {name for name, argument in kwargs.items() if torch.is_tensor(argument)} - {"position_ids"}
        if extra_tensor_names or attention_mask is not None or kwargs.get("softcap"):
            raise UnsupportedAttentionError(f"{type(module).__name__} uses an attention bias, sinks or soft-capping")
        context.sliding_windows.add(sliding_window)
    token_count = len(context.new_slots)  # any further tokens are padding
    cached_keys, cached_values = context.kv_cache_pool.write_kv(
        context.call_index, context.new_slots, key[:, :, :token_count], value[:, :, :token_count]
    )
    context.call_index += 1
    _, head_count, padded_token_count, head_dim = query.shape
    kv_head_count = key.shape[1]
    output = query.new_zeros(padded_token_count, head_count, value.shape[3])
    for group in context.groups:
        group_queries = query[0, :, group.query_indices]
        # Heads that share a KV head are stacked along the query axis, which avoids repeating the keys and values.
        group_output = scaled_dot_product_attention(
            group_queries.reshape(1, kv_head_count, -1, head_dim),
            group.gather_states(cached_keys),
            group.gather_states(cached_values),
            attn_mask=group.get_mask(sliding_window, head_count // kv_head_count, query.dtype),
            scale=scaling,
        )
        output[group.query_indices] = group_output.reshape(*group_queries.shape[:-1], -1).transpose(0, 1)
    return output[None], None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _compute_attention)
