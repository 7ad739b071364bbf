"""The decoder blocks of a Llama-style model as one `Program`, so that no Python code runs between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from foreknow.core.features import FloatArray
from foreknow.kernels.activations import QuantizedActivations
from foreknow.kernels.attention import AttentionBatch, AttentionShape, create_attention_stages
from foreknow.kernels.jit.program import Program, Stage
from foreknow.kernels.linear import Int8Linear, RMSNorm

_ATTENTION_STAGE_COUNT = 4  # The later stages of a block treat each token separately.
_BLOCK_STAGE_COUNT = 10


@dataclass(frozen=True, kw_only=True)
class DecoderBlock:
    """Pre-norm attention and a SwiGLU MLP. `head_norm` has the query's weights and then the key's."""

    attention_norm: RMSNorm
    query_key_value: Int8Linear
    head_norm: RMSNorm | None
    has_rotary: bool
    attention_scale: float
    sliding_window: int | None
    attention_output: Int8Linear
    mlp_norm: RMSNorm
    gate_up: Int8Linear
    down: Int8Linear


class _Capacity(NamedTuple):
    row_count: int
    key_count: int  # of all sequences in a batch
    sequence_length: int
    slot_count: int
    thread_count: int


class Decoder:
    """Holds the KV cache and the activations of one batch. Its buffers grow on demand.

    Args:
        compute_rotary_table: Returns the `rotary_table` of `create_attention_stages` for a number of positions.
    """

    def __init__(
        self, blocks: Sequence[DecoderBlock], shape: AttentionShape, compute_rotary_table: Callable[[int], FloatArray]
    ) -> None:
        self.block_count = len(blocks)
        self.bytes_per_token = len(blocks) * 2 * shape.kv_head_count * shape.head_size * np.float16().nbytes
        self._blocks, self._shape, self._compute_rotary_table = blocks, shape, compute_rotary_table
        self._kv_caches = [np.empty((2, shape.kv_head_count, 0, shape.head_size), np.float16) for _ in blocks]
        self._capacity = _Capacity(0, 0, 0, 0, 0)
        self._row_count = 0

    @property
    def hidden_states(self) -> FloatArray:
        """A view of the residual stream, [rows, hidden size]."""
        return self._hidden_states[: self._row_count]

    def start_batch(
        self,
        embeddings: FloatArray,
        sequence_slots: Sequence[NDArray[np.int64]],
        row_counts: Sequence[int],
        slot_count: int,
    ) -> None:
        """Load the last `row_counts` tokens of each sequence. Every slot must be below `slot_count`."""
        lengths = [len(slots) for slots in sequence_slots]
        rounded_sizes = (1 << (size - 1).bit_length() for size in (len(embeddings), sum(lengths), max(lengths)))
        required_sizes = *rounded_sizes, slot_count, torch.get_num_threads()
        capacity = _Capacity(*(max(sizes) for sizes in zip(required_sizes, self._capacity, strict=True)))
        if capacity != self._capacity:
            self._allocate_buffers(capacity)
        self._row_count = len(embeddings)
        self._batch.set_sequences(sequence_slots, row_counts)
        self.hidden_states[:] = embeddings

    def run_blocks(self, start: int, stop: int) -> None:
        self._run_stages(self._row_count, start * _BLOCK_STAGE_COUNT, stop * _BLOCK_STAGE_COUNT)

    def run_final_blocks(self, start: int, output_rows: list[int]) -> FloatArray:
        """Run the blocks from `start` on, and return the last one's output. It is computed only for `output_rows`."""
        split_index = (self.block_count - 1) * _BLOCK_STAGE_COUNT + _ATTENTION_STAGE_COUNT
        self._run_stages(self._row_count, start * _BLOCK_STAGE_COUNT, split_index)
        self._row_count = len(output_rows)
        for buffer in (self._hidden_states, self._attention_outputs):
            buffer[: len(output_rows)] = buffer[output_rows]
        self._run_stages(len(output_rows), split_index, None)
        return self.hidden_states

    def _run_stages(self, row_count: int, start: int, stop: int | None) -> None:
        if row_count:
            self._program.run_stages(row_count, min(self._capacity.thread_count, torch.get_num_threads()), start, stop)

    def _allocate_buffers(self, capacity: _Capacity) -> None:
        # Release the old buffers first. If an allocation fails, the next batch allocates again.
        self._capacity, self._program = _Capacity(0, 0, 0, 0, 0), Program([])
        for index, kv_cache in enumerate(self._kv_caches):
            if (old_slot_count := kv_cache.shape[2]) < capacity.slot_count:
                resized = np.empty((*kv_cache.shape[:2], capacity.slot_count, kv_cache.shape[3]), np.float16)
                resized[:, :, :old_slot_count] = kv_cache
                self._kv_caches[index] = resized
        first_block = self._blocks[0]
        linears = first_block.down, first_block.query_key_value, first_block.gate_up
        widths = [*(linear.weight.output_size for linear in linears), first_block.attention_output.weight.input_size]
        hidden_states, projections, mlp_states, attention_outputs = (
            np.empty((capacity.row_count, width), np.float32) for width in widths
        )
        buffer = QuantizedActivations.allocate_rows(capacity.row_count, max(widths))
        batch = AttentionBatch(self._shape, *capacity[:3], capacity.thread_count)
        rotary_table = self._compute_rotary_table(capacity.sequence_length)
        stages: list[Stage] = []
        for block, kv_cache in zip(self._blocks, self._kv_caches, strict=True):
            stages += block.query_key_value.create_stages(hidden_states, buffer, projections, norm=block.attention_norm)
            stages += create_attention_stages(
                projections,
                batch,
                kv_cache,
                attention_outputs,
                scale=block.attention_scale,
                rotary_table=rotary_table if block.has_rotary else None,
                sliding_window=block.sliding_window,
                norm_weights=block.head_norm.weight if block.head_norm else None,
                norm_epsilon=block.head_norm.epsilon if block.head_norm else None,
            )
            stages += block.attention_output.create_stages(attention_outputs, buffer, hidden_states, is_residual=True)
            stages += block.gate_up.create_stages(hidden_states, buffer, mlp_states, norm=block.mlp_norm)
            stages += block.down.create_stages(mlp_states, buffer, hidden_states, is_gated=True, is_residual=True)
        self._hidden_states, self._attention_outputs, self._batch = hidden_states, attention_outputs, batch
        self._program, self._capacity = Program(stages), capacity
