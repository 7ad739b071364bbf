"""Selects the fastest runner that reproduces the logits of transformers' uncached forward pass."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

from foreknow.backends.pytorch.hooks import HiddenStateHooks
from foreknow.backends.pytorch.runners.attention import ATTENTION_IMPLEMENTATION
from foreknow.backends.pytorch.runners.base import Runner, Segment
from foreknow.backends.pytorch.runners.fused import FusedRunner, supports_fused_runner
from foreknow.backends.pytorch.runners.packed import PackedRunner
from foreknow.backends.pytorch.runners.sequential import SequentialRunner
from foreknow.backends.pytorch.runners.static.attention import STATIC_ATTENTION_IMPLEMENTATION
from foreknow.backends.pytorch.runners.static.compilation import compile_blocks, restore_blocks, should_compile_blocks
from foreknow.backends.pytorch.runners.static.graphs import GraphCache
from foreknow.backends.pytorch.runners.static.runner import StaticRunner
from foreknow.models.device import pack_weights, unpack_weights
from foreknow.models.quantization import Int8Linears
from foreknow.models.weights import has_quantized_layers

logger = logging.getLogger(__name__)

_PACKABLE_LAYER_TYPES = {"full_attention", "sliding_attention", "dummy"}
_STATIC_DEVICE_TYPES = {"cuda", "mps"}  # On a CPU, padding costs more than the attention calls that it saves.


@dataclass(frozen=True)
class ReferenceOutput:
    """An input and the output that a runner must reproduce for it."""

    token_ids: Sequence[int]
    logits: torch.Tensor  # [vocab_size], for the token after `token_ids`
    tolerance: float  # the limit on std(error) / std(logits)


def select_runner(
    model: PreTrainedModel, hooks: HiddenStateHooks, reference: ReferenceOutput, int8_linears: Int8Linears
) -> Runner:
    """Return the first runner that matches `reference`: fused, packed, sequential with and without prefix sharing.

    The last resort is the sequential runner without a cache. On a GPU, the static runner replaces the packed one if it
    also matches. Selecting either modifies `model` in place: it replaces the attention implementation, and the layout
    of the linear weights or the blocks' `forward`.
    """
    if fused_runner := _create_fused_runner(model, int8_linears, hooks, reference):
        return fused_runner
    original_attention = model.config._attn_implementation
    try:
        packed_runner = _create_packed_runner(model, reference)
    except Exception as error:  # An architecture can raise anything with a custom attention function.
        logger.warning("Falling back to the slower sequential runner (batch size 1): %s", error)
    else:
        if model.device.type in _STATIC_DEVICE_TYPES:
            return _create_static_runner(model, hooks, reference) or packed_runner
        return packed_runner
    unpack_weights(model)
    model.set_attn_implementation(original_attention)
    for supports_prefix_sharing in (True, False):
        runner = SequentialRunner(model, supports_prefix_sharing=supports_prefix_sharing, use_cache=True)
        with suppress(Exception):
            validate_runner(runner, reference)
            return runner
    logger.warning("The model's cache can't be isolated per request, so every token recomputes the whole sequence")
    return SequentialRunner(model, supports_prefix_sharing=False, use_cache=False)


def _create_fused_runner(
    model: PreTrainedModel, int8_linears: Int8Linears, hooks: HiddenStateHooks, reference: ReferenceOutput
) -> FusedRunner | None:
    """Return the fused runner if it supports `model` and matches `reference`."""
    if not (int8_linears and supports_fused_runner(model)):
        return None
    try:
        runner = FusedRunner(model, int8_linears, hooks)
        validate_runner(runner, reference)
    except (AttributeError, KeyError, ValueError) as error:  # transformers may have changed the model's structure.
        logger.warning("Falling back from the fused int8 runner to a slower one: %s", error)
        return None
    return runner


def _create_packed_runner(model: PreTrainedModel, reference: ReferenceOutput) -> PackedRunner:
    """Convert `model` for the packed runner and validate the result. Raises if the architecture is unsupported."""
    config = model.config.get_text_config()
    layer_types, layer_kwargs = get_layer_types_and_kwargs(config)
    if unsupported_types := set(layer_types) - _PACKABLE_LAYER_TYPES:
        raise ValueError(f"the model has {', '.join(sorted(unsupported_types))} layers")
    if not model._can_set_attn_implementation():
        raise ValueError("the model doesn't use transformers' AttentionInterface")
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        raise ValueError("the model's longrope position embeddings depend on the longest sequence in the batch")
    model.set_attn_implementation(ATTENTION_IMPLEMENTATION)
    if not has_quantized_layers(model):  # Those may keep their own tensor types in an `nn.Linear`.
        pack_weights(model)
    runner = PackedRunner(model)
    validate_runner(runner, reference)
    # The reference input is too short to detect a sliding window that the model applies only through its mask.
    configured_windows = {kwargs.get("sliding_window") for kwargs in layer_kwargs}
    if runner.sliding_windows - {None} != configured_windows - {None}:
        raise ValueError("the model doesn't pass sliding_window to its attention function")
    return runner


def _create_static_runner(
    model: PreTrainedModel, hooks: HiddenStateHooks, reference: ReferenceOutput
) -> StaticRunner | None:
    """Convert a model that the packed runner supports. If no variant matches `reference`, revert it and return None."""
    model.set_attn_implementation(STATIC_ATTENTION_IMPLEMENTATION)
    for is_compiled in (True, False) if should_compile_blocks(model) else (False,):
        try:
            if is_compiled:
                compile_blocks(model)
            runner = StaticRunner(model, GraphCache(hooks, model.device) if model.device.type == "cuda" else None)
            # A shape is captured on its second pass. Other tokens expose a graph that ignores its inputs.
            for _ in range(2):
                _compute_cached_logits(runner, reference.token_ids[::-1])
            validate_runner(runner, reference)
            return runner
        except Exception as error:  # Tracing an architecture can raise anything, and so can a missing compiler.
            fallback = "uncompiled decoder blocks" if is_compiled else "packed runner"
            logger.warning("Falling back to the slower %s: %s", fallback, error)
            restore_blocks(model)
    model.set_attn_implementation(ATTENTION_IMPLEMENTATION)
    return None


def validate_runner(runner: Runner, reference: ReferenceOutput) -> None:
    """Raise `ValueError` unless `runner` reproduces `reference` under the engine's access pattern."""
    logits = _compute_cached_logits(runner, reference.token_ids)
    expected_logits = reference.logits.float()
    relative_error = (logits.float() - expected_logits).std() / expected_logits.std()
    if not relative_error < reference.tolerance:  # also rejects NaN
        raise ValueError(
            f"cached logits differ from the uncached forward pass (relative error {float(relative_error):.3g}, "
            f"tolerance {reference.tolerance})"
        )


def _compute_cached_logits(runner: Runner, token_ids: Sequence[int]) -> torch.Tensor:
    """Run a prefix of `token_ids`, then an unrelated sequence, then the suffix on a fork of the prefix's cache."""
    prefix_length = len(token_ids) - (3 if runner.supports_prefix_sharing else 1)
    prefix_cache, unrelated_cache = runner.create_cache(), runner.create_cache()
    runner.run_segments([Segment(prefix_cache, token_ids[:prefix_length])])
    forked_cache = runner.fork_cache(prefix_cache)
    segments = [
        Segment(unrelated_cache, token_ids[::-1]),
        Segment(forked_cache, token_ids[prefix_length:], needs_logits=True),
    ]
    for start in range(0, len(segments), runner.max_batch_size):
        logits = runner.run_segments(segments[start : start + runner.max_batch_size])
    for kv_cache in (prefix_cache, unrelated_cache, forked_cache):
        runner.release_cache(kv_cache)
    return logits
