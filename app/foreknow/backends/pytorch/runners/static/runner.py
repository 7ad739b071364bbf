"""`StaticRunner`: runs each step in a padded shape, and on CUDA replays the small ones as graphs."""

from collections.abc import Sequence
from functools import partial

import torch
from transformers import PreTrainedModel

from foreknow.backends.pytorch.runners.base import Segment, get_logit_indices, get_max_batch_size, get_step_token_limit
from foreknow.backends.pytorch.runners.kv_cache import PagedRunner
from foreknow.backends.pytorch.runners.static.attention import PagedAttention, current_attention
from foreknow.backends.pytorch.runners.static.batch import BatchShape, decode_batch, encode_batch
from foreknow.backends.pytorch.runners.static.graphs import GraphCache

_MAX_GRAPH_TOKEN_COUNT = 512  # A larger pass keeps the GPU busy for about as long as Python takes to launch it.


class StaticRunner(PagedRunner):
    """A `Runner` for models whose attention implementation is set to `STATIC_ATTENTION_IMPLEMENTATION`.

    It launches the same kernels with and without `graph_cache`, so a result doesn't depend on what was captured.
    """

    def __init__(self, model: PreTrainedModel, graph_cache: GraphCache | None) -> None:
        super().__init__()
        self.graph_cache = graph_cache
        self._captured_capacity = 0  # of the pool tensors that the graphs access
        self._model = model
        self._device = model.device
        self.max_batch_size = get_max_batch_size(self._device)
        self.max_prefill_tokens = get_step_token_limit(self._device)

    def run_segments(self, segments: Sequence[Segment]) -> torch.Tensor:
        shape, encoded_inputs = encode_batch(segments, self.extend_caches(segments))
        if self.graph_cache and self.kv_cache_pool.capacity != self._captured_capacity:
            self._captured_capacity = self.kv_cache_pool.capacity
            self.graph_cache.clear_graphs()
        if self.graph_cache and shape.token_count <= _MAX_GRAPH_TOKEN_COUNT:
            logits = self.graph_cache.run_pass(shape, encoded_inputs, partial(self._run_forward, shape))
        else:
            logits = self._run_forward(shape, encoded_inputs.to(self._device))
        return logits[: len(get_logit_indices(segments))]

    def _run_forward(self, shape: BatchShape, encoded_inputs: torch.Tensor) -> torch.Tensor:
        inputs = decode_batch(shape, encoded_inputs)
        reset_token = current_attention.set(PagedAttention(self.kv_cache_pool, inputs))
        try:
            logits: torch.Tensor = self._model(
                input_ids=inputs.token_ids[None],
                position_ids=inputs.position_ids[None],
                logits_to_keep=inputs.logit_indices,
                use_cache=False,
            ).logits
        finally:
            current_attention.reset(reset_token)
        return logits[0]
