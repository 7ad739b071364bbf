"""Captures forward passes as CUDA graphs, and replays them without running the model's Python code."""

import gc
import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from foreknow.backends.pytorch.hooks import HiddenStateHooks
from foreknow.core.features import LayerIndex

logger = logging.getLogger(__name__)

_MAX_CAPTURED_PASS_COUNT = 256
_MAX_SEEN_SHAPE_COUNT = 4096

ForwardFunction = Callable[[torch.Tensor], torch.Tensor]  # encoded inputs on the device -> logits


class _Stage(NamedTuple):
    """A graph that ends with the output of `layer_index` in `output`, or with the logits if that is None."""

    graph: torch.cuda.CUDAGraph
    layer_index: LayerIndex | None
    output: torch.Tensor


class _CapturedPass(NamedTuple):
    inputs: torch.Tensor
    stages: list[_Stage]


class GraphCache:
    """Runs forward passes, and replays those whose shape has occurred before. Evicts the least recently used.

    A pass is split into one graph for each layer that `hooks` observes. The hooks' callback runs between two graphs,
    and its `EarlyExit` skips the remaining ones.

    Attributes:
        is_enabled: Whether to use graphs. A failed capture sets it to False.
        replay_count: The passes that ran as graphs.
    """

    def __init__(self, hooks: HiddenStateHooks, device: torch.device) -> None:
        self.is_enabled = True
        self.replay_count = 0
        self._hooks = hooks
        self._device = device
        self._stream = torch.cuda.Stream(device)  # The default stream can't be captured.
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._layer_indices: list[LayerIndex] = []
        self._seen_shapes: set[Hashable] = set()
        self._passes: OrderedDict[Hashable, _CapturedPass] = OrderedDict()
        self._output_buffers: dict[tuple[torch.Size, torch.dtype], torch.Tensor] = {}

    def clear_graphs(self) -> None:
        """Discard all graphs. Required after a tensor that they access has been reallocated."""
        self._passes.clear()
        self._memory_pool = torch.cuda.graph_pool_handle()  # A pool can't be reused once its graphs are deleted.

    def run_pass(self, shape: Hashable, inputs: torch.Tensor, forward: ForwardFunction) -> torch.Tensor:
        """Return `forward(inputs)`, where `inputs` is a CPU tensor.

        `forward` must be idempotent, and launch the same kernels on the same memory for any `inputs` of one `shape`.
        """
        captured_pass = self._find_or_capture_pass(shape, inputs, forward) if self.is_enabled else None
        if captured_pass is None:
            return forward(inputs.to(self._device))
        self.replay_count += 1
        captured_pass.inputs.copy_(inputs)
        for graph, layer_index, output in captured_pass.stages:
            graph.replay()
            if layer_index is not None:
                self._hooks.report_output(layer_index, output)
        return output.clone()

    def _find_or_capture_pass(
        self, shape: Hashable, inputs: torch.Tensor, forward: ForwardFunction
    ) -> _CapturedPass | None:
        if (key := (shape, self._get_observed_layers())) in self._passes:
            self._passes.move_to_end(key)
            return self._passes[key]
        if shape not in self._seen_shapes:  # A capture takes as long as several passes, and many shapes never recur.
            if len(self._seen_shapes) == _MAX_SEEN_SHAPE_COUNT:
                self._seen_shapes.clear()
            self._seen_shapes.add(shape)
            return None
        device_inputs = inputs.to(self._device, copy=True)
        with self._use_capture_stream():
            self._warm_up_pass(device_inputs, forward)
            try:
                captured_pass = self._capture_pass(device_inputs, forward)
            except Exception as error:  # For example, the model reads a tensor's value in Python.
                logger.warning("Running without CUDA graphs, because a capture failed: %s", error)
                self.is_enabled = False
                self.clear_graphs()
                self._reset_capture_state(device_inputs)
                return None
        self._passes[shape, self._get_observed_layers()] = captured_pass
        if len(self._passes) > _MAX_CAPTURED_PASS_COUNT:
            self._passes.popitem(last=False)
        return captured_pass

    def _get_observed_layers(self) -> tuple[LayerIndex, ...]:
        return tuple(filter(self._hooks.is_observed, self._layer_indices))

    def _warm_up_pass(self, inputs: torch.Tensor, forward: ForwardFunction) -> None:
        """Run every layer, so that compilation and the allocation of persistent memory precede the capture."""
        layer_indices = []

        def record_layer(layer_index: LayerIndex, layer_output: torch.Tensor) -> None:
            layer_indices.append(layer_index)
            self._get_output_buffer(layer_output)

        with self._hooks.capture_hidden_states(record_layer):
            self._get_output_buffer(forward(inputs))
        self._layer_indices = layer_indices

    def _capture_pass(self, inputs: torch.Tensor, forward: ForwardFunction) -> _CapturedPass:
        stages: list[_Stage] = []
        graph: torch.cuda.CUDAGraph

        def begin_graph() -> torch.cuda.CUDAGraph:
            new_graph = torch.cuda.CUDAGraph()
            # Other threads of the process may use the GPU meanwhile.
            new_graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
            return new_graph

        def split_graph(layer_index: LayerIndex, layer_output: torch.Tensor) -> None:
            nonlocal graph
            stages.append(_Stage(graph, layer_index, self._get_output_buffer(layer_output).copy_(layer_output)))
            graph.capture_end()
            graph = begin_graph()

        with _disable_garbage_collection(), self._hooks.capture_hidden_states(split_graph, self._get_observed_layers()):
            graph = begin_graph()
            try:
                logits = forward(inputs)
                stages.append(_Stage(graph, None, self._get_output_buffer(logits).copy_(logits)))
            finally:
                graph.capture_end()
        return _CapturedPass(inputs, stages)

    def _reset_capture_state(self, inputs: torch.Tensor) -> None:
        """After a failed capture, torch's random generator rejects every call until another capture has ended."""
        self._capture_pass(inputs, torch.clone)

    def _get_output_buffer(self, output: torch.Tensor) -> torch.Tensor:
        """Return the buffer for outputs like `output`. All graphs share it, so none keeps its activations allocated."""
        if (key := (output.shape, output.dtype)) not in self._output_buffers:
            self._output_buffers[key] = output.new_empty(output.shape)
        return self._output_buffers[key]

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        engine_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(engine_stream)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            engine_stream.wait_stream(self._stream)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Destroying a graph, such as one of a closed backend, would invalidate a capture on the same thread."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
