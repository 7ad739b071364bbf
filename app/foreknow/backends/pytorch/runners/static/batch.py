"""Pads the segments of a step to bucketed shapes, and encodes all inputs of the forward pass as one index tensor.

Padding always repeats the last real entry. A padding token therefore recomputes the last token, in the same slot.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, batched
from typing import NamedTuple

import numpy as np
import torch

from foreknow.backends.pytorch.runners.attention import compute_position_ids
from foreknow.backends.pytorch.runners.base import MIN_GPU_ROW_COUNT, Segment, get_logit_indices
from foreknow.backends.pytorch.runners.kv_cache import SlotIndices

_MAX_GATHERED_KEY_COUNT = 2**15  # per group, in which each segment has a separate copy of a shared prefix


class GroupShape(NamedTuple):
    """The padded sizes of one attention call. The last two are per segment."""

    segment_count: int
    query_count: int
    key_count: int


class BatchShape(NamedTuple):
    """The padded sizes of a forward pass. They determine the shape of every tensor in it."""

    token_count: int
    logit_count: int
    groups: tuple[GroupShape, ...]


class GroupInputs(NamedTuple):
    """The segments of one attention call."""

    query_indices: torch.Tensor  # [segments, queries], into the tokens of the pass
    slots: torch.Tensor  # [segments, keys], in position order


class BatchInputs(NamedTuple):
    """The inputs of a forward pass. The first four have one entry for each token."""

    token_ids: torch.Tensor
    position_ids: torch.Tensor
    new_slots: torch.Tensor
    output_indices: torch.Tensor  # into the concatenated queries of `groups`
    logit_indices: torch.Tensor
    groups: list[GroupInputs]


def encode_batch(segments: Sequence[Segment], new_slots: SlotIndices) -> tuple[BatchShape, torch.Tensor]:
    """Return the shape of the pass, and its inputs as one CPU tensor. The KV caches must include `new_slots`."""
    token_offsets = [0, *accumulate(len(segment.token_ids) for segment in segments)]
    output_indices = np.empty(len(new_slots), np.int64)
    group_shapes, group_arrays = [], []
    output_offset = 0
    for group_shape, segment_indices in _group_segments(segments):
        query_indices = np.empty((group_shape.segment_count, group_shape.query_count), np.int64)
        slots = np.empty((group_shape.segment_count, group_shape.key_count), np.int64)
        for row, segment_index in enumerate(segment_indices):
            start, end = token_offsets[segment_index : segment_index + 2]
            query_indices[row] = _pad_indices(np.arange(start, end), group_shape.query_count)
            slots[row] = _pad_indices(segments[segment_index].kv_cache.slots, group_shape.key_count)
            output_indices[start:end] = np.arange(end - start) + output_offset + row * group_shape.query_count
        for array in (query_indices, slots):
            array[len(segment_indices) :] = array[len(segment_indices) - 1]
            group_arrays.append(array.ravel())
        group_shapes.append(group_shape)
        output_offset += query_indices.size
    token_ids = [token_id for segment in segments for token_id in segment.token_ids]
    logit_indices = get_logit_indices(segments) or [0]
    token_count, logit_count = (_round_up(len(rows), MIN_GPU_ROW_COUNT, 128) for rows in (token_ids, logit_indices))
    token_arrays = token_ids, compute_position_ids(segments), new_slots, output_indices
    arrays = [*(_pad_indices(array, token_count) for array in token_arrays), _pad_indices(logit_indices, logit_count)]
    shape = BatchShape(token_count, logit_count, tuple(group_shapes))
    return shape, torch.from_numpy(np.concatenate(arrays + group_arrays))


def decode_batch(shape: BatchShape, encoded_inputs: torch.Tensor) -> BatchInputs:
    """Split a result of `encode_batch`, on any device, into views."""
    sizes = [shape.token_count] * 4 + [shape.logit_count]
    for group in shape.groups:
        sizes += [group.segment_count * group.query_count, group.segment_count * group.key_count]
    token_ids, position_ids, new_slots, output_indices, logit_indices, *group_tensors = encoded_inputs.split(sizes)
    groups = [
        GroupInputs(query_indices.view(group.segment_count, -1), slots.view(group.segment_count, -1))
        for group, (query_indices, slots) in zip(shape.groups, batched(group_tensors, 2, strict=True), strict=True)
    ]
    return BatchInputs(token_ids, position_ids, new_slots, output_indices, logit_indices, groups)


def _group_segments(segments: Sequence[Segment]) -> Iterator[tuple[GroupShape, Sequence[int]]]:
    """Yield the shape and the segment indices of each attention call.

    A segment's padded query and key counts depend only on its own lengths, so its result is batch-invariant.
    """
    indices_by_counts: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for index, segment in enumerate(segments):
        query_count = 1 if len(segment.token_ids) == 1 else _round_up(len(segment.token_ids), 32, 128)
        indices_by_counts[query_count, _round_up(len(segment.kv_cache.slots), 128, 1024)].append(index)
    for (query_count, key_count), indices in sorted(indices_by_counts.items()):
        for group_indices in batched(indices, max(1, _MAX_GATHERED_KEY_COUNT // key_count), strict=False):
            yield GroupShape(_round_up(len(group_indices), 1, 32), query_count, key_count), group_indices


def _round_up(count: int, minimum: int, max_step: int) -> int:
    """Round `count` up to a power of two between `minimum` and `max_step`, or else to a multiple of `max_step`."""
    return count + -count % max_step if count > max_step else max(minimum, 1 << (count - 1).bit_length())


def _pad_indices(indices: Sequence[int] | SlotIndices, length: int) -> SlotIndices:
    return np.asarray(indices, np.int64).take(np.arange(length), mode="clip")
