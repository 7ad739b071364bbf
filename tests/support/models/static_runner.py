"""Runs the static runner on a CPU, optionally with an emulation of CUDA graphs."""

from contextlib import nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves

from foreknow.backends.pytorch.runners import selection
from foreknow.backends.pytorch.runners.static.attention import current_attention


def select_static_runner_on_cpu():
    """Return a context manager in which a model on a CPU gets the static runner and dense weights, as on a GPU."""
    return mock.patch.multiple(selection, _STATIC_DEVICE_TYPES={"cpu"}, pack_weights=lambda model: None)


class EmulatedGraph(TorchDispatchMode):
    """Like `torch.cuda.CUDAGraph`, replays the captured operators on the captured tensors, and runs no other code."""

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.foreknow.paged_attention.default:
            with self:
                return current_attention.get().compute_output(*args)
        output = operator(*args, **kwargs or {})
        if isinstance(output, int | float) or operator is torch.ops.aten.nonzero.default:
            raise RuntimeError(f"{operator} synchronizes with the device during a capture")
        self._calls.append((operator, args, kwargs or {}, output))
        return output

    def capture_begin(self, pool, capture_error_mode):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def replay(self):
        for operator, args, kwargs, output in self._calls:
            for captured, actual in zip(tree_leaves(output), tree_leaves(operator(*args, **kwargs)), strict=True):
                if captured.data_ptr() != actual.data_ptr():  # neither a view nor modified in place
                    captured.copy_(actual)


def emulate_cuda_graphs():
    """Return a context manager in which a `GraphCache` works on a CPU."""
    return mock.patch.multiple(
        torch.cuda,
        CUDAGraph=EmulatedGraph,
        Stream=mock.Mock(),
        current_stream=mock.Mock(),
        graph_pool_handle=mock.Mock(),
        is_current_stream_capturing=is_in_torch_dispatch_mode,
        stream=nullcontext,
    )
