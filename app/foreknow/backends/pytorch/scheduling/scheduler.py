"""Selection of the sequences that run in each step. Imports no torch."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from foreknow.backends.pytorch.scheduling.backlog import LENGTH_CLASSES, get_length_class
from foreknow.backends.pytorch.scheduling.sequence import RequestState, SequenceState


class PrefillChunk(NamedTuple):
    """The next `token_count` prompt tokens of `sequence`."""

    sequence: SequenceState
    token_count: int


@dataclass
class SchedulerOutput:
    """The batch of one step. All of `prefills` have the same `FeatureSpec`."""

    prefills: list[PrefillChunk] = field(default_factory=list)
    decodes: list[SequenceState] = field(default_factory=list)

    @property
    def sequences(self) -> list[SequenceState]:
        return [chunk.sequence for chunk in self.prefills] + self.decodes


class Scheduler:
    """Schedules prefills round robin over prompt length classes, and first come, first served within each class.

    Every step has capacity for prefills, so a short request waits neither for a completion to end nor for the whole
    prefill of a long prompt. `schedule_step` removes sequences from the queues; the caller then passes each to
    `requeue_sequence` or `remove_sequence`.

    Args:
        max_batch_size: The maximum number of sequences in a step.
        max_prefill_tokens: The maximum number of prompt tokens in a step.
        max_cache_tokens: The KV cache budget of the requests that decode.
    """

    def __init__(self, max_batch_size: int, max_prefill_tokens: int, max_cache_tokens: int) -> None:
        self._max_batch_size = max_batch_size
        self._max_prefill_tokens = max_prefill_tokens
        self._max_cache_tokens = max_cache_tokens
        self._prefill_queues: list[deque[SequenceState]] = [deque() for _ in LENGTH_CLASSES]
        self._decode_queue: deque[SequenceState] = deque()
        self._sequence_counts: Counter[RequestState] = Counter()
        self._length_classes: dict[RequestState, int] = {}
        # For each length class, the KV cache tokens reserved by each request that has started, oldest first.
        self._reservations: list[dict[RequestState, int]] = [{} for _ in LENGTH_CLASSES]
        self._next_class = 0
        self._last_step_had_prefill = False

    @property
    def has_sequences(self) -> bool:
        return bool(self._sequence_counts)

    @property
    def has_waiting_prefills(self) -> bool:
        return any(self._prefill_queues)

    def add_sequence(self, sequence: SequenceState) -> None:
        """Queue a new sequence. A follow-up request goes ahead of those that are neither follow-ups nor started."""
        state = sequence.request_state
        self._sequence_counts[state] += 1
        length_class = self._length_classes.setdefault(state, get_length_class(sequence.remaining_prefill_tokens))
        queue, reservations = self._prefill_queues[length_class], self._reservations[length_class]
        if not sequence.remaining_prefill_tokens:
            self._decode_queue.append(sequence)
        elif sequence.request.is_follow_up:
            ahead = takewhile(lambda other: other.request.is_follow_up or other.request_state in reservations, queue)
            queue.insert(len(list(ahead)), sequence)
        else:
            queue.append(sequence)

    def requeue_sequence(self, sequence: SequenceState) -> None:
        """Return a scheduled sequence to its queue. An unfinished prefill keeps its position at the front."""
        if sequence.remaining_prefill_tokens:
            self._prefill_queues[self._length_classes[sequence.request_state]].appendleft(sequence)
        else:
            self._decode_queue.append(sequence)

    def remove_sequence(self, sequence: SequenceState) -> bool:
        """Remove a sequence that is in no queue, and return whether it was the last one of its request."""
        state = sequence.request_state
        self._sequence_counts[state] -= 1
        if self._sequence_counts[state]:
            return False
        del self._sequence_counts[state]
        self._reservations[self._length_classes.pop(state)].pop(state, None)
        return True

    def dequeue_closed_sequences(self) -> list[SequenceState]:
        """Take the sequences of aborted and failed requests out of the queues, for `remove_sequence`."""
        if not any(state.is_closed for state in self._sequence_counts):
            return []
        closed_sequences = []
        for queue in (*self._prefill_queues, self._decode_queue):
            sequences = list(queue)
            queue.clear()
            queue.extend(sequence for sequence in sequences if not sequence.request_state.is_closed)
            closed_sequences += [sequence for sequence in sequences if sequence.request_state.is_closed]
        return closed_sequences

    def schedule_step(self) -> SchedulerOutput:
        """Take the next batch out of the queues. It is empty if no sequence can run."""
        first_prefill = next(self._iterate_runnable_prefills(), None)
        # Decoding runs every layer. So a prefill that may exit early alternates with it, and any other joins its batch.
        can_mix = (
            first_prefill is not None
            and first_prefill.request.feature_spec.uses_first_token
            and self._max_batch_size > 1
        )
        batch = SchedulerOutput()
        if first_prefill is not None and (can_mix or not self._decode_queue or not self._last_step_had_prefill):
            batch.prefills = self._schedule_prefills(first_prefill)
            self._next_class = self._length_classes[first_prefill.request_state] + 1
        if can_mix or not batch.prefills:
            batch.decodes = self._schedule_decodes(self._max_batch_size - len(batch.prefills))
        self._last_step_had_prefill = bool(batch.prefills)
        return batch

    def _schedule_prefills(self, first_prefill: SequenceState) -> list[PrefillChunk]:
        chunks: list[PrefillChunk] = []
        token_budget = self._max_prefill_tokens
        for sequence in self._iterate_runnable_prefills():
            if sequence.request.feature_spec != first_prefill.request.feature_spec:
                continue
            # Chunk boundaries change the rounding, so only a prompt too long for any step is split, at fixed offsets.
            token_count = min(sequence.remaining_prefill_tokens, self._max_prefill_tokens)
            if token_count > token_budget:
                break
            token_budget -= token_count
            chunks.append(PrefillChunk(sequence, token_count))
            state = sequence.request_state
            self._reservations[self._length_classes[state]][state] = state.count_reserved_tokens()
            # Half of the batch is left for decoding.
            if 2 * len(chunks) >= self._max_batch_size:
                break
        for sequence, _ in chunks:
            self._prefill_queues[self._length_classes[sequence.request_state]].remove(sequence)
        return chunks

    def _schedule_decodes(self, max_count: int) -> list[SequenceState]:
        decodes: list[SequenceState] = []
        for _ in range(len(self._decode_queue)):
            if len(decodes) >= max_count:
                break
            sequence = self._decode_queue.popleft()
            if self._extend_reservation(sequence):
                decodes.append(sequence)
            else:
                self._decode_queue.append(sequence)
        return decodes

    def _extend_reservation(self, sequence: SequenceState) -> bool:
        """Reserve KV cache for the next decode step of `sequence`, or return False to pause it.

        The oldest request of each class may exceed the budget, so that it finishes and frees its reservation.
        """
        state = sequence.request_state
        reservations = self._reservations[self._length_classes[state]]
        extra_tokens = state.count_reserved_tokens(len(sequence.completions[0].token_ids)) - reservations[state]
        if extra_tokens > 0:
            if extra_tokens > self._count_free_tokens() and state is not next(iter(reservations)):
                return False
            reservations[state] += extra_tokens
        return True

    def _count_free_tokens(self) -> int:
        return self._max_cache_tokens - sum(sum(reservations.values()) for reservations in self._reservations)

    def _iterate_runnable_prefills(self) -> Iterator[SequenceState]:
        """Yield prefills in priority order. Requests that decode wait in order for KV cache; the others pass them."""
        for length_class in (*LENGTH_CLASSES[self._next_class :], *LENGTH_CLASSES[: self._next_class]):
            is_blocked, reservations = False, self._reservations[length_class]
            for sequence in self._prefill_queues[length_class]:
                state = sequence.request_state
                if state.request.sampling_params and state not in reservations:
                    # Each class may run one request beyond the budget, so that long prompts can't block short ones.
                    is_blocked = is_blocked or (
                        any(reservations.values()) and state.count_reserved_tokens() > self._count_free_tokens()
                    )
                    if is_blocked:
                        continue
                yield sequence
