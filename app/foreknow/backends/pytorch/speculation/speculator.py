"""Decides which sequences of a step get a draft, and removes rejected draft tokens from the KV cache."""

from foreknow.backends.pytorch.runners.base import Runner
from foreknow.backends.pytorch.runners.fused import FusedRunner
from foreknow.backends.pytorch.scheduling.scheduler import SchedulerOutput
from foreknow.backends.pytorch.scheduling.sequence import SequenceState
from foreknow.backends.pytorch.speculation.draft_model import DraftModel
from foreknow.backends.pytorch.speculation.prompt_lookup import find_continuation

_MIN_RELIABLE_MATCH_LENGTH = 4  # With a shorter match, the draft model predicts better than prompt lookup.
_MIN_TOKENS_FOR_DRAFT_MODEL = 4  # Most short answers end before the draft model's prefill would pay off.


class Speculator:
    """Fills the rows that a memory-bound decode step has to spare with drafts.

    It is active only with the fused runner, because in the others a draft would change the rounding of the logits.
    """

    def __init__(self, runner: Runner, draft_model: DraftModel | None) -> None:
        self._runner = runner if isinstance(runner, FusedRunner) else None
        self._draft_model = draft_model

    def propose_drafts(self, batch: SchedulerOutput) -> None:
        """Set `draft_token_ids` of the decoding sequences. `discard_draft` must follow for each."""
        if self._runner is None or batch.prefills:
            return
        max_length = self._runner.memory_bound_row_count // len(batch.decodes) - 1
        for sequence in batch.decodes:
            sequence.draft_token_ids = self._propose_draft(sequence, max_length)

    def discard_draft(self, sequence: SequenceState, accepted_count: int) -> None:
        """Keep only the first `accepted_count` draft tokens in the KV cache."""
        if self._runner and sequence.draft_token_ids and not sequence.request_state.error:
            self._runner.remove_last_tokens(sequence.kv_cache, len(sequence.draft_token_ids) - accepted_count)
        sequence.draft_token_ids = ()

    def release_sequence(self, sequence: SequenceState) -> None:
        if self._draft_model:
            self._draft_model.release_sequence(sequence)

    def _propose_draft(self, sequence: SequenceState, max_length: int) -> list[int]:
        completion = sequence.completions[0]
        generated_count = len(completion.token_ids)
        max_length = min(max_length, sequence.request.max_tokens - generated_count - 1)
        is_forced = generated_count < len(completion.sampling_params.forced_token_ids)
        if max_length < 1 or is_forced or len(sequence.completions) > 1:
            return []
        token_ids = [*sequence.request.prompt.token_ids, *completion.token_ids]
        draft, match_length = find_continuation(token_ids, max_length)
        if match_length >= _MIN_RELIABLE_MATCH_LENGTH:
            return draft
        if self._draft_model and generated_count >= _MIN_TOKENS_FOR_DRAFT_MODEL:
            return self._draft_model.propose_tokens(sequence, token_ids, max_length)
        return draft[: match_length - 1]  # Even a spare row costs some time.
