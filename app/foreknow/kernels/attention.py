"""Rotary embeddings and causal attention over a float16 KV cache with one token per slot.

Each query's summation order depends only on its position, so its output is the same in every batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched, product

import numpy as np
from numpy.typing import NDArray

from foreknow.core.features import FloatArray
from foreknow.kernels.jit.builder import Variable, compute_exp, compute_inverse_rms, reduce_lanes
from foreknow.kernels.jit.program import KernelBuilder, Stage
from foreknow.kernels.jit.values import FLOAT16, FLOAT32, INT32, Float16Pointer, Float32Pointer, Int64Pointer, Value

SUPPORTED_HEAD_SIZES = (32, 64, 128, 256)
_TILE_SIZE = 4  # queries that share each load of a key or value
_MAX_LANE_COUNT = 16
_PREFETCH_KEY_COUNT = 16
_CACHE_LINE_ELEMENTS = 32
_MIN_EXPONENT = -60  # Smaller weights become 0, as masked ones must, and so cause no slow subnormal products.


@dataclass(frozen=True)
class AttentionShape:
    head_count: int
    kv_head_count: int
    head_size: int


class AttentionBatch:
    """The buffers that describe a batch to the attention kernels. A query is a token and a head of one KV group."""

    def __init__(self, shape: AttentionShape, max_rows: int, max_keys: int, max_length: int, thread_count: int) -> None:
        self.shape = shape
        self.positions = np.zeros(max_rows, np.int64)
        self.slot_offsets = np.zeros(max_rows, np.int64)  # the start of each row's sequence in `slots`
        self.slots = np.zeros(max_keys, np.int64)
        # The tile count, then each tile's first query, then the query count.
        self.tiles = np.zeros(max_rows * shape.head_count + 2, np.int64)
        self.scores = np.empty((thread_count, _TILE_SIZE * max_length + _MAX_LANE_COUNT), np.float32)

    def set_sequences(self, sequence_slots: Sequence[NDArray[np.int64]], row_counts: Sequence[int]) -> None:
        """Describe sequences whose last `row_counts` tokens are the rows of the batch."""
        group_size = self.shape.head_count // self.shape.kv_head_count
        tile_starts: list[int] = []
        row = offset = 0
        for slots, row_count in zip(sequence_slots, row_counts, strict=True):
            rows = slice(row, row + row_count)
            self.positions[rows] = np.arange(len(slots) - row_count, len(slots))
            self.slot_offsets[rows] = offset
            self.slots[offset : offset + len(slots)] = slots
            tile_starts += range(rows.start * group_size, rows.stop * group_size, _TILE_SIZE)
            row, offset = rows.stop, offset + len(slots)
        self.tiles[: len(tile_starts) + 2] = [len(tile_starts), *tile_starts, row * group_size]


def create_attention_stages(
    projections: FloatArray,
    batch: AttentionBatch,
    kv_cache: NDArray[np.float16],
    outputs: FloatArray,
    *,
    scale: float,
    rotary_table: FloatArray | None,
    sliding_window: int | None = None,
    norm_weights: FloatArray | None = None,
    norm_epsilon: float | None = None,
) -> list[Stage]:
    """Append the batch's keys and values to `kv_cache`, and attend.

    Args:
        projections: [rows, query, key and value heads * head size]. The queries are overwritten.
        kv_cache: [2, KV heads, slots, head size].
        outputs: [rows, heads * head size].
        rotary_table: [positions, head size], the cosines and then the sines. None for no position embedding.
        norm_weights: [2, head size], of an RMSNorm on each query and key head.
    """
    shape, unused = batch.shape, np.zeros(0, np.float32)
    widths = projections.shape[1], outputs.shape[1], len(kv_cache) * kv_cache.shape[1] * kv_cache.shape[3]
    head_counts = shape.head_count + 2 * shape.kv_head_count, shape.head_count, 2 * shape.kv_head_count
    if shape.head_size not in SUPPORTED_HEAD_SIZES or widths != tuple(count * shape.head_size for count in head_counts):
        raise ValueError(f"projections, outputs and kv_cache have the widths {widths}, which don't match {shape}")
    common = projections, kv_cache, batch.positions, batch.slot_offsets, batch.slots, kv_cache.shape[2]
    tables = (unused if table is None else table for table in (rotary_table, norm_weights))
    constants = ("shape", shape), ("has_rotary", rotary_table is not None), ("norm_epsilon", norm_epsilon)
    arguments = batch.tiles, batch.scores, batch.scores.shape[1], outputs, sliding_window or 2**30
    return [
        Stage(_emit_cache_update, (*common, *tables), constants),
        Stage(_emit_attention, (*common, *arguments), (("shape", shape), ("scale", scale))),
    ]


def _emit_cache_update(
    kernel: KernelBuilder,
    projections: Float32Pointer,
    kv_cache: Float16Pointer,
    positions: Int64Pointer,
    slot_offsets: Int64Pointer,
    slots: Int64Pointer,
    slot_count: Value,
    rotary_table: Float32Pointer,
    norm_weights: Float32Pointer,
    *,
    shape: AttentionShape,
    has_rotary: bool,
    norm_epsilon: float | None,
) -> None:
    size, half = shape.head_size, shape.head_size // 2
    total_head_count = shape.head_count + 2 * shape.kv_head_count
    for row in kernel.emit_parallel_range(kernel.row_count):
        position = positions[row]
        slot = slots[slot_offsets[row] + position]
        for head in kernel.emit_range(0, total_head_count):
            states = projections + (row * total_head_count + head) * size
            is_key_or_value = head > shape.head_count - 1
            with kernel.emit_if(head < shape.head_count + shape.kv_head_count):
                if norm_epsilon is not None:
                    vector = states.load(size)
                    weights = norm_weights + head.coerce_operand(0).replace_where(is_key_or_value, size)
                    states.store(vector * compute_inverse_rms(vector * vector, size, norm_epsilon) * weights.load(size))
                if has_rotary:
                    first, second = states.load(half), (states + half).load(half)
                    cosines, sines = ((rotary_table + position * size + start).load(half) for start in (0, half))
                    states.store(first * cosines - second * sines)
                    (states + half).store(second * cosines + first * sines)
            with kernel.emit_if(is_key_or_value):
                destination = kv_cache + ((head - shape.head_count) * slot_count + slot) * size
                destination.store(states.load(size).convert_lanes("fptrunc", FLOAT16))


def _emit_attention(
    kernel: KernelBuilder,
    projections: Float32Pointer,
    kv_cache: Float16Pointer,
    positions: Int64Pointer,
    slot_offsets: Int64Pointer,
    slots: Int64Pointer,
    slot_count: Value,
    tiles: Int64Pointer,
    scratch: Float32Pointer,
    scratch_size: Value,
    outputs: Float32Pointer,
    sliding_window: Value,
    *,
    shape: AttentionShape,
    scale: float,
) -> None:
    size, group_size = shape.head_size, shape.head_count // shape.kv_head_count
    lane_count = kernel.instruction_set.lane_count
    keys_per_vector = lane_count // _TILE_SIZE
    queries = kernel.allocate_array(Float32Pointer, _TILE_SIZE * size)
    scores = scratch + kernel.thread_index * scratch_size  # [keys, _TILE_SIZE]
    for item in kernel.emit_parallel_range(tiles[0] * shape.kv_head_count):
        kv_head, tile = item // tiles[0], tiles + item % tiles[0] + 1
        # A partial tile repeats its last query.
        query_indices = [(tile[0] + index).clamp_max(tile[1] - 1) for index in range(_TILE_SIZE)]
        rows = [index // group_size for index in query_indices]
        heads = [kv_head * group_size + index % group_size for index in query_indices]
        lane_positions = kernel.create_constant(INT32, [0] * lane_count)
        lane_queries = kernel.create_constant(INT32, list(range(_TILE_SIZE)) * keys_per_vector)
        for index, (row, head) in enumerate(zip(rows, heads, strict=True)):
            query = projections + (row * (shape.head_count + 2 * shape.kv_head_count) + head) * size
            (queries + index * size).store(query.load(size) * scale)
            position = positions[row].convert_lanes("trunc", INT32)
            lane_positions = lane_positions.replace_where(lane_queries.is_equal(index), position)
        first_key = (positions[rows[0]] + 1 - sliding_window).clamp_min(0) & -keys_per_vector
        keys = _CachedStates(
            kv_cache + kv_head * slot_count * size, slots + slot_offsets[rows[0]], size, first_key, positions[rows[-1]]
        )
        values = replace(keys, states=keys.states + slot_count * (shape.kv_head_count * size))
        previous_row = (tile[0] - 1).clamp_min(0) // group_size
        is_first_tile = (slot_offsets[previous_row] < slot_offsets[rows[0]]).replace_where(tile[0].is_equal(0), 1)
        maximums = _compute_scores(kernel, queries, keys, values, lane_positions, sliding_window, scores, is_first_tile)
        totals = _exponentiate_scores(kernel, scores, keys, maximums)
        destinations = [outputs + (row * shape.head_count + head) * size for row, head in zip(rows, heads, strict=True)]
        _average_values(kernel, scores, totals, values, destinations)


@dataclass(frozen=True)
class _CachedStates:
    """The keys or the values of one head of a sequence, from position `first` to `last` inclusive."""

    states: Float16Pointer
    slots: Int64Pointer
    head_size: int
    first: Value
    last: Value

    def get_pointer(self, position: Value) -> Float16Pointer:
        return self.states + self.slots[position] * self.head_size


def _compute_scores(
    kernel: KernelBuilder,
    queries: Float32Pointer,
    keys: _CachedStates,
    values: _CachedStates,
    lane_positions: Value,
    sliding_window: Value,
    scores: Float32Pointer,
    is_first_tile: Value,
) -> Value:
    """Store the masked attention logits in `scores`, and return each query's maximum."""
    lane_count = kernel.instruction_set.lane_count
    keys_per_vector = lane_count // _TILE_SIZE
    lane_keys = kernel.create_constant(INT32, [lane // _TILE_SIZE for lane in range(lane_count)])
    maximums = Variable(kernel.create_constant(FLOAT32, [-math.inf] * lane_count))
    for key in kernel.emit_range(keys.first, keys.last + 1, keys_per_vector):
        key_pointers = [keys.get_pointer((key + index).clamp_max(keys.last)) for index in range(keys_per_vector)]
        with kernel.emit_if(is_first_tile):  # The sequence's later tiles find the keys and values in the CPU cache.
            for index, start in product(range(keys_per_vector), range(0, keys.head_size, _CACHE_LINE_ELEMENTS)):
                kernel.prefetch_line(keys.get_pointer((key + index + _PREFETCH_KEY_COUNT).clamp_max(keys.last)) + start)
                kernel.prefetch_line(values.get_pointer((key + index).clamp_max(keys.last)) + start)
        sums = [maximums.value.coerce_operand(0)] * lane_count
        for start in range(0, keys.head_size, lane_count):
            key_vectors = [
                (pointer + start).load(lane_count).convert_lanes("fpext", FLOAT32) for pointer in key_pointers
            ]
            query_vectors = [(queries + (row * keys.head_size + start)).load(lane_count) for row in range(_TILE_SIZE)]
            operands = zip(product(key_vectors, query_vectors), sums, strict=True)
            sums = [key_vector.multiply_add(query_vector, total) for (key_vector, query_vector), total in operands]
        distances = lane_positions - (lane_keys + key.convert_lanes("trunc", INT32))
        is_visible = (distances > -1) & (distances < sliding_window.convert_lanes("trunc", INT32))
        logits = maximums.value.coerce_operand(-math.inf).replace_where(is_visible, _sum_each_vector(sums))
        (scores + key * _TILE_SIZE).store(logits)
        maximums.value = maximums.value.clamp_min(logits)
    return reduce_lanes(maximums.value, Value.clamp_min, _TILE_SIZE)


def _sum_each_vector(vectors: list[Value]) -> Value:
    """Return a vector whose lane i is the sum of `vectors[i]`. Every sum has the same order of additions."""
    lane_count = len(vectors)
    for level in range(lane_count.bit_length() - 1):
        # The first two levels pair lanes within 128 bits, which is cheap. The others pair 128-bit blocks.
        unit, span = (1, 4) if level < 2 else (4, lane_count)
        even_lanes = [
            source + start + offset + lane
            for start in range(0, lane_count, span)
            for source in (0, lane_count)
            for offset in range(0, span, 2 * unit)
            for lane in range(unit)
        ]
        odd_lanes = [lane + unit for lane in even_lanes]
        pairs = batched(vectors, 2, strict=True)
        vectors = [first.shuffle(even_lanes, second) + first.shuffle(odd_lanes, second) for first, second in pairs]
    return vectors[0]


def _exponentiate_scores(kernel: KernelBuilder, scores: Float32Pointer, keys: _CachedStates, maximums: Value) -> Value:
    """Replace the logits with unnormalized probabilities, and return each query's total."""
    lane_count = kernel.instruction_set.lane_count
    lane_maximums = maximums.shuffle(lane % _TILE_SIZE for lane in range(lane_count))
    totals = Variable(lane_maximums.coerce_operand(0))
    for key in kernel.emit_range(keys.first, keys.last + 1, lane_count // _TILE_SIZE):
        exponents = (scores + key * _TILE_SIZE).load(lane_count) - lane_maximums
        weights = compute_exp(exponents).replace_where(exponents < _MIN_EXPONENT, 0)
        (scores + key * _TILE_SIZE).store(weights)
        totals.value += weights
    return reduce_lanes(totals.value, Value.__add__, _TILE_SIZE)


def _average_values(
    kernel: KernelBuilder,
    weights: Float32Pointer,
    totals: Value,
    values: _CachedStates,
    destinations: list[Float32Pointer],
) -> None:
    width = 2 * kernel.instruction_set.lane_count
    for start in kernel.emit_range(0, values.head_size, width):
        accumulators = [Variable(kernel.create_constant(FLOAT32, [0] * width)) for _ in destinations]
        for key in kernel.emit_range(values.first, values.last + 1):
            vector = (values.get_pointer(key) + start).load(width).convert_lanes("fpext", FLOAT32)
            for index, accumulator in enumerate(accumulators):
                accumulator.value = vector.multiply_add(weights[key * _TILE_SIZE + index], accumulator.value)
        for index, (destination, accumulator) in enumerate(zip(destinations, accumulators, strict=True)):
            (destination + start).store(accumulator.value / totals.get_lane(index))
