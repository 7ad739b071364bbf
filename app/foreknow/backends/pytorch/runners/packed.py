"""The eager runner: concatenates all segments of a step into one token sequence, on a paged KV cache."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from foreknow.backends.pytorch.runners.attention import (
    AttentionGroup,
    ForwardContext,
    build_packed_group,
    compute_position_ids,
    set_forward_context,
)
from foreknow.backends.pytorch.runners.base import (
    MIN_GPU_ROW_COUNT,
    Segment,
    get_logit_indices,
    get_max_batch_size,
    get_step_token_limit,
)
from foreknow.backends.pytorch.runners.kv_cache import PagedRunner


class PackedRunner(PagedRunner):
    """A `Runner` for models whose attention implementation is set to `ATTENTION_IMPLEMENTATION`."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self._model = model
        self._device = model.device
        is_cpu = self._device.type == "cpu"
        self.max_batch_size = get_max_batch_size(self._device)
        self.max_prefill_tokens = get_step_token_limit(self._device)
        # Beyond this many masked query-key pairs in a group, another attention call is cheaper.
        self._max_masked_pairs = 2**13 if is_cpu else 2**22
        self._min_row_count = 0 if is_cpu else MIN_GPU_ROW_COUNT
        self.sliding_windows: set[int | None] = set()

    def run_segments(self, segments: Sequence[Segment]) -> torch.Tensor:
        new_slots = self.extend_caches(segments)
        logit_indices = get_logit_indices(segments)
        token_ids = [token_id for segment in segments for token_id in segment.token_ids]
        groups = list(self._build_attention_groups(segments))
        context = ForwardContext(self.kv_cache_pool, self._to_tensor(new_slots), groups, self.sliding_windows)
        with set_forward_context(context):
            logits: torch.Tensor = self._model(
                input_ids=self._to_padded_tensor(token_ids)[None],
                position_ids=self._to_padded_tensor(compute_position_ids(segments))[None],
                logits_to_keep=self._to_padded_tensor(logit_indices or [0]),
                use_cache=False,
            ).logits
        return logits[0, : len(logit_indices)]

    def _to_tensor(self, values: Sequence[int] | NDArray[np.int64]) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self._device)

    def _to_padded_tensor(self, values: Sequence[int] | NDArray[np.int64]) -> torch.Tensor:
        if len(values) < self._min_row_count:
            values = np.pad(values, (0, self._min_row_count - len(values)))
        return self._to_tensor(values)

    def _build_attention_groups(self, segments: Sequence[Segment]) -> Iterator[AttentionGroup]:
        """Partition `segments` into groups. A segment that a probe reads never shares its keys with another.

        In bf16, attending over other sequences' masked keys changes the rounding, which can shift a score by 0.05.
        """
        token_offset = 0
        for is_probed, adjacent_segments in groupby(segments, lambda segment: bool(segment.pooling_spans)):
            if is_probed:
                partitions = [[segment] for segment in adjacent_segments]
            else:
                partitions = list(self._split_by_overlap(adjacent_segments))
            for partition in partitions:
                yield build_packed_group(partition, token_offset, self._device)
                token_offset += sum(len(segment.token_ids) for segment in partition)

    def _split_by_overlap(self, segments: Iterable[Segment]) -> Iterator[list[Segment]]:
        """Yield runs of adjacent segments that share enough slots to attend over their union."""
        partition: list[Segment] = []
        partition_slots: set[int] = set()
        query_count = 0
        for segment in segments:
            segment_slots = set(segment.kv_cache.slots.tolist())
            masked_pair_count = (query_count + len(segment.token_ids)) * len(partition_slots ^ segment_slots)
            if partition and masked_pair_count > self._max_masked_pairs:
                yield partition
                partition, partition_slots, query_count = [], set(), 0
            partition.append(segment)
            partition_slots |= segment_slots
            query_count += len(segment.token_ids)
        yield partition
