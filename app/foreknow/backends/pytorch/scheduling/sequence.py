"""The mutable state of the requests in the engine. Only the engine's thread uses it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from foreknow.backends.pytorch.scheduling.completion import CompletionState
from foreknow.core.features import FloatArray, ProbeFeatures
from foreknow.core.outputs import EngineOutput
from foreknow.core.request import EngineRequest
from foreknow.errors import ModelError

if TYPE_CHECKING:
    from foreknow.prompts.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_MIN_RESERVED_DECODE_TOKENS = 64


@dataclass(eq=False)
class RequestState:
    """The state that all sequences of one request share.

    Attributes:
        scores: None until the request is scored; empty after that if it has no scorer.
        completions: Created when the request passes the gate.
        error: The first failure. The engine reports it at the end of the step.
        is_abort_pending: An abort is queued for after the current step. Any thread may set it.
        is_closed: The request was aborted, or its error or final output was reported.
    """

    request: EngineRequest
    scores: tuple[float, ...] | None = None
    features: ProbeFeatures | None = None
    candidate_logprobs: tuple[float, ...] = ()
    completions: list[CompletionState] = field(default_factory=list)
    error: ModelError | None = None
    is_abort_pending: bool = False
    is_closed: bool = False

    @property
    def is_scored(self) -> bool:
        return self.scores is not None

    def count_reserved_tokens(self, generated_count: int = 0) -> int:
        """Return the KV cache slots to budget for beyond the prefill. The budget of a long completion grows with it."""
        request = self.request
        if not request.sampling_params:
            return 0
        decode_tokens = min(request.max_tokens, max(generated_count, _MIN_RESERVED_DECODE_TOKENS))
        return request.prompt.suffix_length + len(request.sampling_params) * decode_tokens

    def set_features(self, features: ProbeFeatures, tokenizer: Tokenizer) -> None:
        """Score the prompt's `features`, and create the completions if the request passes the gate."""
        request = self.request
        self.scores = tuple(request.scorer(features)) if request.scorer else ()
        self.features = None if request.scorer else features
        if request.passes_gate(self.scores):
            self.completions = [CompletionState(request, params, tokenizer) for params in request.sampling_params]

    def set_error(self, error: ModelError) -> None:
        """Fail the request with `error`, unless it has failed already."""
        self.error = self.error or error

    @contextmanager
    def capture_errors(self, stage: str) -> Iterator[None]:
        """Convert an exception in the block to a failure of this request alone. `stage` names the work."""
        try:
            yield
        except ModelError as error:
            self.set_error(error)
        except Exception as error:
            logger.exception("Request %s failed during %s", self.request.request_id, stage)
            self.set_error(ModelError(f"The request failed during {stage}: {type(error).__name__}"))

    def build_output(self, is_finished: bool) -> EngineOutput:
        """Return the next output, with the text that no earlier output has carried."""
        return EngineOutput(
            request_id=self.request.request_id,
            scores=self.scores or (),
            prompt_token_count=len(self.request.prompt.token_ids),
            text_delta=self.completions[0].pop_text_delta() if self.completions else "",
            tokens=self.completions[0].pop_token_outputs() if self.completions else (),
            is_finished=is_finished,
            completions=tuple(completion.to_output() for completion in self.completions) if is_finished else (),
            features=self.features if is_finished else None,
            candidate_logprobs=self.candidate_logprobs if is_finished else (),
        )


@dataclass(eq=False)
class SequenceState:
    """One row of a batch: a prompt in prefill, or those completions of a request that have the same tokens so far.

    Attributes:
        kv_cache: The runner's cache; None before the first step.
        position: The index of the next prompt token to prefill.
        scoring_position: The value of `position` at which all features of the request are available.
        hidden_states: The pooled hidden states, summed over the prefill chunks so far. Shape [sites, hidden size].
        completions: The unfinished completions that this sequence decodes.
        draft_token_ids: The guessed continuation, which the current step verifies.
    """

    request_state: RequestState
    kv_cache: Any = None
    position: int = 0
    scoring_position: int = 0
    hidden_states: FloatArray | None = None
    completions: list[CompletionState] = field(default_factory=list)
    draft_token_ids: Sequence[int] = ()

    @property
    def request(self) -> EngineRequest:
        return self.request_state.request

    @property
    def remaining_prefill_tokens(self) -> int:
        """The prompt tokens left before scoring; after scoring, those left before decoding, if it will decode."""
        if not self.request_state.is_scored:
            return self.scoring_position - self.position
        return len(self.request.prompt.token_ids) - self.position if self.completions else 0
