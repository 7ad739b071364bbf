"""Scores the claims of one reply as it is generated, and decides which segments are withheld."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from foreknow.claims.editor import ReplyEditor
from foreknow.claims.features import ReplyScanner, SpanFeatures
from foreknow.claims.spans import SPAN_KINDS
from foreknow.core.messages import Message
from foreknow.core.outputs import TokenOutput
from foreknow.errors import NOT_FINITE_MESSAGE, ModelError
from foreknow.probe.probe import Probe
from foreknow.protocol.generation import TextDelta
from foreknow.protocol.schemas import Claim


@dataclass(frozen=True)
class ClaimPolicy:
    """How a reply is checked.

    Attributes:
        probe: A `claim` probe.
        threshold: The lowest score of a claim that is returned.
        withholds_text: If False, the claims are only scored, and the text is passed on as it arrives.
    """

    probe: Probe
    threshold: float
    withholds_text: bool


class ClaimChecker:
    """Checks one reply to `messages`.

    Under a policy that withholds text, a segment is also withheld if `is_supported` is given and rejects its text.
    The attributes after the first change only under such a policy.

    Attributes:
        candidate_kinds: The kinds of span that can be claims. It may be narrowed before the first output.
        withheld_claim_count: The unsure claims so far, each of which removed its segment.
        has_claim: Whether any claim has been returned.
        is_opening_withheld: Whether a claim was withheld before any text was returned.
        is_first_claim_withheld: Whether one was withheld before any claim was returned.
    """

    def __init__(
        self,
        policy: ClaimPolicy,
        messages: Iterable[Message],
        is_supported: Callable[[str], Awaitable[bool]] | None = None,
    ) -> None:
        self.candidate_kinds: Collection[str] = SPAN_KINDS
        self.withheld_claim_count = 0
        self.has_claim = self.is_opening_withheld = self.is_first_claim_withheld = False
        self._policy = policy
        self._is_supported = is_supported
        self._scanner = ReplyScanner(policy.probe.header.sites, messages)
        self._editor = ReplyEditor()
        self._withheld_texts: set[str] = set()
        self._returned_texts: set[str] = set()

    @property
    def has_text(self) -> bool:
        """Whether any text has been returned."""
        return self._editor.has_text

    async def add_output(self, text: str, tokens: Iterable[TokenOutput], is_last: bool) -> list[TextDelta]:
        """Add the `text_delta` and `tokens` of an `EngineOutput`, and return the text that may now be sent.

        Raises:
            ModelError: A hidden state is not finite.
        """
        segments = self._scanner.add_output(text, tokens, is_last)
        if not self._policy.withholds_text:
            claims = [self._score_span(span) for _, spans in segments for span in spans]
            return [TextDelta(text, tuple(filter(None, claims)))]
        deltas = []
        for segment, spans in segments:
            claims = [self._score_span(span) for span in spans]
            is_withheld = self._record_decision(spans, claims)
            if not is_withheld and self._is_supported and not await self._is_supported(segment.text):
                is_withheld = True
                self.withheld_claim_count += 1
            self.is_opening_withheld |= is_withheld and not self.has_text
            self.is_first_claim_withheld |= is_withheld and not self.has_claim
            deltas += self._editor.add_segment(segment, list(filter(None, claims)), is_withheld)
            self.has_claim |= any(delta.claims for delta in deltas)
        return deltas + self._editor.finish_reply() if is_last else deltas

    def _score_span(self, span_features: SpanFeatures) -> Claim | None:
        """Return the span as a claim, or None if the probe finds that it asserts nothing about the world."""
        probe, span = self._policy.probe, span_features.span
        if span.kind not in self.candidate_kinds:
            return None
        score, claim_probability = probe.compute_scores(span_features.features)
        if not 0 <= score <= 1:
            raise ModelError(NOT_FINITE_MESSAGE)
        if claim_probability < probe.get_output_threshold("is_claim"):
            return None
        return Claim(text=span.text, start=span.start, end=span.end, score=score)

    def _record_decision(self, spans: Sequence[SpanFeatures], claims: Sequence[Claim | None]) -> bool:
        """Return whether the segment with `spans` is withheld. `claims` is parallel to them."""
        unsure_count = 0
        for span_features, claim in zip(spans, claims, strict=True):
            span = span_features.span
            can_withhold = span.kind in self._policy.probe.header.span_kinds
            # A model copies its own guess with confidence, so a repetition is withheld whatever it scores.
            if span.text in self._withheld_texts or (claim and can_withhold and claim.score < self._policy.threshold):
                unsure_count += 1
                if not span_features.is_supplied and span.text not in self._returned_texts:
                    self._withheld_texts.add(span.text)
        if not unsure_count:
            self._returned_texts.update(span_features.span.text for span_features in spans)
        self.withheld_claim_count += unsure_count
        return bool(unsure_count)
