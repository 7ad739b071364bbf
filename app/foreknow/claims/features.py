"""Turns a reply's text and tokens into spans with probe features. Training and serving share it."""

import math
import re
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from foreknow.claims.segmenter import Segment, Segmenter
from foreknow.claims.spans import SPAN_KINDS, Span, find_spans
from foreknow.core.features import ActivationSite, LayerIndex, ProbeFeatures
from foreknow.core.messages import Message
from foreknow.core.outputs import TokenOutput

# The layout of a span's `ProbeFeatures.first_token_features`. Probe files depend on it.
SPAN_STATISTIC_NAMES = (
    "logprob",
    "probability",
    "min_logprob",
    "first_logprob",
    "max_entropy",
    "mean_entropy",
    "first_entropy",
    "max_logprob_gap",
    "log_token_count",
    "log_offset",
    "segment_mean_entropy",
    "has_earlier_span",
    "earlier_mean_entropy",
    "earlier_max_entropy",
    "previous_entropy",
    "is_supplied",
    "is_repeated",
    "is_segment_start",
    "is_code",
    *(f"{kind}_{name}" for kind in SPAN_KINDS for name in ("indicator", "log_surprisal", "log_max_entropy")),
)
_MIN_LOGPROB = -30.0
_EARLIER_SPAN_COUNT = 8  # A window keeps the statistics of a long reply in the range of the training replies.
_get_text_end = attrgetter("text_end")


@dataclass(frozen=True)
class SpanFeatures:
    """A span and its probe input. `is_supplied` says that its words are in the caller's text."""

    span: Span
    features: ProbeFeatures
    is_supplied: bool


def list_token_layers(sites: Iterable[ActivationSite]) -> tuple[LayerIndex, ...]:
    """Return the `EngineRequest.token_layers` that `ReplyScanner` expects for `sites`."""
    return tuple(sorted({(site.layer, site.loop) for site in sites}))


class ReplyScanner:
    """Consumes one reply as it is generated, and keeps only the tokens of its unfinished segment.

    Args:
        sites: The hidden states to pool for each span.
        messages: The chat. Its assistant messages supply nothing, since they may be invented too.
        token_layers: The layers of the tokens' hidden states. Default: `list_token_layers(sites)`.
    """

    def __init__(
        self, sites: Sequence[ActivationSite], messages: Iterable[Message], token_layers: Sequence[LayerIndex] = ()
    ) -> None:
        token_layers = token_layers or list_token_layers(sites)
        self._site_indices = [(site.token, token_layers.index((site.layer, site.loop))) for site in sites]
        self._supplied_words = _join_words(
            " ".join(message.content for message in messages if message.role != "assistant")
        )
        self._earlier_spans: set[str] = set()
        self._earlier_entropies: deque[float] = deque(maxlen=_EARLIER_SPAN_COUNT)  # of spans that weren't supplied
        self._segmenter = Segmenter()
        self._tokens: list[TokenOutput] = []

    def add_output(
        self, text: str, tokens: Iterable[TokenOutput], is_last: bool = False
    ) -> list[tuple[Segment, list[SpanFeatures]]]:
        """Add the `text_delta` and `tokens` of an `EngineOutput`, and return each completed segment with its spans."""
        self._tokens += tokens
        results = []
        for segment in self._segmenter.add_text(text, is_last):
            start, stop = self._find_tokens(segment.start, segment.start + len(segment.text))
            mean_entropy = sum(token.entropy for token in self._tokens[start:stop]) / (stop - start)
            spans = [self._describe_span(span, segment, mean_entropy) for span in find_spans(segment)]
            results.append((segment, spans))
            del self._tokens[: stop - 1]  # The last one may extend into the next segment.
        return results

    def _find_tokens(self, start: int, end: int) -> tuple[int, int]:
        """Return the index range of the tokens that overlap the characters from `start` to `end`; never empty."""
        last_index = min(bisect_left(self._tokens, end, key=_get_text_end), len(self._tokens) - 1)
        return min(bisect_right(self._tokens, start, key=_get_text_end), last_index), last_index + 1

    def _describe_span(self, span: Span, segment: Segment, segment_mean_entropy: float) -> SpanFeatures:
        start, stop = self._find_tokens(span.start, span.end)
        # A token's own state arrives with the next token, which the last token of a truncated reply lacks.
        own_tokens = self._tokens[start + 1 : stop + 1] or self._tokens[start:stop]
        states = {
            "span_before": self._tokens[start].hidden_states,
            "span_mean": np.mean([token.hidden_states for token in own_tokens], axis=0),
            "span_end": own_tokens[-1].hidden_states,
        }
        hidden_states = np.array([states[position][layer_index] for position, layer_index in self._site_indices])

        words = _join_words(span.text)
        is_supplied, is_repeated = words in self._supplied_words, words in self._earlier_spans
        self._earlier_spans.add(words)
        tokens = self._tokens[start:stop]
        logprobs = [max(token.logprob, _MIN_LOGPROB) for token in tokens]
        entropies = [max(token.entropy, 0) for token in tokens]
        logprob = min(max(sum(logprobs), _MIN_LOGPROB), 0)
        kind_statistics = (1, math.log(0.01 - logprob), math.log(0.01 + max(entropies)))
        # After a guess, a model continues confidently and is still wrong.
        earlier_entropies = self._earlier_entropies or [max(entropies)]
        statistics = [
            logprob,
            math.exp(logprob),
            min(logprobs),
            logprobs[0],
            max(entropies),
            sum(entropies) / len(tokens),
            entropies[0],
            min(max(token.logprob_gap for token in tokens), -_MIN_LOGPROB),
            math.log(len(tokens)),
            math.log1p(min(span.start, 600)),  # Training replies are no longer.
            segment_mean_entropy,
            bool(self._earlier_entropies),
            sum(earlier_entropies) / len(earlier_entropies),
            max(earlier_entropies),
            earlier_entropies[-1],
            is_supplied,
            is_repeated,
            span.start == segment.start,
            segment.kind == "code",
            *(value * (kind == span.kind) for kind in SPAN_KINDS for value in kind_statistics),
        ]
        if not is_supplied:
            self._earlier_entropies.append(max(entropies))
        return SpanFeatures(span, ProbeFeatures(hidden_states, np.array(statistics, np.float32)), is_supplied)


def _join_words(text: str) -> str:
    """Normalize `text` so that a substring match is a match of whole words."""
    return f" {' '.join(re.findall(r'\w+', text.casefold()))} "
