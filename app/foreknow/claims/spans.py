"""Finds candidate spans by their form. The `claim` probe then decides which of them are claims.

A probe is trained on these spans, so a change to the patterns calls for retraining the bundled probes.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, cast, get_args

from foreknow.claims.segmenter import LIST_MARKER, Segment
from foreknow.text.words import STOP_WORDS

SpanKind = Literal["name", "date", "number", "citation", "identifier"]
SPAN_KINDS: tuple[SpanKind, ...] = get_args(SpanKind)

_MONTH = "(?:January|February|March|April|May|June|July|August|September|October|November|December)"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?\b"
_NUMBER_WORDS = "two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\\w{3,5}teen|twenty|thirty|forty|fifty"
_DOTTED_NAME = r"(?<![\w.])[A-Za-z_]\w*(?:\.[A-Za-z_]\w+)+"
_PATTERNS: dict[SpanKind, str] = {
    "citation": (
        r"(?:https?://|www\.|\b10\.\d{4,9}/)[^\s<>\"`)\]]*[\w/]"
        r"|\b97[89][\d-]{10,14}\b"
        r"|(?<=(?<!\w)[\"\u201c])[A-Z\d][^\"\u201c\u201d\n]{0,120}?(?=[.,]?[\"\u201d])"
    ),
    "identifier": rf"(?!(?:[A-Z]\.|Ph\.))(?:{_DOTTED_NAME})|(?<=`)[A-Za-z_][\w.]*\w(?=[`(])|\b[a-z_]\w+(?=\(\))",
    "date": (
        rf"\b(?:\d{{4}}-\d\d-\d\d|{_DAY} (?:of )?{_MONTH}(?:,? \d{{3,4}})?|{_MONTH}(?: {_DAY})?,? \d{{3,4}}"
        rf"|{_MONTH} {_DAY}|\d{{1,4}} (?:BCE?|AD|CE)|{_DAY}[ -]century|(?:1\d|20)\d\d(?![.,]\d)s?)\b"
    ),
    "number": (
        r"(?<![\w.])[$\u20ac\u00a3]?\d+(?:[.,:]\d+)*(?:st|nd|rd|th|%| (?:thousand|[mb]illion|trillion))?"
        rf"|\b(?:{_NUMBER_WORDS})\b"
    ),
    "name": r"[^\W\d_][\w'\u2019+#]*(?:-\w+)*",
}
_TEXT_PATTERN = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _PATTERNS.items()))
# In code: an imported name, or a dotted name, outside comments and strings.
_CODE_PATTERN = re.compile(
    rf"(?:#|//).*|\"[^\"\n]*\"|'[^'\n]*'|(?P<identifier>(?:(?<=import )|(?<=from ))[A-Za-z_][\w.]*|{_DOTTED_NAME}"
    r"|(?<=[)\]]\.)[A-Za-z_]\w+)|(?<=, )(?P<list_item>[A-Za-z_]\w*)"
)
_IMPORT_STATEMENT = re.compile(r"\s*(?:from \S+ )?import ")
_JSON_SYNTAX = re.compile(r'"[^"\n]*"(?=\s*:)|"|^[`~]{3}.*', re.MULTILINE)
# What may separate two capitalized words of one name.
_NAME_CONNECTOR = re.compile(r" (?:(?:of|of the|the|de|del|della|di|da|du|la|le|von|van|van der|bin|al|&) )?")
_INITIAL = re.compile(r"(?:[A-Z]|Dr|St|Mt|Mr|Mrs|Ms)\. ?")


@dataclass(frozen=True)
class Span:
    """A candidate claim. `start` is the offset of `text` in the reply."""

    text: str
    start: int
    kind: SpanKind

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def find_spans(segment: Segment) -> list[Span]:
    """Return the candidate spans of `segment`, in order. They don't overlap."""
    return [Span(segment.text[start:end], segment.start + start, kind) for start, end, kind in _find_ranges(segment)]


def _find_ranges(segment: Segment) -> Iterator[tuple[int, int, SpanKind]]:
    text = segment.text
    if segment.kind == "code":
        for match in _CODE_PATTERN.finditer(text):
            line_start = text.rfind("\n", 0, match.start()) + 1
            if match["identifier"] or (match["list_item"] and _IMPORT_STATEMENT.match(text, line_start)):
                yield *match.span(), "identifier"
        return
    if segment.kind == "json":  # Only values can be claims.
        text = _JSON_SYNTAX.sub(lambda match: "\0" * len(match.group()), text)
    marker = LIST_MARKER.match(text)
    name_range: tuple[int, int] | None = None
    for match in _TEXT_PATTERN.finditer(text, marker.end() if marker else 0):
        kind, word = cast(SpanKind, match.lastgroup), match.group()
        if kind == "name" and not any(map(str.isupper, word[:2])):
            continue
        if name_range and not (kind == "name" and _continues_name(text, name_range, match.start())):
            yield *name_range, "name"
            name_range = None
        if kind != "name":
            yield *match.span(), kind
        elif name_range or not _is_stop_word(word) or _INITIAL.match(text, match.start()):
            end = match.start() + len(word.removesuffix("'s").removesuffix("\u2019s").rstrip("'\u2019"))
            name_range = name_range[0] if name_range else match.start(), end
    if name_range:
        yield *name_range, "name"


def _is_stop_word(word: str) -> bool:
    """Return whether `word` is capitalized for its position alone, like "The" or "I'm", and unlike "US"."""
    stem = re.split("['\u2019]", word)[0]
    return stem.istitle() and stem.lower() in STOP_WORDS


def _continues_name(text: str, name_range: tuple[int, int], word_start: int) -> bool:
    """Return whether the capitalized word at `word_start` belongs to the name at `name_range`."""
    start, end = name_range
    last_word = re.split(r"[ .]", text[start:end])[-1]
    gap = text[end:word_start]
    return bool(_NAME_CONNECTOR.fullmatch(gap) or _INITIAL.fullmatch(last_word + gap))
