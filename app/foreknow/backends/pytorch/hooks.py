"""Forward hooks that pass each decoder block's output to a callback, which may end the forward pass early."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from foreknow.core.features import LayerIndex

HiddenStateCallback = Callable[[LayerIndex, torch.Tensor], None]


class EarlyExit(Exception):
    """Raised by a `HiddenStateCallback` to skip the remaining layers."""


class HiddenStateHooks:
    """Registers a permanent forward hook on each decoder block; inactive outside `capture_hidden_states`.

    A runner that doesn't call the blocks' Python code passes their outputs to `report_output` itself.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        # Blocks are numbered in order of first execution, which excludes those of vision and audio towers.
        self._layer_numbers: dict[nn.Module, int] = {}
        self._call_counts: Counter[nn.Module] = Counter()
        self._callback: HiddenStateCallback | None = None
        self._observed_layers: Collection[LayerIndex] | None = None
        for block in _find_decoder_blocks(model):
            block.register_forward_hook(self._report_block_output, with_kwargs=True)

    @contextmanager
    def capture_hidden_states(
        self, callback: HiddenStateCallback, layers: Collection[LayerIndex] | None = None
    ) -> Iterator[None]:
        """Call `callback` with the output of each of `layers`, or of every layer, during one forward pass.

        Layer 0 is the embeddings. Suppresses an `EarlyExit` that `callback` raises. Calls can be nested, and only the
        innermost is active.
        """
        outer_state = self._callback, self._observed_layers, self._call_counts
        self._callback, self._observed_layers, self._call_counts = callback, layers, Counter()
        try:
            with suppress(EarlyExit):
                yield
        finally:
            self._callback, self._observed_layers, self._call_counts = outer_state

    def is_observed(self, layer_index: LayerIndex) -> bool:
        return self._callback is not None and (self._observed_layers is None or layer_index in self._observed_layers)

    def report_output(self, layer_index: LayerIndex, layer_output: torch.Tensor) -> None:
        """Pass `layer_output` to the callback if it observes that layer. The callback must copy what it keeps."""
        if self._callback is not None and self.is_observed(layer_index):
            self._callback(layer_index, layer_output)

    def _report_block_output(
        self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if self._callback is None:
            return
        if not self._call_counts:  # The first block's input is the embeddings.
            self.report_output((0, 0), args[0] if args else kwargs["hidden_states"])
        layer = self._layer_numbers.setdefault(block, len(self._layer_numbers) + 1)
        loop = self._call_counts[block]
        self._call_counts[block] += 1
        self.report_output((layer, loop), output if isinstance(output, torch.Tensor) else output[0])


def _find_decoder_blocks(model: PreTrainedModel) -> list[nn.Module]:
    if blocks := list(_find_declared_blocks(model, set(model._no_split_modules or ()))):
        return blocks
    # Older architectures don't declare their block class, so fall back to the longest `ModuleList`.
    module_lists = [list(module) for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(module_lists, key=len, default=[])


def _find_declared_blocks(module: nn.Module, class_names: set[str]) -> Iterator[nn.Module]:
    for child in module.children():
        is_declared = isinstance(module, nn.ModuleList) and type(child).__name__ in class_names
        if is_declared or isinstance(child, GradientCheckpointingLayer):
            yield child
        else:
            yield from _find_declared_blocks(child, class_names)
