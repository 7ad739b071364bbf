"""Loads a model and runs the forward pass that scoring, generation and training all share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch

from foreknow.backends.pytorch.hooks import EarlyExit, HiddenStateHooks
from foreknow.backends.pytorch.runners.base import KVCache, Segment, get_logit_indices
from foreknow.backends.pytorch.runners.selection import ReferenceOutput, select_runner
from foreknow.backends.pytorch.sampler import Sampler
from foreknow.config import DType
from foreknow.core.features import PROMPT_TOKEN_POSITIONS, ActivationSite, FeatureSpec, FloatArray, LayerIndex
from foreknow.errors import ModelError
from foreknow.models.checkpoint import Checkpoint
from foreknow.models.device import LOAD_DTYPES, resolve_device, resolve_dtype, select_cuda_kernels
from foreknow.models.quantization import Int8Linears, quantize_model

# The token axis of the hidden states is identified by its length. No other axis is likely to have a prime length.
_REFERENCE_TOKEN_COUNT = 11


@dataclass(frozen=True)
class ForwardOutput:
    """The result of `ModelRunner.forward`.

    Attributes:
        hidden_states: [segments with `pooling_spans`, sites, hidden_size]. Each segment's contribution to the mean
            over its spans; summing over the chunks of a prompt gives the mean.
        logits: [rows, vocab_size], at `get_logit_indices`; or None after an early exit.
        token_states: For each of `token_layers`, the state behind each of those rows.
    """

    hidden_states: FloatArray
    logits: torch.Tensor | None
    token_states: Mapping[LayerIndex, FloatArray]

    def get_token_states(self, row_index: int, layers: Sequence[LayerIndex]) -> FloatArray | None:
        """Return a copy of the states behind one row of `logits`, [layers, hidden_size], or None for no `layers`."""
        return np.array([self.token_states[layer][row_index] for layer in layers]) if layers else None


class ModelRunner:
    """A loaded model, its hidden-state hooks and the `Runner` that executes its batches. Not thread-safe."""

    @torch.inference_mode()
    def __init__(self, checkpoint: Checkpoint, device: str = "auto", dtype: DType = "auto") -> None:
        self.device = resolve_device(device)
        self.dtype = resolve_dtype(dtype, self.device)
        self.tokenizer = checkpoint.tokenizer
        self.model = checkpoint.load_model(self.device, LOAD_DTYPES[self.dtype])
        self.vocab_size = len(cast(torch.nn.Embedding, self.model.get_input_embeddings()).weight)
        if self.device.type == "cuda":
            select_cuda_kernels(self.model)
        int8_linears: Int8Linears = {}
        if self.dtype == "int8":
            calibration_token_ids = self.tokenizer.encode_calibration_chat()[: checkpoint.max_model_length]
            try:
                int8_linears = quantize_model(self.model, calibration_token_ids, checkpoint)
            except Exception as error:  # An architecture that accesses layer weights directly can raise anything.
                raise ModelError(f"Can't run {checkpoint.name} in int8: {error}", "dtype") from error
        self.max_model_length = checkpoint.max_model_length
        self._hooks = HiddenStateHooks(self.model)
        self._prefix_caches: dict[tuple[int, ...], KVCache] = {}

        config_eos = self.model.generation_config.eos_token_id
        config_eos_token_ids = {config_eos} if isinstance(config_eos, int) else set(config_eos or ())
        self.eos_token_ids = self.tokenizer.get_eos_token_ids() | config_eos_token_ids

        token_ids = self.tokenizer.encode_sample_text()[:_REFERENCE_TOKEN_COUNT]
        logits, shapes = self._run_reference_pass(token_ids, checkpoint.name)
        self._layer_depths = {layer_index: depth for depth, layer_index in enumerate(shapes)}
        self._token_axis = shapes[0, 0].index(len(token_ids))
        self.hidden_size = shapes[0, 0].numel() // len(token_ids)
        self.sites = tuple(
            ActivationSite(position, *layer_index) for position in PROMPT_TOKEN_POSITIONS for layer_index in shapes
        )
        self.first_token_feature_count = len(self.compute_first_token_features(Sampler(logits[0, -1:]), 0))
        tolerance = 1e-3 if self.dtype == "fp32" else 0.1
        reference = ReferenceOutput(token_ids, logits[0, -1], tolerance)
        self.runner = select_runner(self.model, self._hooks, reference, int8_linears)

    @property
    def bytes_per_token(self) -> int:
        """The KV cache size per token; an estimate if the runner uses the model's native cache."""
        return self.runner.bytes_per_token or 2 * len(self._layer_depths) * self.hidden_size * self.model.dtype.itemsize

    @property
    def prefix_token_count(self) -> int:
        """The total length of the shared prefixes that `create_kv_cache` has computed."""
        return sum(map(len, self._prefix_caches))

    @torch.inference_mode()
    def compute_first_token_features(self, sampler: Sampler, row: int) -> FloatArray:
        """Compute `ProbeFeatures.first_token_features`: the logit features, then the greedy token's embedding."""
        greedy_token_id = torch.tensor([[sampler.sample_token(row, temperature=0, uniform=0)]], device=self.device)
        embedding = self.model.get_input_embeddings()(greedy_token_id).flatten().float().cpu()
        return np.concatenate([sampler.compute_logit_features(row), embedding.numpy()], dtype=np.float32)

    @torch.inference_mode()
    def create_kv_cache(self, prefix_token_ids: tuple[int, ...]) -> KVCache:
        """Create the KV cache of a new sequence. The caller must release it.

        It contains `prefix_token_ids` if the runner supports prefix sharing, and is empty otherwise. Each distinct
        prefix is computed once and never evicted.
        """
        if not prefix_token_ids or not self.runner.supports_prefix_sharing:
            return self.runner.create_cache()
        if prefix_token_ids not in self._prefix_caches:
            kv_cache = self.runner.create_cache()
            self.runner.run_segments([Segment(kv_cache, prefix_token_ids)])
            self._prefix_caches[prefix_token_ids] = kv_cache
        return self.runner.fork_cache(self._prefix_caches[prefix_token_ids])

    @torch.inference_mode()
    def forward(
        self,
        segments: Sequence[Segment],
        feature_spec: FeatureSpec | None = None,
        should_continue: Callable[[FloatArray], bool] = lambda hidden_states: True,
        token_layers: Collection[LayerIndex] = (),
    ) -> ForwardOutput:
        """Run one forward pass over `segments`, pooling the hidden states at the sites of `feature_spec`.

        `should_continue` receives `ForwardOutput.hidden_states` as soon as the deepest site is computed. If it returns
        False, the pass exits early: the segments' KV caches then lack the remaining layers.
        """
        sites = feature_spec.sites if feature_spec else ()
        token_positions = feature_spec.token_positions if feature_spec else ()
        layer_indices = {(site.layer, site.loop) for site in sites}
        deepest_layer_index = max(layer_indices, key=self._layer_depths.__getitem__, default=None)
        pooling_weights = self._build_pooling_weights(segments, len(token_positions))
        pooled_states: dict[LayerIndex, torch.Tensor] = {}
        hidden_states = np.zeros((pooling_weights.shape[1], 0, self.hidden_size), np.float32)
        logits = None
        logit_indices = get_logit_indices(segments)
        if self.runner.max_batch_size == 1:  # Without a cache, the segment's tokens follow all earlier ones.
            logit_indices = [-1] * len(logit_indices)
        token_states: dict[LayerIndex, torch.Tensor] = {}

        def pool_layer_output(layer_index: LayerIndex, layer_output: torch.Tensor) -> None:
            nonlocal hidden_states
            if layer_index in token_layers:
                token_states[layer_index] = layer_output.movedim(self._token_axis, 0)[logit_indices].flatten(1)
            if layer_index in layer_indices:
                unpadded_output = layer_output.movedim(self._token_axis, 0)[: pooling_weights.shape[-1]]
                pooled_states[layer_index] = pooling_weights @ unpadded_output.flatten(1).float()
            if layer_index == deepest_layer_index:
                site_states = [
                    pooled_states[site.layer, site.loop][token_positions.index(site.token)] for site in sites
                ]
                hidden_states = torch.stack(site_states, dim=1).cpu().numpy()
                if not should_continue(hidden_states):
                    raise EarlyExit

        with self._hooks.capture_hidden_states(pool_layer_output, {*layer_indices, *token_layers}):
            logits = self.runner.run_segments(segments)
        token_arrays = {layer_index: states.float().cpu().numpy() for layer_index, states in token_states.items()}
        return ForwardOutput(hidden_states, logits, token_arrays)

    def _run_reference_pass(
        self, token_ids: Sequence[int], model_name: str
    ) -> tuple[torch.Tensor, dict[LayerIndex, torch.Size]]:
        """Run transformers' uncached forward pass. Return the logits and the layer shapes, in execution order."""
        shapes: dict[LayerIndex, torch.Size] = {}

        def record_shape(layer_index: LayerIndex, layer_output: torch.Tensor) -> None:
            shapes[layer_index] = layer_output.shape

        try:
            with self._hooks.capture_hidden_states(record_shape):
                logits = self.model(input_ids=torch.tensor([token_ids], device=self.device), use_cache=False).logits
        except Exception as error:  # Remote code written for another transformers version can raise anything.
            raise ModelError(f"Can't run {model_name}: {type(error).__name__}: {error}", "model") from error
        if not shapes:
            raise ModelError(f"Can't find the decoder blocks of {model_name}", "model")
        return logits, shapes

    def _build_pooling_weights(self, segments: Sequence[Segment], span_count: int) -> torch.Tensor:
        """Build the weights that mean-pool each span: [span_count, segments with `pooling_spans`, batch tokens]."""
        row_count = sum(bool(segment.pooling_spans) for segment in segments)
        token_count = sum(len(segment.token_ids) for segment in segments)
        weights = np.zeros((span_count, row_count, token_count), np.float32)
        row = token_offset = 0
        for segment in segments:
            for span_index, span in enumerate(segment.pooling_spans):
                segment_weights = weights[span_index, row, token_offset : token_offset + len(segment.token_ids)]
                segment_weights[max(span.start, 0) : max(span.stop, 0)] = 1 / len(span)
            if segment.pooling_spans:
                row += 1
            token_offset += len(segment.token_ids)
        return torch.from_numpy(weights).to(self.device)
