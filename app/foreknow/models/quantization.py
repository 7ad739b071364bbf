"""int8 weight and activation quantization for x86 CPUs, on the kernels in `foreknow.kernels`.

Activations have a few outlier channels, which would leave the other channels only one or two of the 255 quantization
levels. So each channel is first divided by a smoothing scale, and each block of channels is mixed by a Hadamard
rotation. The inverse of both is folded into the weights. Activations are then quantized with a per-token scale, and
integer accumulation is exact, so the result is batch-invariant.
"""

import json
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers import Conv1D, PreTrainedModel

from foreknow.core.features import FloatArray
from foreknow.kernels.activations import INT8_MAX, ROTATION_BLOCK_SIZE
from foreknow.kernels.jit.compiler import get_instruction_sets
from foreknow.kernels.linear import Int8Linear
from foreknow.kernels.matmul import INPUT_MULTIPLE, PackedWeight
from foreknow.models.checkpoint import Checkpoint
from foreknow.models.disk_cache import NamedArrays, load_or_create_arrays
from foreknow.models.weights import has_quantized_layers

logger = logging.getLogger(__name__)

# Layers with the same input, such as the query, key and value projections, share one matrix multiplication.
type Int8Linears = dict[tuple[nn.Module, ...], Int8Linear]

_CACHE_VERSION = 1  # Increment it with any change to the stored arrays.
_WEIGHT_CHUNK_ROWS = 256  # so that the fp32 temporaries of a chunk fit in the CPU cache


def supports_int8(device: torch.device) -> bool:
    return device.type == "cpu" and bool(get_instruction_sets())


def quantize_model(
    model: PreTrainedModel, calibration_token_ids: Sequence[int], checkpoint: Checkpoint | None = None
) -> Int8Linears:
    """Quantize the linear layers of a bf16 `model` in place, and cast its other parameters to fp32.

    Experts stay in bf16 if they are stacked in one tensor, or if no calibration token is routed to them.

    Args:
        checkpoint: The source of `model`. If set, the quantized weights are cached on disk.

    Raises:
        ValueError: The layers of `model` are already quantized.
    """
    if has_quantized_layers(model):
        raise ValueError("its weights are already quantized; use --dtype bf16 or fp32")
    linears = {name: module for name, module in model.named_modules() if type(module) in (nn.Linear, Conv1D)}
    experts = {module for name, module in model.named_modules() if _has_expert_weights(name, module)}

    def convert_unquantized_module(module: nn.Module) -> None:
        if module in experts:
            _keep_in_bf16(module)
        else:
            _cast_to_fp32(module)

    for module in set(model.modules()) - set(linears.values()):
        convert_unquantized_module(module)
    quantize_weights = partial(_quantize_weights, model, linears, calibration_token_ids)
    if checkpoint:
        shapes = {name: _get_weight(linear).shape for name, linear in linears.items()}
        arrays = _load_cached_weights(checkpoint, [shapes, calibration_token_ids], quantize_weights)
    else:
        arrays = quantize_weights()
    int8_linears = {}
    for group_name in dict.fromkeys(name.partition(":")[0] for name in arrays):
        group = tuple(linears.pop(name) for name in group_name.split(","))
        weight = PackedWeight(*(arrays[f"{group_name}:{field}"] for field in ("values", "scales", "offsets")))
        int8_linears[group] = _LinearGroup(group, weight, arrays[f"{group_name}:channel_factors"]).int8_linear
    for linear in linears.values():  # never called, as in a vision tower
        convert_unquantized_module(linear)
    return int8_linears


def _load_cached_weights(
    checkpoint: Checkpoint, key_parts: list[object], quantize_weights: Callable[[], NamedArrays]
) -> NamedArrays:
    def create_arrays() -> NamedArrays:
        logger.info("Quantizing %s to int8. Later starts reuse the result", checkpoint.name)
        arrays = quantize_weights()
        checkpoint.check_weights_unchanged()
        return arrays

    hashes = checkpoint.weight_hashes.values, checkpoint.architecture_hash
    key = json.dumps([_CACHE_VERSION, transformers.__version__, *hashes, *key_parts])
    return load_or_create_arrays("int8-weights", key, create_arrays)


def _quantize_weights(
    model: PreTrainedModel, linears: dict[str, nn.Module], calibration_token_ids: Sequence[int]
) -> NamedArrays:
    """Measure each layer's input channels in one forward pass, and return arrays named `layer,layer:field`."""
    smoothing_scales: list[torch.Tensor] = []
    groups: list[list[str]] = []
    unmeasured_names = set(linears)
    previous_inputs = None

    def run_calibration(name: str, inputs: torch.Tensor) -> torch.Tensor:
        nonlocal previous_inputs
        if name in unmeasured_names and inputs.numel():  # An expert may receive no token.
            unmeasured_names.remove(name)
            if inputs is not previous_inputs:
                smoothing_scales.append(_compute_smoothing_scales(inputs.float()))
                groups.append([])
            groups[-1].append(name)
            previous_inputs = inputs
        weight_chunks = _get_weight(linears[name]).split(_WEIGHT_CHUNK_ROWS)
        outputs = torch.cat([nn.functional.linear(inputs.float(), chunk.float()) for chunk in weight_chunks], -1)
        return outputs.add_(_get_bias(linears[name]))

    for name, linear in linears.items():
        linear.forward = partial(run_calibration, name)
    model(input_ids=torch.tensor([calibration_token_ids]), use_cache=False)
    for linear in linears.values():
        del linear.forward
    arrays = {}
    for names, scales in zip(groups, smoothing_scales, strict=True):
        weight = _quantize_matrices([_get_weight(linears[name]) for name in names], scales)
        channel_factors = np.pad(scales.reciprocal().numpy(), (0, weight.input_size - len(scales)))
        for field, array in (*vars(weight).items(), ("channel_factors", channel_factors)):
            arrays[f"{','.join(names)}:{field}"] = array
    return arrays


