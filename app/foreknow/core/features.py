"""The activations that a probe reads: where they are in the model, and their values."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]
LayerIndex = tuple[int, int]  # (layer, loop), as in `ActivationSite`
PromptTokenPosition = Literal["prompt_end", "question_mean", "question_end"]
# Of a span in a reply: the token before it, whose state predicts it; the mean over its tokens; and its last token.
SpanTokenPosition = Literal["span_before", "span_mean", "span_end"]
# Only training can locate the last three positions, so no served probe reads them.
TokenPosition = Literal[PromptTokenPosition, SpanTokenPosition, "subject_end", "answer_start", "answer_end"]
PROMPT_TOKEN_POSITIONS: tuple[TokenPosition, ...] = get_args(PromptTokenPosition)
SPAN_TOKEN_POSITIONS: tuple[TokenPosition, ...] = get_args(SpanTokenPosition)
# Summary statistics of the first answer token's distribution. `p_k` is the probability of the token with rank k.
LOGIT_FEATURE_NAMES = (
    "entropy",
    "log_entropy",
    "p_1",
    "log_p_1",
    "margin",
    "log_p_5",
    "log_p_32",
    "p_top_5",
    "log_sum_exp",
)


class ActivationSite(NamedTuple):
    """The location of one hidden state vector. The fields and their order are stored in probe files.

    Attributes:
        token: The token position, or the span whose hidden states are averaged.
        layer: 0 for the embeddings, and n for the output of decoder block n, before any final norm.
        loop: The number of earlier passes through that block, in a model that runs its blocks several times.
    """

    token: TokenPosition
    layer: int
    loop: int = 0


@dataclass(frozen=True)
class FeatureSpec:
    """The features to extract from a prompt.

    Attributes:
        sites: The hidden states to read.
        uses_first_token: Whether to include the first answer token's distribution, which rules out an early exit.
    """

    sites: tuple[ActivationSite, ...]
    uses_first_token: bool

    @cached_property
    def token_positions(self) -> tuple[TokenPosition, ...]:
        """The distinct token positions of `sites`, in order of first use."""
        return tuple(dict.fromkeys(site.token for site in self.sites))

    @cached_property
    def is_question_only(self) -> bool:
        """Whether the features are complete at the question's last token, so the rest of the template can wait."""
        return not self.uses_first_token and set(self.token_positions) <= {"question_mean", "question_end"}


@dataclass(frozen=True)
class ProbeFeatures:
    """The values that a `FeatureSpec` selects from one prompt, or from one span of a reply.

    Attributes:
        hidden_states: Shape [site count, hidden size].
        first_token_features: The values of `LOGIT_FEATURE_NAMES`, followed by the most likely token's embedding.
            Empty unless the spec has `uses_first_token`. For a span of a reply, the statistics of its tokens.
    """

    hidden_states: FloatArray
    first_token_features: FloatArray

    def to_vector(self) -> FloatArray:
        """Flatten to a probe's input, of shape [site count * hidden size + first token feature count]."""
        return np.concatenate([self.hidden_states.ravel(), self.first_token_features])
