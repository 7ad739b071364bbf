"""The execute stage of a step: one forward pass, and the scoring of the prompts that it completes."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import count, islice, takewhile

import numpy as np

from foreknow.backends.pytorch.model_runner import ModelRunner
from foreknow.backends.pytorch.runners.base import Segment
from foreknow.backends.pytorch.sampler import Sampler
from foreknow.backends.pytorch.scheduling.scheduler import PrefillChunk, SchedulerOutput
from foreknow.backends.pytorch.scheduling.sequence import SequenceState
from foreknow.core.features import FloatArray, ProbeFeatures
from foreknow.errors import NOT_FINITE_MESSAGE, ModelError


@dataclass(frozen=True)
class SequenceLogits:
    """The next-token distribution of one sequence: row `row_index` of `sampler`.

    `hidden_states` are the states behind it, [token layers, hidden size], if the request has `token_layers`.
    """

    sampler: Sampler
    row_index: int
    hidden_states: FloatArray | None = None


class BatchExecutor:
    """Runs batches on a `ModelRunner`."""

    def __init__(self, model_runner: ModelRunner) -> None:
        self._model_runner = model_runner

    def execute_batch(self, batch: SchedulerOutput) -> dict[SequenceState, list[SequenceLogits]]:
        """Advance each sequence of `batch`, and score those whose features are then complete.

        A failure in scoring is recorded on its request. An exception means that the forward pass failed.

        Returns:
            For each sequence that needs them, the logits of its next token and of the token after each draft token.
            Empty if the pass exited early.
        """
        segments = [self._prepare_prefill(chunk) for chunk in batch.prefills]
        segments += [_prepare_decode(sequence) for sequence in batch.decodes]
        feature_spec = batch.prefills[0].sequence.request.feature_spec if batch.prefills else None
        sequences = [
            sequence for sequence, segment in zip(batch.sequences, segments, strict=True) if segment.needs_logits
        ]
        token_layers = {layer for sequence in sequences for layer in sequence.request.token_layers}
        output = self._model_runner.forward(
            segments, feature_spec, partial(self._process_hidden_states, batch), token_layers
        )
        if output.logits is None:
            return {}
        sampler = Sampler(output.logits)
        row_indices = count()
        logits_by_sequence = {}
        for sequence in sequences:
            state, layers = sequence.request_state, sequence.request.token_layers
            rows = list(islice(row_indices, 1 + len(sequence.draft_token_ids)))
            # A draft token that may be rejected must not fail the request.
            finite_rows = takewhile(lambda row: math.isfinite(sampler.entropies[row]), rows)
            logits = [SequenceLogits(sampler, row, output.get_token_states(row, layers)) for row in finite_rows]
            logits_by_sequence[sequence] = logits
            if not logits:
                state.set_error(ModelError(NOT_FINITE_MESSAGE))
            elif not state.is_scored and state.request.feature_spec.uses_first_token:
                with state.capture_errors("scoring"):
                    self._score_sequence(sequence, logits[0])
        return logits_by_sequence

    def _prepare_prefill(self, chunk: PrefillChunk) -> Segment:
        sequence = chunk.sequence
        request, start = sequence.request, sequence.position
        if sequence.kv_cache is None:
            sequence.kv_cache = self._model_runner.create_kv_cache(request.prompt.prefix_token_ids)
        sequence.position += chunk.token_count
        is_last_chunk = sequence.position == len(request.prompt.token_ids)
        return Segment(
            sequence.kv_cache,
            request.prompt.token_ids[start : sequence.position],
            needs_logits=is_last_chunk and (request.feature_spec.uses_first_token or bool(request.sampling_params)),
            pooling_spans=request.prompt.get_relative_spans(start, request.feature_spec.token_positions),
        )

    def _process_hidden_states(self, batch: SchedulerOutput, hidden_states: FloatArray) -> bool:
        """Score what can be scored at the deepest site, and return whether the pass must run the remaining layers.

        Args:
            hidden_states: Shape [prefill chunks, sites, hidden size].
        """
        for (sequence, _), chunk_states in zip(batch.prefills, hidden_states, strict=True):
            if not sequence.request_state.is_scored:
                earlier_states = sequence.hidden_states
                sequence.hidden_states = (
                    chunk_states.copy() if earlier_states is None else earlier_states + chunk_states
                )
        if batch.prefills[0].sequence.request.feature_spec.uses_first_token:
            return True
        for sequence, _ in batch.prefills:
            if not sequence.request_state.is_scored and not sequence.remaining_prefill_tokens:
                with sequence.request_state.capture_errors("scoring"):
                    self._score_sequence(sequence, None)
        return any(
            sequence.completions or (sequence.remaining_prefill_tokens and sequence.request.sampling_params)
            for sequence in batch.sequences
        )

    def _score_sequence(self, sequence: SequenceState, logits: SequenceLogits | None) -> None:
        """Score a prompt, and create its completions if it passes the gate."""
        state, request = sequence.request_state, sequence.request
        if sequence.hidden_states is None or not np.isfinite(sequence.hidden_states).all():
            raise ModelError(NOT_FINITE_MESSAGE)
        first_token_features = np.zeros(0, np.float32)
        if logits:
            first_token_features = self._model_runner.compute_first_token_features(logits.sampler, logits.row_index)
            state.candidate_logprobs = tuple(
                logits.sampler.get_logprob(logits.row_index, token_id) for token_id in request.candidate_token_ids
            )
        state.set_features(ProbeFeatures(sequence.hidden_states, first_token_features), self._model_runner.tokenizer)
        sequence.hidden_states = None
        sequence.completions = list(state.completions)


def _prepare_decode(sequence: SequenceState) -> Segment:
    token_ids = [sequence.completions[0].token_ids[-1], *sequence.draft_token_ids]
    return Segment(sequence.kv_cache, token_ids, needs_logits=True, draft_length=len(sequence.draft_token_ids))
