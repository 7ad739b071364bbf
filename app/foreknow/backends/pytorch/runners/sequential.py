"""The fallback runner for architectures that can't be packed: one sequence per pass, on the model's native cache.

Inputs are never padded, so no padding token can enter a recurrent state.
"""

import copy
import inspect
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from foreknow.backends.pytorch.runners.base import Segment, get_step_token_limit

_CACHE_PARAMETER_NAMES = ("cache", "cache_params", "past_key_values", "state")


@dataclass
class NativeCache:
    """The cache object that the model returned, and the tokens processed so far."""

    state: Any = None
    token_ids: tuple[int, ...] = ()


class SequentialRunner:
    """A `Runner` with batch size 1. With `use_cache=False`, every pass recomputes the whole sequence."""

    max_batch_size = 1
    bytes_per_token = None

    def __init__(self, model: PreTrainedModel, supports_prefix_sharing: bool, use_cache: bool) -> None:
        self.supports_prefix_sharing = supports_prefix_sharing
        # A cache that can only be extended one token at a time rules out chunked prefill too.
        self.max_prefill_tokens = get_step_token_limit(model.device) if supports_prefix_sharing else sys.maxsize
        self._use_cache = use_cache
        self._model = model
        parameters = inspect.signature(model.forward).parameters
        self._cache_parameter_name = next((name for name in _CACHE_PARAMETER_NAMES if name in parameters), "")
        # An index tensor, because given an integer count some models skip the upper layers for the other tokens.
        last_token_index = torch.tensor([-1], device=model.device)
        self._forward_kwargs = {"logits_to_keep": last_token_index} if "logits_to_keep" in parameters else {}

    def create_cache(self) -> NativeCache:
        return NativeCache()

    def fork_cache(self, kv_cache: NativeCache) -> NativeCache:
        return copy.deepcopy(kv_cache)

    def fork_prefix(self, kv_cache: NativeCache, token_count: int) -> None:
        return None

    def release_cache(self, kv_cache: NativeCache) -> None:
        kv_cache.state = None

    def run_segments(self, segments: Sequence[Segment]) -> torch.Tensor:
        (segment,) = segments
        kv_cache: NativeCache = segment.kv_cache
        kv_cache.token_ids += tuple(segment.token_ids)
        token_ids = segment.token_ids if self._use_cache else kv_cache.token_ids
        cache_kwargs = {} if kv_cache.state is None else {self._cache_parameter_name: kv_cache.state}
        input_ids = torch.tensor([token_ids], device=self._model.device)
        output = self._model(input_ids=input_ids, use_cache=self._use_cache, **cache_kwargs, **self._forward_kwargs)
        if self._use_cache:
            kv_cache.state = output[self._cache_parameter_name]
        logits: torch.Tensor = output.logits[:, -1]
        return logits if segment.needs_logits else logits[:0]
