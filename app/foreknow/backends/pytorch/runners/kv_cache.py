"""The paged KV cache: a pool of reference-counted slots, with one token per slot.

A sequence's cache is an array of slot indices, so sequences share a prefix without copying it, and join or leave a
batch without moving any keys or values.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from foreknow.backends.pytorch.runners.base import Segment

SlotIndices = NDArray[np.int64]


@dataclass
class PagedKVCache:
    """One sequence's slots in a `KVCachePool`, in position order."""

    slots: SlotIndices


class KVCachePool:
    """Allocates slots and stores their keys and values. It grows on demand; the scheduler enforces the limit.

    Attributes:
        tensors: The keys and the values, each [slots, kv_heads, head_dim], for each attention call of a forward pass.
            Indexing by call rather than by layer gives a looped block separate tensors for each loop.
    """

    def __init__(self) -> None:
        self.tensors: list[list[torch.Tensor]] = []
        self._reference_counts = np.zeros(0, np.int64)
        self._free_slot_heap: list[int] = []

    @property
    def capacity(self) -> int:
        """The number of slots, used or free."""
        return len(self._reference_counts)

    @property
    def used_slot_count(self) -> int:
        return self.capacity - len(self._free_slot_heap)

    def allocate_slots(self, slot_count: int) -> SlotIndices:
        """Allocate `slot_count` slots, each with a reference count of 1."""
        if slot_count > len(self._free_slot_heap):
            capacity = self.capacity
            extra_capacity = max(slot_count, 1024, capacity // 4)
            self._reference_counts = np.pad(self._reference_counts, (0, extra_capacity))
            self._free_slot_heap.extend(range(capacity, capacity + extra_capacity))
        # Allocating the lowest indices first minimizes the resident memory.
        slots = np.array([heapq.heappop(self._free_slot_heap) for _ in range(slot_count)], np.int64)
        self.retain_slots(slots)
        return slots

    def retain_slots(self, slots: SlotIndices) -> None:
        """Increment the reference counts of `slots`."""
        self._reference_counts[slots] += 1

    def free_slots(self, slots: SlotIndices) -> None:
        """Decrement the reference counts of `slots`, and make those that reach 0 available for allocation."""
        self._reference_counts[slots] -= 1
        for slot in slots[self._reference_counts[slots] == 0].tolist():
            heapq.heappush(self._free_slot_heap, slot)

    def write_kv(
        self, call_index: int, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> list[torch.Tensor]:
        """Store `keys` and `values`, each [1, kv_heads, tokens, head_dim], and return `tensors[call_index]`."""
        if call_index == len(self.tensors):
            self.tensors.append([states.new_empty(0, states.shape[1], states.shape[3]) for states in (keys, values)])
        buffers = self.tensors[call_index]
        for index, states in enumerate((keys, values)):
            buffer = buffers[index]
            if len(buffer) < self.capacity:
                resized_buffer = buffer.new_empty(self.capacity, *buffer.shape[1:])
                resized_buffer[: len(buffer)] = buffer
                buffers[index] = resized_buffer
            buffers[index].index_copy_(0, slots, states[0].transpose(0, 1))
        return buffers


class PagedRunner:
    """The cache methods of a `Runner` whose sequences are slots in `kv_cache_pool`."""

    supports_prefix_sharing = True

    def __init__(self) -> None:
        self.kv_cache_pool = KVCachePool()

    @property
    def bytes_per_token(self) -> int:
        return sum(tensor[0].nbytes for kv_tensors in self.kv_cache_pool.tensors for tensor in kv_tensors)

    def create_cache(self) -> PagedKVCache:
        return PagedKVCache(np.zeros(0, np.int64))

    def fork_cache(self, kv_cache: PagedKVCache) -> PagedKVCache:
        self.kv_cache_pool.retain_slots(kv_cache.slots)
        return PagedKVCache(kv_cache.slots)

    def fork_prefix(self, kv_cache: PagedKVCache, token_count: int) -> PagedKVCache:
        return self.fork_cache(PagedKVCache(kv_cache.slots[:token_count]))

    def release_cache(self, kv_cache: PagedKVCache) -> None:
        self.kv_cache_pool.free_slots(kv_cache.slots)
        kv_cache.slots = kv_cache.slots[:0]

    def extend_caches(self, segments: Sequence[Segment]) -> SlotIndices:
        """Append a new slot for each token of `segments` to its KV cache, and return those slots in token order."""
        new_slots = self.kv_cache_pool.allocate_slots(sum(len(segment.token_ids) for segment in segments))
        start = 0
        for segment in segments:
            end = start + len(segment.token_ids)
            segment.kv_cache.slots = np.concatenate([segment.kv_cache.slots, new_slots[start:end]])
            start = end
        return new_slots
