"""Drafts tokens with a small model that has the same tokenizer."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from foreknow.backends.pytorch.model_runner import ModelRunner
from foreknow.backends.pytorch.runners.base import KVCache, Segment
from foreknow.backends.pytorch.runners.fused import FUSED_MODEL_TYPES, FusedRunner
from foreknow.errors import ModelError
from foreknow.models.checkpoint import Checkpoint
from foreknow.prompts.builder import get_common_prefix_length

# The draft model reads at most this many tokens before it drafts, so that a long prompt causes no pause.
_MAX_UNREAD_TOKENS = 128
_MAX_CONTEXT_TOKENS = 1024
# Drafting ends when the draft model's probability of the whole draft is below this: another pass would cost more
# time than it is expected to save.
_MIN_DRAFT_PROBABILITY = 0.3


@dataclass
class _Context:
    """The KV cache of `token_ids`, which start at index `start` of a sequence and may end in a rejected draft."""

    kv_cache: KVCache
    start: int
    token_ids: list[int]


class DraftModel:
    """A model in int8, and its KV cache for each sequence that it drafts for.

    Raises:
        ModelError: The fused runner doesn't support the draft model or the `target` model.
    """

    def __init__(self, checkpoint: Checkpoint, target: ModelRunner) -> None:
        model_runner = ModelRunner(checkpoint, "cpu", "int8")
        if not (isinstance(model_runner.runner, FusedRunner) and isinstance(target.runner, FusedRunner)):
            raise ModelError(
                f"Can't draft with {checkpoint.name}: it and the served model must both run on the fused int8 runner, "
                f"which supports {', '.join(FUSED_MODEL_TYPES)}",
                "draft_model",
            )
        self._runner = model_runner.runner
        self._vocab_size = min(model_runner.vocab_size, target.vocab_size)  # One may have padding rows.
        self._contexts: dict[Hashable, _Context] = {}

    @torch.inference_mode()
    def propose_tokens(self, sequence_key: Hashable, token_ids: Sequence[int], max_count: int) -> list[int]:
        """Continue `token_ids` greedily, with between 1 and `max_count` tokens."""
        context = self._restore_context(sequence_key, token_ids)
        unread_ids = token_ids[context.start + len(context.token_ids) :]
        draft: list[int] = []
        draft_probability = 1.0
        while len(draft) < max_count and draft_probability >= _MIN_DRAFT_PROBABILITY:
            input_ids = [min(token_id, self._vocab_size - 1) for token_id in draft[-1:] or unread_ids]
            logits = self._runner.run_segments([Segment(context.kv_cache, input_ids, needs_logits=True)])
            context.token_ids += input_ids
            probabilities = logits[0, : self._vocab_size].softmax(-1).numpy()
            draft.append(int(probabilities.argmax()))
            draft_probability *= probabilities[draft[-1]]
        return draft

    def release_sequence(self, sequence_key: Hashable) -> None:
        if context := self._contexts.pop(sequence_key, None):
            self._runner.release_cache(context.kv_cache)

    def _restore_context(self, sequence_key: Hashable, token_ids: Sequence[int]) -> _Context:
        """Return a context that holds a part of `token_ids` and leaves at least the last token unread."""
        if context := self._contexts.get(sequence_key):
            valid_count = get_common_prefix_length(context.token_ids, token_ids[context.start : -1])
            length = len(token_ids) - context.start
            if length - valid_count <= _MAX_UNREAD_TOKENS and length <= _MAX_CONTEXT_TOKENS:
                self._runner.remove_last_tokens(context.kv_cache, len(context.token_ids) - valid_count)
                del context.token_ids[valid_count:]
                return context
        self.release_sequence(sequence_key)
        start = max(len(token_ids) - _MAX_UNREAD_TOKENS, 0)
        context = self._contexts[sequence_key] = _Context(self._runner.create_cache(), start, [])
        return context
