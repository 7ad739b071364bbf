"""Multiplies quantized activations by int8 weights. Accumulation is exact, so no row depends on the others."""

from dataclasses import dataclass

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from foreknow.core.features import FloatArray
from foreknow.kernels.activations import ROW_MULTIPLE, ROW_PADDING, ZERO_POINT, QuantizedActivations
from foreknow.kernels.jit.builder import Variable
from foreknow.kernels.jit.compiler import InstructionSet, get_instruction_sets
from foreknow.kernels.jit.program import KernelBuilder, Stage
from foreknow.kernels.jit.values import (
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    Float32Pointer,
    Int8Pointer,
    Int32Pointer,
    Value,
)

INPUT_MULTIPLE = 64  # the bytes in a row of an AMX tile
_BLOCK_SIZE = 64  # output channels that one thread computes together
_PANEL_SIZE = 16  # output channels whose weights are interleaved
_GROUP_SIZE = 4  # input channels that one 32-bit lane accumulates at a time
_PREFETCH_BYTES = 4096
_MULTI_PANEL_PREFETCH_BYTES = 512
_MIN_AMX_ROW_COUNT = 5


@dataclass(frozen=True)
class PackedWeight:
    """A quantized weight matrix in the layout that the kernel reads sequentially.

    Attributes:
        values: [panels, input groups, `_PANEL_SIZE`, `_GROUP_SIZE`].
        scales: One for each output channel, padded like the panels.
        offsets: Each output channel's product with a row of zeros, which is stored as `ZERO_POINT`s.
    """

    values: NDArray[np.int8]
    scales: FloatArray
    offsets: NDArray[np.int32]

    @classmethod
    def from_matrix(cls, matrix: NDArray[np.int8], scales: FloatArray) -> PackedWeight:
        """Pack `matrix`, [outputs, a multiple of `INPUT_MULTIPLE` inputs].

        The sum of the weights at each even input and the next must be within 128 in magnitude, because without VNNI
        the CPU adds their products in 16 bits.
        """
        padding = -len(matrix) % _BLOCK_SIZE
        matrix = np.pad(matrix, ((0, padding), (0, 0)))
        groups = matrix.view(np.int32).reshape(len(matrix) // _PANEL_SIZE, _PANEL_SIZE, -1)
        values = np.ascontiguousarray(groups.transpose(0, 2, 1))[..., None].view(np.int8)
        return cls(values, np.pad(scales, (0, padding)), matrix.sum(1, dtype=np.int32) * ZERO_POINT)

    @property
    def input_size(self) -> int:
        return int(self.values.shape[1]) * _GROUP_SIZE

    @property
    def output_size(self) -> int:
        return len(self.scales)


def get_memory_bound_row_count() -> int:
    """Return the number of rows that are multiplied in one pass over the weights, at about the cost of one row."""
    return _get_max_tile_rows(get_instruction_sets()[0])


def _get_max_tile_rows(instruction_set: InstructionSet) -> int:
    return 6 if instruction_set.lane_count == 16 else 5


def _get_tile_width(instruction_set: InstructionSet, row_count: int) -> int:
    """Return the most output channels whose accumulators fit in the vector registers, beside the operands.

    A wide tile reads several panels at once, which reaches a higher memory bandwidth than a single stream.
    """
    accumulator_lanes = instruction_set.lane_count * (24 if instruction_set.lane_count == 16 else 10)
    return next(width for width in (_BLOCK_SIZE, 32, _PANEL_SIZE) if row_count * width <= accumulator_lanes)


def create_matmul_stage(
    inputs: QuantizedActivations,
    weight: PackedWeight,
    outputs: FloatArray,
    bias: FloatArray,
    is_residual: bool = False,
) -> Stage:
    """Write `inputs @ weight.T + bias` to `outputs`, or add it if `is_residual`."""
    if weight.input_size % INPUT_MULTIPLE or not outputs.shape[1] == len(bias) == weight.output_size:
        raise ValueError(f"outputs {outputs.shape} or bias {bias.shape} don't match a weight of {weight.values.shape}")
    arrays = inputs.values, inputs.scales, weight.values, weight.scales, weight.offsets, bias, outputs
    # With a constant `input_size`, the inner loop addresses all rows through one register.
    return Stage(_emit_matmul, (*arrays, weight.output_size, int(is_residual)), (("input_size", weight.input_size),))


def _emit_matmul(
    kernel: KernelBuilder,
    inputs: Int8Pointer,
    row_scales: Float32Pointer,
    weights: Int8Pointer,
    column_scales: Float32Pointer,
    column_offsets: Int32Pointer,
    bias: Float32Pointer,
    outputs: Float32Pointer,
    output_size: Value,
    is_residual: Value,
    *,
    input_size: int,
) -> None:
    has_amx = "amx-int8" in kernel.instruction_set.features
    max_vector_rows = _MIN_AMX_ROW_COUNT - 1 if has_amx else _get_max_tile_rows(kernel.instruction_set)
    row_step, width = ROW_MULTIPLE if has_amx else max_vector_rows, _BLOCK_SIZE
    sums = kernel.allocate_array(Int32Pointer, row_step * width)
    if has_amx:
        _configure_amx_tiles(kernel)
    for block in kernel.emit_parallel_range(output_size // width):
        column = block * width
        block_weights = weights + column * input_size
        for first_row in kernel.emit_range(0, kernel.row_count, row_step):
            tile_inputs = inputs + first_row * (input_size + ROW_PADDING)
            tile_rows = (kernel.row_count - first_row).clamp_max(row_step)
            for row_count in range(1, max_vector_rows + 1):
                tile_width = _get_tile_width(kernel.instruction_set, row_count)
                with kernel.emit_if(tile_rows.is_equal(row_count)):
                    for start in kernel.emit_range(0, width, tile_width):
                        operands = tile_inputs, block_weights + start * input_size, input_size, sums + start
                        _multiply_vector_tile(kernel, *operands, row_count, tile_width)
            if has_amx:
                with kernel.emit_if(tile_rows > max_vector_rows):
                    for start in kernel.emit_range(0, width, 2 * _PANEL_SIZE):
                        _multiply_amx_tile(
                            kernel, tile_inputs, block_weights + start * input_size, input_size, sums + start
                        )
            for row in kernel.emit_range(0, tile_rows):
                products = (sums + row * width).load(width) - (column_offsets + column).load(width)
                scales = (column_scales + column).load(width) * row_scales[first_row + row]
                result = products.convert_lanes("sitofp", FLOAT32).multiply_add(scales, (bias + column).load(width))
                destination = outputs + (first_row + row) * output_size + column
                destination.store(result.replace_where(is_residual > 0, result + destination.load(width)))
    if has_amx:
        kernel.call_intrinsic("x86.tilerelease")


def _multiply_vector_tile(
    kernel: KernelBuilder,
    inputs: Int8Pointer,
    weights: Int8Pointer,
    input_size: int,
    sums: Int32Pointer,
    row_count: int,
    width: int,
) -> None:
    """Store the products of `row_count` rows and `width` output channels in `sums`."""
    lane_count = kernel.instruction_set.lane_count
    columns = range(0, width, lane_count)
    prefetch_bytes = _MULTI_PANEL_PREFETCH_BYTES if width > _PANEL_SIZE else _PREFETCH_BYTES
    zeros = kernel.create_constant(INT32, [0] * lane_count)
    accumulators = {(row, column): Variable(zeros) for row in range(row_count) for column in columns}

    def accumulate_group(group_inputs: Int8Pointer, group_weights: Int8Pointer) -> None:
        weight_vectors = []
        for column in columns:
            panel, panel_column = divmod(column, _PANEL_SIZE)
            pointer = group_weights + (panel * input_size * _PANEL_SIZE + panel_column * _GROUP_SIZE)
            if not panel_column:
                kernel.prefetch_line(pointer + prefetch_bytes)
            weight_vectors.append(pointer.load(lane_count * _GROUP_SIZE))
        for row in range(row_count):
            group = Int32Pointer((group_inputs + row * (input_size + ROW_PADDING)).address).load()
            input_vector = group.broadcast(lane_count).reinterpret_as(weight_vectors[0].type)
            for column, weight_vector in zip(columns, weight_vectors, strict=True):
                accumulator = accumulators[row, column]
                accumulator.value = _accumulate_products(kernel, accumulator.value, input_vector, weight_vector)

    for channel in kernel.emit_range(0, input_size, 2 * _GROUP_SIZE):  # Unrolling further spills registers.
        for offset in (0, _GROUP_SIZE):
            accumulate_group(inputs + channel + offset, weights + channel * _PANEL_SIZE + offset * _PANEL_SIZE)
    for (row, column), accumulator in accumulators.items():
        (sums + (row * _BLOCK_SIZE + column)).store(accumulator.value)


def _accumulate_products(kernel: KernelBuilder, sums: Value, inputs: Value, weights: Value) -> Value:
    """Add the products of four unsigned input bytes and four signed weight bytes to each lane of `sums`."""
    bit_count = 32 * sums.lane_count
    if kernel.instruction_set.features & {"avx512vnni", "avxvnni"}:
        return kernel.call_intrinsic(f"x86.avx512.vpdpbusd.{bit_count}", sums, inputs, weights, return_type=sums.type)
    multiply_bytes, multiply_words = {
        256: ("x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"),
        512: ("x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"),
    }[bit_count]
    pair_type = ir.VectorType(INT16, 2 * sums.lane_count)
    pair_sums = kernel.call_intrinsic(multiply_bytes, inputs, weights, return_type=pair_type)
    return sums + kernel.call_intrinsic(multiply_words, pair_sums, pair_sums.coerce_operand(1), return_type=sums.type)


def _configure_amx_tiles(kernel: KernelBuilder) -> None:
    """Give all 8 tile registers 16 rows of 64 bytes."""
    palette, row_bytes, row_counts = [1] + [0] * 15, [64, 0] * 8 + [0] * 16, [16] * 8 + [0] * 8
    config = kernel.allocate_array(Int8Pointer, 64)
    config.store(kernel.create_constant(INT8, palette + row_bytes + row_counts))
    kernel.call_intrinsic("x86.ldtilecfg", config.address)


def _multiply_amx_tile(
    kernel: KernelBuilder, inputs: Int8Pointer, weights: Int8Pointer, input_size: int, sums: Int32Pointer
) -> None:
    """Store the products of 32 rows and 32 output channels in `sums`."""
    registers = [kernel.create_constant(INT8, index) for index in range(8)]
    sum_tiles = {(row, panel): registers[2 * row + panel] for row in range(2) for panel in range(2)}
    input_tiles, weight_tiles = registers[4:6], registers[6:]
    input_stride = kernel.create_constant(INT64, input_size + ROW_PADDING)
    for tile in sum_tiles.values():
        kernel.call_intrinsic("x86.tilezero", tile)
    for channel in kernel.emit_range(0, input_size, INPUT_MULTIPLE):
        for index in range(2):
            tile_inputs = inputs + input_stride * (16 * index) + channel
            tile_weights = weights + (channel + input_size * index) * _PANEL_SIZE
            kernel.call_intrinsic("x86.tileloadd64", input_tiles[index], tile_inputs.address, input_stride)
            kernel.call_intrinsic(
                "x86.tileloadd64", weight_tiles[index], tile_weights.address, channel.coerce_operand(64)
            )
        for (row, panel), tile in sum_tiles.items():
            kernel.call_intrinsic("x86.tdpbusd", tile, input_tiles[row], weight_tiles[panel])
    for (row, panel), tile in sum_tiles.items():
        destination = sums + (16 * row * _BLOCK_SIZE + panel * _PANEL_SIZE)
        kernel.call_intrinsic(
            "x86.tilestored64", tile, destination.address, input_stride.coerce_operand(_BLOCK_SIZE * 4)
        )
