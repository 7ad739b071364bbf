"""The state of one completion while it is decoded."""

import random
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from foreknow.backends.detokenizer import IncrementalDetokenizer
from foreknow.core.features import FloatArray
from foreknow.core.outputs import CompletionOutput, TokenOutput
from foreknow.core.request import EngineRequest, SamplingParams
from foreknow.text.stop_strings import truncate_at_stop

if TYPE_CHECKING:
    from foreknow.prompts.tokenizer import Tokenizer


class SampledToken(NamedTuple):
    """A token and its statistics. The fields after `token_id` are as in `TokenOutput`."""

    token_id: int
    logprob: float
    entropy: float
    logprob_gap: float
    hidden_states: FloatArray | None = None


class CompletionState:
    """Accumulates the tokens of one completion, converts them to text, and detects its end."""

    def __init__(self, request: EngineRequest, sampling_params: SamplingParams, tokenizer: Tokenizer) -> None:
        self.sampling_params = sampling_params
        # One generator for each completion, so that other sequences don't consume its random numbers.
        self.random_generator = random.Random(sampling_params.seed)
        self.token_ids: list[int] = []
        self._request = request
        self._tokenizer = tokenizer
        needs_partial_text = request.stream or request.stop or request.token_layers
        self._detokenizer = IncrementalDetokenizer(tokenizer, request.stop) if needs_partial_text else None
        self._cumulative_logprob = self._cumulative_entropy = self._max_logprob_gap = 0.0
        self._text_delta = ""
        self._token_outputs: list[TokenOutput] = []
        self._popped_length = 0
        self._output: CompletionOutput | None = None

    @property
    def is_finished(self) -> bool:
        return self._output is not None

    @property
    def has_text_delta(self) -> bool:
        return bool(self._text_delta)

    def append_token(self, token: SampledToken, eos_token_ids: Collection[int]) -> None:
        """Add `token`, and finish at one of `eos_token_ids`, at a stop string, or at the request's `max_tokens`."""
        self.token_ids.append(token.token_id)
        self._cumulative_logprob += token.logprob
        self._cumulative_entropy += token.entropy
        self._max_logprob_gap = max(self._max_logprob_gap, token.logprob_gap)
        if self._detokenizer:
            self._text_delta += self._detokenizer.add_token(token.token_id)
            if token.hidden_states is not None:
                text_end = self._detokenizer.text_length
                self._token_outputs.append(
                    TokenOutput(text_end, token.logprob, token.entropy, token.logprob_gap, token.hidden_states)
                )
        is_eos = token.token_id in eos_token_ids
        has_stop_string = self._detokenizer and self._detokenizer.has_stop_string
        if is_eos or has_stop_string or len(self.token_ids) == self._request.max_tokens:
            self._finish_completion(is_eos)

    def pop_token_outputs(self) -> tuple[TokenOutput, ...]:
        """Return the tokens since the previous call, if the request has `token_layers`."""
        token_outputs, self._token_outputs = self._token_outputs, []
        return tuple(token_outputs)

    def pop_text_delta(self) -> str:
        """Return the text that has become final since the previous call."""
        text_delta, self._text_delta = self._text_delta, ""
        self._popped_length += len(text_delta)
        return text_delta

    def to_output(self) -> CompletionOutput:
        """Return the finished completion.

        Raises:
            RuntimeError: It is unfinished.
        """
        if self._output is None:
            raise RuntimeError(f"The completion is unfinished after {len(self.token_ids)} tokens")
        return self._output

    def _finish_completion(self, is_eos: bool) -> None:
        full_text = self._tokenizer.decode_answer(self.token_ids)
        text = truncate_at_stop(full_text, self._request.stop)
        is_truncated = text != full_text
        self._text_delta = text[self._popped_length :]
        self._output = CompletionOutput(
            text=text,
            finish_reason="stop" if is_eos or is_truncated else "length",
            is_complete=is_eos and not is_truncated,
            token_count=len(self.token_ids),
            token_ids=tuple(self.token_ids),
            cumulative_logprob=self._cumulative_logprob,
            cumulative_entropy=self._cumulative_entropy,
            max_logprob_gap=self._max_logprob_gap,
        )
