"""The immutable request that a backend executes."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field

from foreknow.core.features import ActivationSite, FeatureSpec, LayerIndex, ProbeFeatures
from foreknow.core.messages import Message
from foreknow.core.prompt import EncodedPrompt

type Scorer = Callable[[ProbeFeatures], Sequence[float]]

# For a request that reads no probe. `uses_first_token` lets its prefill share a batch with decoding sequences.
DEFAULT_FEATURE_SPEC = FeatureSpec((ActivationSite("prompt_end", 0),), uses_first_token=True)


@dataclass(frozen=True)
class SamplingParams:
    """How one completion is decoded: greedily, or by sampling with no repetition penalty.

    Attributes:
        temperature: Values below `MIN_SAMPLING_TEMPERATURE` decode greedily.
        seed: Seeds the completion's own random number generator.
        forced_token_ids: The completion's first tokens, for measuring their probability.
        top_p: The probability mass of the most likely tokens that sampling is restricted to.
    """

    temperature: float = 0.0
    seed: int | None = None
    forced_token_ids: tuple[int, ...] = ()
    top_p: float = 1.0


@dataclass(frozen=True)
class EngineRequest:
    """Prefill a prompt and score it; if the first score reaches `min_score`, decode a completion for each of
    `sampling_params`. A request can be pickled if its `scorer` can.

    Attributes:
        prompt: The tokenized prompt.
        feature_spec: The features to extract during the prefill.
        scorer: Maps the features to scores. Without one, nothing is gated and the output holds the features.
        min_score: The lowest first score at which completions are decoded.
        sampling_params: One entry for each completion; empty for a request that only scores.
        max_tokens: The maximum length of each completion, including the end-of-sequence token.
        stop: Strings that end a completion, and are excluded from its text.
        stream: Whether to output text as it is decoded. Allows at most one completion.
        token_layers: The layers whose hidden states are output with each generated token. Allows at most one
            completion, and requires `BackendCapabilities.token_level_decoding`.
        candidate_token_ids: Tokens whose log-probability as the first completion token is reported. Requires
            `feature_spec.uses_first_token`.
        messages: The prompt before the chat template, for backends that take text.
        cache_read_keys: The keys under which to look up the prompt in the prefix cache. A hit changes the
            floating-point rounding, so a request whose score is compared with a calibrated bound sets none.
        cache_write_keys: The keys under which to store the prompt in the prefix cache.
        is_follow_up: The caller's request has already waited in the queue once, so this one goes ahead of new
            requests of similar length.
        store: OpenAI's parameter of that name, which is forwarded to a remote server.
        safety_identifier: Likewise.
        request_id: Identifies the request to `abort_request`, and must not be reused after an abort.
            `dataclasses.replace` keeps it.

    Raises:
        ValueError: The fields contradict each other.
    """

    prompt: EncodedPrompt
    feature_spec: FeatureSpec = DEFAULT_FEATURE_SPEC
    scorer: Scorer | None = None
    _: KW_ONLY
    min_score: float = 0.0
    sampling_params: tuple[SamplingParams, ...] = ()
    max_tokens: int = 0
    stop: tuple[str, ...] = ()
    stream: bool = False
    token_layers: tuple[LayerIndex, ...] = ()
    candidate_token_ids: tuple[int, ...] = ()
    messages: tuple[Message, ...] = ()
    cache_read_keys: tuple[str, ...] = ()
    cache_write_keys: tuple[str, ...] = ()
    is_follow_up: bool = False
    store: bool | None = None
    safety_identifier: str | None = None
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        if self.sampling_params and self.max_tokens < 1:
            raise ValueError(f"max_tokens must be at least 1 when sampling_params is set, got {self.max_tokens}")
        for name in ("stream", "token_layers"):
            if getattr(self, name) and len(self.sampling_params) > 1:
                raise ValueError(f"{name} allows one entry in sampling_params, got {len(self.sampling_params)}")

    def passes_gate(self, scores: Sequence[float]) -> bool:
        """Return whether completions are decoded at `scores`, which are empty for a request without a scorer."""
        return not scores or scores[0] >= self.min_score
