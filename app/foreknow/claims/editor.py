"""Removes segments from a reply, and keeps the rest well-formed: lists, tables, lead-ins and code blocks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from foreknow.claims.segmenter import FENCE, LIST_MARKER, Segment, find_fence_end
from foreknow.config import OMISSION_NOTICE
from foreknow.protocol.generation import TextDelta
from foreknow.protocol.schemas import Claim

_HEADING = re.compile(r"#{1,6} .*|\*\*[^*]+\*\*:?")
_TABLE_RULE = re.compile(r"[|:\s-]+")


@dataclass(frozen=True)
class _Part:
    """A segment with its claims, whose offsets are still those of the unedited reply."""

    segment: Segment
    claims: Sequence[Claim]
    is_table_header: bool

    @property
    def starts_line(self) -> bool:
        return "\n" in self.segment.separator or not self.segment.start

    @property
    def indentation(self) -> str:
        return self.segment.separator.rpartition("\n")[2] if self.starts_line else ""

    @property
    def list_marker(self) -> re.Match[str] | None:
        return LIST_MARKER.match(self.segment.text) if self.starts_line else None

    @property
    def is_table_row(self) -> bool:
        return self.segment.text.startswith("|")

    @property
    def is_heading(self) -> bool:
        return self.starts_line and bool(_HEADING.fullmatch(self.segment.text))

    @property
    def is_lead_in(self) -> bool:
        """Whether it is meaningless without what follows it."""
        return self.is_heading or self.is_table_header or self.segment.text.rstrip("*_").endswith(":")

    def contains_part(self, other: _Part) -> bool:
        """Return whether `other` belongs to this list item or table, given that all parts between them do."""
        if self.is_table_header:
            return other.is_table_row or not other.starts_line
        return bool(self.list_marker) and (not other.starts_line or len(other.indentation) > len(self.indentation))

    def introduces_part(self, other: _Part) -> bool:
        """Return whether this lead-in still applies to `other`, after the parts between them were removed."""
        if self.list_marker or self.is_table_header:
            return self.contains_part(other)
        return not other.is_heading if self.is_heading else bool(other.list_marker)


class ReplyEditor:
    """Edits one reply as its segments arrive. If none is removed, the output is the reply itself.

    Attributes:
        has_text: Whether any text has been returned.
    """

    def __init__(self) -> None:
        self.has_text = False
        self._length = 0
        self._has_removal = False
        self._lead_ins: list[_Part] = []  # held back until something that they introduce is kept
        self._removed_parent: _Part | None = None
        self._removed_newline_count: int | None = None  # None unless the previous segment was removed
        self._last_numbers: dict[str, tuple[int, int]] = {}  # indentation -> the original and the edited list number
        self._is_in_table = False
        self._last_text = ""

    def add_segment(self, segment: Segment, claims: Sequence[Claim], is_withheld: bool) -> list[TextDelta]:
        """Return the text that may now be sent. A withheld list item takes its continuation with it."""
        part = _Part(segment, claims, is_table_header=False)
        if part.starts_line:
            is_header = part.is_table_row and (not self._is_in_table or bool(_TABLE_RULE.fullmatch(segment.text)))
            self._is_in_table, part = part.is_table_row, replace(part, is_table_header=is_header)
        if self._removed_parent and not self._removed_parent.contains_part(part):
            self._removed_parent = None
        is_empty_item = self._has_removal and LIST_MARKER.fullmatch(f"{segment.text} ")  # cut off by max_tokens
        if is_withheld or is_empty_item or self._removed_parent:
            self._remove_part(part)
            return []
        if self._removed_newline_count is not None:
            self._lead_ins = [lead_in for lead_in in self._lead_ins if lead_in.introduces_part(part)]
            if self._removed_newline_count > segment.separator.count("\n"):
                separator = "\n" * self._removed_newline_count + part.indentation
                part = replace(part, segment=replace(segment, separator=separator))
            self._removed_newline_count = None
        self._lead_ins.append(part)
        return [] if part.is_lead_in else self._release_parts()

    def finish_reply(self) -> list[TextDelta]:
        """Return the remaining text. After a removal it ends with `OMISSION_NOTICE`, unless nothing else is left."""
        if not self._has_removal:
            return self._release_parts()
        if not self.has_text:
            return []
        fence = FENCE.match(self._last_text)
        is_open_block = fence and find_fence_end(f"{self._last_text}\n", fence.group()) is None
        closing_fence = f"\n{fence.group()}" if fence and is_open_block else ""
        return [TextDelta(f"{closing_fence}\n\n{OMISSION_NOTICE}")]

    def _remove_part(self, part: _Part) -> None:
        self._has_removal = True
        self._removed_newline_count = max(self._removed_newline_count or 0, part.segment.separator.count("\n"))
        if not self._removed_parent and (part.list_marker or part.is_table_header):
            self._removed_parent = part

    def _release_parts(self) -> list[TextDelta]:
        parts, self._lead_ins = self._lead_ins, []
        return [self._release_part(part) for part in parts]

    def _release_part(self, part: _Part) -> TextDelta:
        segment = part.segment
        text = (segment.separator if self.has_text else "") + self._renumber_item(part)
        self._length += len(text)
        self.has_text, self._last_text = True, segment.text
        shift = self._length - (segment.start + len(segment.text))
        claims = (Claim(text=c.text, start=c.start + shift, end=c.end + shift, score=c.score) for c in part.claims)
        return TextDelta(text, tuple(claims))

    def _renumber_item(self, part: _Part) -> str:
        """Return the text of `part`, with a list number that follows that of the previous item that was kept."""
        text, marker = part.segment.text, part.list_marker
        if marker:  # It ends the lists that are nested deeper.
            self._last_numbers = {key: value for key, value in self._last_numbers.items() if key <= part.indentation}
        if not marker or not marker["number"]:
            return text
        number = int(marker["number"])
        last_original, last_edited = self._last_numbers.get(part.indentation, (0, 0))
        edited_number = number
        if self._has_removal:
            edited_number = last_edited + 1 if number > last_original else 1
        self._last_numbers[part.indentation] = number, edited_number
        return text if edited_number == number else f"{edited_number}{text[marker.end('number') :]}"
