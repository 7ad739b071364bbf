"""A generated reply with its segments and candidate spans, which is the unit that gets labeled."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from foreknow.claims.segmenter import Segment, Segmenter
from foreknow.claims.spans import Span, find_spans
from foreknow_training.claims.prompts import ClaimPrompt
from foreknow_training.datasets.keys import compute_digest


class LocatedSpan(NamedTuple):
    """A span, and the segment that contains it."""

    span: Span
    segment: Segment

    @property
    def text_before(self) -> str:
        return self.segment.text[: self.span.start - self.segment.start]

    @property
    def text_after(self) -> str:
        return self.segment.text[self.span.end - self.segment.start :]

    def mark_span(self) -> str:
        """Return the segment's text with the span in guillemets."""
        return f"{self.text_before}«{self.span.text}»{self.text_after}"


@dataclass(frozen=True)
class Reply:
    """The model's reply to `prompt`. `is_truncated` says that it ended at the token limit."""

    prompt: ClaimPrompt
    text: str
    is_truncated: bool = False

    @cached_property
    def key(self) -> str:
        """A hash of the prompt and the text, so that a stored label never applies to another reply."""
        return compute_digest(self.prompt.key, self.text)

    @cached_property
    def spans(self) -> list[LocatedSpan]:
        """The spans that the service would find, in order."""
        segments = Segmenter().add_text(self.text, is_last=True)
        return [LocatedSpan(span, segment) for segment in segments for span in find_spans(segment)]

    def compute_span_key(self, span: Span) -> str:
        return compute_digest(self.key, span.start, span.end)
