"""The `Runner` protocol, which every runner implements, and its input type."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import torch

KVCache = Any  # An opaque handle to one sequence's cache. Each runner defines its type.

# With fewer rows than this, CUDA's reductions and matmuls switch to kernels with another summation order. For
# 16 rows without split-K, cuBLASLt also selects kernels that take up to nine times as long as those for 32.
MIN_GPU_ROW_COUNT = 32


def get_max_batch_size(device: torch.device) -> int:
    """Return the number of segments per step of a runner that batches them."""
    return 128 if device.type == "cpu" else 512


def get_step_token_limit(device: torch.device) -> int:
    """Return the prefill budget per step: enough tokens to saturate the matmuls, yet few enough for low latency."""
    return 256 if device.type == "cpu" else 4096


@dataclass(frozen=True)
class Segment:
    """The tokens that one sequence contributes to a forward pass: a prefill chunk, or a decode token and its draft."""

    kv_cache: KVCache
    token_ids: Sequence[int]
    needs_logits: bool = False
    # One for each of `FeatureSpec.token_positions`, relative to the segment's start. A span may extend outside it.
    pooling_spans: Sequence[range] = ()
    draft_length: int = 0  # Logits are also needed for this many tokens before the last.


def get_logit_indices(segments: Sequence[Segment]) -> list[int]:
    """Return the indices, among the concatenated tokens of `segments`, of the tokens whose logits are needed."""
    end_offsets = accumulate(len(segment.token_ids) for segment in segments)
    return [
        index
        for segment, end in zip(segments, end_offsets, strict=True)
        if segment.needs_logits
        for index in range(end - 1 - segment.draft_length, end)
    ]


class Runner(Protocol):
    """Executes forward passes and manages the KV caches of their sequences."""

    max_batch_size: int  # segments per forward pass
    max_prefill_tokens: int  # prompt tokens per forward pass
    supports_prefix_sharing: bool

    @property
    def bytes_per_token(self) -> int | None:
        """The KV cache size per token, or None if it is unknown."""

    def create_cache(self) -> KVCache: ...

    def fork_cache(self, kv_cache: KVCache) -> KVCache:
        """Return a cache with the contents of `kv_cache` that can be extended and released independently."""

    def fork_prefix(self, kv_cache: KVCache, token_count: int) -> KVCache | None:
        """Fork the first `token_count` tokens of `kv_cache`, or return None if this cache type can't be truncated."""

    def release_cache(self, kv_cache: KVCache) -> None: ...

    def run_segments(self, segments: Sequence[Segment]) -> torch.Tensor:
        """Run one forward pass, appending each segment to its KV cache.

        Returns:
            The next-token logits at `get_logit_indices`, [rows, vocab_size].
        """
