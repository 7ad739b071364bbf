"""The immutable outputs of a backend."""

from dataclasses import dataclass
from typing import Literal

from foreknow.core.features import FloatArray, ProbeFeatures

type FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class TokenOutput:
    """One generated token of a request with `token_layers`.

    Attributes:
        text_end: The length of the completion's text up to and including this token, before stop strings apply.
        logprob: Its log-probability at temperature 1.
        entropy: The entropy of the distribution that it was drawn from.
        logprob_gap: The amount by which `logprob` is below the most likely token's.
        hidden_states: [token layers, hidden size], at the preceding token, whose forward pass predicted this one.
    """

    text_end: int
    logprob: float
    entropy: float
    logprob_gap: float
    hidden_states: FloatArray


@dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    """One finished completion. The last four fields require `BackendCapabilities.token_level_decoding`.

    Attributes:
        text: Without surrounding whitespace, and cut before the first stop string.
        finish_reason: "stop" at an end-of-sequence token or a stop string; "length" at `max_tokens`.
        is_complete: The model is known to have ended the text itself: neither `max_tokens` nor a stop string cut it.
        token_count: The number of generated tokens.
        token_ids: The generated tokens, including any end-of-sequence token.
        cumulative_logprob: The sum of the tokens' log-probabilities.
        cumulative_entropy: The sum of the entropies of the distributions that they were drawn from.
        max_logprob_gap: The largest amount by which a token's log-probability was below the most likely token's.
    """

    text: str
    finish_reason: FinishReason
    is_complete: bool
    token_count: int
    token_ids: tuple[int, ...] = ()
    cumulative_logprob: float = 0.0
    cumulative_entropy: float = 0.0
    max_logprob_gap: float = 0.0


@dataclass(frozen=True, kw_only=True)
class EngineOutput:
    """The progress or the result of one request.

    Attributes:
        request_id: That of the `EngineRequest`.
        scores: The result of the request's scorer, repeated on every output; empty without a scorer.
        prompt_token_count: The length of the prompt, as the backend counts it.
        text_delta: The text of the first completion since the previous output. Only a final output's may be empty.
        tokens: For a request with `token_layers`, the first completion's tokens since the previous output. They
            cover at least the text that has been output.
        is_finished: Whether this is the request's final output. The remaining fields are set only there.
        completions: One for each of the request's `sampling_params`, or none if the score was below `min_score`.
        features: Set only for a request without a scorer, since they are large.
        candidate_logprobs: The log-probability of each of the request's `candidate_token_ids`.
    """

    request_id: str
    scores: tuple[float, ...] = ()
    prompt_token_count: int
    text_delta: str = ""
    tokens: tuple[TokenOutput, ...] = ()
    is_finished: bool = True
    completions: tuple[CompletionOutput, ...] = ()
    features: ProbeFeatures | None = None
    candidate_logprobs: tuple[float, ...] = ()

    @property
    def score(self) -> float:
        """The first score, which the gate compares with `min_score`."""
        return self.scores[0]