def _compute_smoothing_scales(inputs: torch.Tensor) -> torch.Tensor:
    token_inputs = inputs.flatten(end_dim=-2)
    # Skip the first token, whose activations are outliers, unless it is the only one.
    mean_squares = token_inputs[min(1, len(token_inputs) - 1) :].square().mean(0)
    # The square root of a channel's RMS migrates half of its excess range into the weights. The median term is a
    # floor for channels that are near zero during calibration but may not be later.
    return (mean_squares + mean_squares.median() / 4 + 1e-12).pow(0.25)


def _quantize_matrices(matrices: Sequence[torch.Tensor], smoothing_scales: torch.Tensor) -> PackedWeight:
    """Smooth, rotate and quantize the concatenation of `matrices`, with one scale per output channel."""
    rotation = _build_hadamard_matrix(ROTATION_BLOCK_SIZE)
    value_chunks, scale_chunks = [], []
    for matrix in matrices:
        for chunk in matrix.split(_WEIGHT_CHUNK_ROWS):
            padded = nn.functional.pad(chunk * smoothing_scales, (0, -len(smoothing_scales) % INPUT_MULTIPLE))
            rotated = torch.mm(padded.reshape(-1, ROTATION_BLOCK_SIZE), rotation).view(padded.shape)
            pair_sums = rotated[:, ::2] + rotated[:, 1::2]  # which `PackedWeight` requires to be in range
            scales = torch.maximum(rotated.abs().amax(1), pair_sums.abs_().amax(1)) / INT8_MAX + 1e-30
            value_chunks.append(rotated.div_(scales[:, None]).round_().to(torch.int8))
            scale_chunks.append(scales)
    return PackedWeight.from_matrix(torch.cat(value_chunks).numpy(), torch.cat(scale_chunks).numpy())


def _get_weight(linear: Any) -> torch.Tensor:
    """Return the weight of an `nn.Linear` or a `Conv1D` as [outputs, inputs]."""
    weight: torch.Tensor = linear.weight.T if isinstance(linear, Conv1D) else linear.weight
    return weight


def _get_bias(linear: Any) -> torch.Tensor:
    return torch.zeros(len(_get_weight(linear))) if linear.bias is None else linear.bias.float()


def _has_expert_weights(name: str, module: nn.Module) -> bool:
    has_matrix = any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
    return has_matrix and "expert" in f"{name} {type(module).__name__}".lower()


def _keep_in_bf16(module: nn.Module) -> None:
    """Make `module` accept and return fp32 tensors, and compute in bf16."""
    forward = module.forward

    def forward_in_bf16(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _cast_floats((args, kwargs), torch.bfloat16)
        return _cast_floats(forward(*args, **kwargs), torch.float32)

    module.forward = forward_in_bf16


def _cast_floats(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda value: value.to(dtype) if value.is_floating_point() else value, values)


def _cast_to_fp32(module: nn.Module) -> None:
    """Replace the direct parameters and buffers of `module` with fp32 copies. Another module may be tied to them."""
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.is_floating_point():
            if parameter.element_size() == 1:  # transformers' FP8 layers ignore their scales once the weight is upcast
                raise ValueError("its weights are already quantized to FP8")
            setattr(module, name, nn.Parameter(parameter.to(torch.float32, copy=True), requires_grad=False))
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.is_floating_point():
            setattr(module, name, buffer.to(torch.float32, copy=True))


class _LinearGroup:
    """Replaces the `forward` of linear layers that have the same input.

    The first layer to be called computes the outputs of all of them, and the others return their pending output.
    """

    def __init__(self, linears: Sequence[nn.Module], weight: PackedWeight, channel_factors: FloatArray) -> None:
        biases = [_get_bias(linear) for linear in linears]
        self._output_sizes = [len(bias) for bias in biases]
        bias = np.pad(torch.cat(biases).numpy(), (0, weight.output_size - sum(self._output_sizes)))
        self.int8_linear = Int8Linear(weight, channel_factors, bias)
        self._pending_inputs: torch.Tensor | None = None
        self._pending_outputs: dict[int, torch.Tensor] = {}
        for index, linear in enumerate(linears):
            # Keep an empty parameter, because model code reads `weight.dtype`.
            linear.weight = nn.Parameter(torch.empty(0), requires_grad=False)
            _cast_to_fp32(linear)
            linear.forward = partial(self._forward_layer, index)

    def _forward_layer(self, layer_index: int, inputs: torch.Tensor) -> torch.Tensor:
        if inputs is not self._pending_inputs or layer_index not in self._pending_outputs:
            rows = self.int8_linear.compute_outputs(inputs.float().reshape(-1, inputs.shape[-1]).numpy())
            outputs = torch.from_numpy(rows).view(*inputs.shape[:-1], rows.shape[1])[..., : sum(self._output_sizes)]
            self._pending_outputs = dict(enumerate(outputs.contiguous().split_with_sizes(self._output_sizes, -1)))
        output = self._pending_outputs.pop(layer_index)
        self._pending_inputs = inputs if self._pending_outputs else None
        return output


def _build_hadamard_matrix(size: int) -> torch.Tensor:
    """Build the orthonormal Hadamard matrix of order `size`, a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2))
    return matrix
