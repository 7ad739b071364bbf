"""Quantizes the input of a linear layer to 8 bits, with one scale per token."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foreknow.core.features import FloatArray
from foreknow.kernels.jit.builder import Variable, compute_exp, compute_inverse_rms, reduce_lanes, round_to_int32
from foreknow.kernels.jit.program import KernelBuilder, Stage
from foreknow.kernels.jit.values import FLOAT32, INT8, INT32, Float32Pointer, Int8Pointer, Value

ROTATION_BLOCK_SIZE = 32
INT8_MAX = 127
ZERO_POINT = 128  # x86 multiplies unsigned activations by signed weights
ROW_PADDING = 64  # keeps rows whose size is a power of two out of the same cache set
ROW_MULTIPLE = 32  # AMX reads whole tiles of rows
_CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class QuantizedActivations:
    """A buffer for rows of unsigned bytes, each followed by `ROW_PADDING` bytes, and a scale for each row."""

    values: NDArray[np.int8]
    scales: FloatArray

    @classmethod
    def allocate_rows(cls, row_count: int, max_channel_count: int) -> QuantizedActivations:
        row_count += -row_count % ROW_MULTIPLE
        values = np.empty(row_count * (max_channel_count + ROW_PADDING) + _CACHE_LINE_BYTES, np.int8)
        return cls(values[-values.ctypes.data % _CACHE_LINE_BYTES :], np.empty(row_count, np.float32))


def create_quantize_stage(
    inputs: FloatArray,
    channel_factors: FloatArray,
    output: QuantizedActivations,
    norm_epsilon: float | None = None,
    is_gated: bool = False,
) -> Stage:
    """Multiply `inputs` by `channel_factors`, apply the Hadamard rotation to each block of channels, and quantize.

    Args:
        norm_epsilon: If set, divide each row by its root mean square first.
        is_gated: A row has two halves, and `silu(first) * second` is quantized.
    """
    channel_count = len(channel_factors)
    if inputs.shape[1] != channel_count * (1 + is_gated) or channel_count % ROTATION_BLOCK_SIZE:
        raise ValueError(f"inputs of shape {inputs.shape} don't match {channel_count} channels")
    arguments = inputs, channel_factors, output.values, output.scales, channel_count
    return Stage(_emit_quantize, arguments, (("norm_epsilon", norm_epsilon), ("is_gated", is_gated)))


def _emit_quantize(
    kernel: KernelBuilder,
    inputs: Float32Pointer,
    channel_factors: Float32Pointer,
    outputs: Int8Pointer,
    row_scales: Float32Pointer,
    channel_count: Value,
    *,
    norm_epsilon: float | None,
    is_gated: bool,
) -> None:
    size = ROTATION_BLOCK_SIZE
    rotated_row = kernel.allocate_array(Float32Pointer, channel_count)
    for row in kernel.emit_parallel_range(kernel.row_count):
        row_inputs = inputs + row * channel_count * (1 + is_gated)
        squares = Variable(kernel.create_constant(FLOAT32, [0] * size))
        # Compared as integers, a NaN is the largest magnitude. It then reaches the outputs through the row's scale.
        max_bits = Variable(kernel.create_constant(INT32, [0] * size))
        for channel in kernel.emit_range(0, channel_count, size):
            block = (row_inputs + channel).load(size)
            if is_gated:
                block = block / (compute_exp(block * -1) + 1) * (row_inputs + channel_count + channel).load(size)
            squares.value = block.multiply_add(block, squares.value)
            block = _rotate_block(kernel, block * (channel_factors + channel).load(size))
            (rotated_row + channel).store(block)
            max_bits.value = max_bits.value.clamp_min(block.convert_lanes("bitcast", INT32) & 0x7FFFFFFF)
        max_magnitude = (
            reduce_lanes(max_bits.value, Value.clamp_min).get_lane(0).convert_lanes("bitcast", FLOAT32) + 1e-30
        )
        multiplier = max_magnitude.coerce_operand(INT8_MAX) / max_magnitude
        for channel in kernel.emit_range(0, channel_count, size):
            levels = round_to_int32((rotated_row + channel).load(size) * multiplier) + ZERO_POINT
            (outputs + row * (channel_count + ROW_PADDING) + channel).store(levels.convert_lanes("trunc", INT8))
        scale = max_magnitude / (INT8_MAX * math.sqrt(size))
        if norm_epsilon is not None:
            scale *= compute_inverse_rms(squares.value, channel_count.convert_lanes("sitofp", FLOAT32), norm_epsilon)
        (row_scales + row).store(scale)


def _rotate_block(kernel: KernelBuilder, block: Value) -> Value:
    """Apply the fast Walsh-Hadamard transform, without normalization."""
    lanes = range(block.lane_count)
    for level in range(block.lane_count.bit_length() - 1):
        signs = kernel.create_constant(FLOAT32, [-1 if lane >> level & 1 else 1 for lane in lanes])
        block = block.multiply_add(signs, block.shuffle(lane ^ 1 << level for lane in lanes))
    return block
