"""Compiles the decoder blocks, which fuses their norms, rotary embeddings, activations and residual additions."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import GradientCheckpointingLayer, PreTrainedModel

from foreknow.backends.pytorch.runners.static.projections import merge_projections
from foreknow.models.weights import has_quantized_layers

_INDUCTOR_OPTIONS: dict[str, Any] = {
    # Both would otherwise select kernels by timing them, so that the rounding could differ between two starts.
    "deterministic": True,
    "shape_padding": False,
}
_MAX_BLOCK_VARIANT_COUNT = 64  # over all models of the process; Gemma 4 has up to four


def should_compile_blocks(model: PreTrainedModel) -> bool:
    """Return whether compilation is worth its time. fp32 serves exact comparisons, and GPUs too old for Triton.

    Quantized layers are not compiled, because their weights can't be merged.
    """
    return model.device.type == "cuda" and model.dtype == torch.bfloat16 and not has_quantized_layers(model)


def compile_blocks(model: nn.Module) -> None:
    """Compile each block on its first call. Blocks of one structure share their code, for any number of tokens.

    That call raises if the block can't be traced or there is no compiler. Forward hooks are not compiled.
    """
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MAX_BLOCK_VARIANT_COUNT)
    compiled_forward = torch.compile(_call_forward, fullgraph=True, dynamic=False, options=_INDUCTOR_OPTIONS)
    for block in _iterate_blocks(model):
        merge_projections(block)
        block.forward = partial(_call_with_dynamic_token_axis, compiled_forward, block)


def restore_blocks(model: nn.Module) -> None:
    """Make the blocks run uncompiled again. Their projections stay merged."""
    for block in _iterate_blocks(model):
        vars(block).pop("forward", None)


def _iterate_blocks(model: nn.Module) -> Iterator[nn.Module]:
    return (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))


def _call_forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


def _call_with_dynamic_token_axis(forward: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Mark axis 1 of each [1, tokens, ...] argument, so that all batches run the same kernels and round alike."""
    for argument in tree_leaves((args, kwargs)):
        if isinstance(argument, torch.Tensor) and argument.ndim > 1:
            torch._dynamo.mark_dynamic(argument, 1)
    return forward(block, *args, **kwargs)
