"""Splits a reply into segments, the units that are released or withheld: sentences, lines, code blocks and JSON."""

import json
import re
from dataclasses import dataclass
from typing import Literal

type SegmentKind = Literal["text", "code", "json"]

LIST_MARKER = re.compile(r"(?:(?P<number>\d{1,3})[.)]|[-*+\u2022])[ \t]+")
FENCE = re.compile(r"`{3,}(?![^\n]*`)|~{3,}")
_JSON_START = re.compile(r'\{\s*"|\[\s*[{"]')
_ABBREVIATIONS = "Dr Mr Mrs Ms Prof St Mt Jr Sr No Vol vs al c ca pp Gen Lt Col Capt Rev Inc Co"
_NOT_ABBREVIATION = r"(?<!\b[A-Z])" + "".join(rf"(?<!\b{word})" for word in _ABBREVIATIONS.split())
# Each alternative needs the first character of the next segment, so a match never depends on later text.
_SEGMENT_END = re.compile(
    rf"(?:{_NOT_ABBREVIATION}\.|[!?])[\"'\u201d\u2019)*_]*(?=[ \t]+[^\sa-z(])"
    r"|[\u3002\uff01\uff1f](?=\s*\w)"
    r"|\S(?=[^\S\n]*\n\s*\S)"
)


@dataclass(frozen=True)
class Segment:
    """A part of a reply.

    Attributes:
        separator: The whitespace between the previous segment and this one.
        text: Starts with no whitespace.
        start: The offset of `text` in the reply.
    """

    separator: str
    text: str
    start: int
    kind: SegmentKind


class Segmenter:
    """Splits a stream of text. The segments don't depend on how the text is divided into deltas."""

    def __init__(self) -> None:
        self._pending_text = ""
        self._offset = 0

    def add_text(self, text: str, is_last: bool = False) -> list[Segment]:
        """Return the segments that `text` completes. With `is_last`, that includes an unfinished one."""
        self._pending_text += text
        segments = []
        while body := self._pending_text.lstrip():
            kind, length = _measure_segment(body)
            if length is None and not is_last:
                break
            separator, body = self._pending_text[: -len(body)], body[:length]
            segments.append(Segment(separator, body, self._offset + len(separator), kind))
            self._offset += len(separator) + len(body)
            self._pending_text = self._pending_text[len(separator) + len(body) :]
        return segments


def find_fence_end(text: str, fence: str) -> int | None:
    """Return the end of the line that closes the code block at the start of `text`, once that line has ended."""
    match = re.search(rf"\n[ \t]*{fence}{fence[0]}*(?=[^\S\n]*\n)", text)
    return match.end() if match else None


def _measure_segment(text: str) -> tuple[SegmentKind, int | None]:
    """Return the kind of the segment at the start of `text`, and its length, or None if it may go on."""
    if fence := FENCE.match(text):
        is_json = _JSON_START.match(text.partition("\n")[2].lstrip())
        return "json" if is_json else "code", find_fence_end(text, fence.group())
    if _JSON_START.match(text):
        try:
            return "json", json.JSONDecoder().raw_decode(text)[1]
        except ValueError, RecursionError:  # Invalid JSON extends to the end of the reply.
            return "json", None
    marker = LIST_MARKER.match(text)
    match = _SEGMENT_END.search(text, marker.end() if marker else 0)
    return "text", match.end() if match else None
