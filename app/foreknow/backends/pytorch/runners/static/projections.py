"""Merges the linear layers that read one input, because one wide matmul uses a GPU's bandwidth better than several."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.functional import linear

_SIBLING_NAMES = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # in call order


@dataclass
class _MergedMatmul:
    weight: torch.Tensor
    pending: tuple[torch.Tensor, torch.Tensor] | None = None  # the input and the output, until the last slice is read


class _LinearSlice(nn.Linear):
    """The outputs `start` to `end` of a merged matmul, which runs when its first slice is called.

    A slice that is called with another input than the first computes its own output.
    """

    def __init__(self, matmul: _MergedMatmul, start: int, end: int) -> None:
        super().__init__(matmul.weight.shape[1], end - start, bias=False, device="meta")
        self.weight = nn.Parameter(matmul.weight[start:end], requires_grad=False)
        self._matmul, self._start, self._end = matmul, start, end

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        matmul = self._matmul
        if self._start == 0:
            matmul.pending = inputs, linear(inputs, matmul.weight)
        if matmul.pending is None or matmul.pending[0] is not inputs:
            return linear(inputs, self.weight)
        outputs = matmul.pending[1]
        if self._end == outputs.shape[-1]:
            matmul.pending = None
        return outputs[..., self._start : self._end]


def merge_projections(block: nn.Module) -> None:
    """Merge the query, key and value projections in `block`, and the gate and up projections, if they have no bias."""
    for module in list(block.modules()):
        for names in _SIBLING_NAMES:
            children: dict[str, Any] = dict(module.named_children())
            siblings = [(name, children[name]) for name in names if name in children]
            weights = {name: each.weight for name, each in siblings if type(each) is nn.Linear and each.bias is None}
            if len(weights) > 1 and len({weight.shape[1] for weight in weights.values()}) == 1:
                matmul, start = _MergedMatmul(torch.cat([*weights.values()])), 0
                for name, weight in weights.items():
                    setattr(module, name, _LinearSlice(matmul, start, start + len(weight)))
                    start += len(weight)
