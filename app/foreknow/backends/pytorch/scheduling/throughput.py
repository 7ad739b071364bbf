"""Estimation of the rate at which the queue of prompts drains."""

import math

_DECAY_SECONDS = 20
# A lookup prefills several tokens for each admitted one. A few steps of nothing else must not make the ratio unbounded.
_MAX_TOKENS_PER_ADMITTED_TOKEN = 8


class ThroughputEstimator:
    """An exponential moving average of the step time per admitted prompt token."""

    def __init__(self) -> None:
        self._seconds = self._admitted_tokens = self._computed_tokens = 0.0
        self.seconds_per_token = 0.0

    def record_step(self, seconds: float, admitted_tokens: int, computed_tokens: int) -> None:
        """Add a step that prefilled `computed_tokens` in `seconds`, of which the backlog held `admitted_tokens`."""
        decay = math.exp(-seconds / _DECAY_SECONDS)
        self._seconds = decay * self._seconds + seconds
        self._admitted_tokens = decay * self._admitted_tokens + admitted_tokens
        self._computed_tokens = decay * self._computed_tokens + computed_tokens
        token_count = max(self._admitted_tokens, self._computed_tokens / _MAX_TOKENS_PER_ADMITTED_TOKEN)
        self.seconds_per_token = self._seconds / token_count
