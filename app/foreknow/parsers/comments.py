"""Removal of comments and hidden elements from Markdown source. Those inside code blocks and spans are kept."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable

# The opening and closing delimiter of each comment syntax: HTML; MDX and Hugo; Liquid; non-rendered HTML elements.
_DELIMITERS = [
    (re.compile(opening, re.IGNORECASE), re.compile(closing, re.IGNORECASE))
    for opening, closing in [
        (r"<!--(?!-?>)", r"--!?>"),
        (r"\{\{?\s*/\*", r"\*/\s*\}\}?"),
        (r"\{%-?\s*comment\s*-?%\}", r"\{%-?\s*endcomment\s*-?%\}"),
        *((rf"<{tag}(?=[\s>])(?![^<>]*/>)", rf"</{tag}\s*>") for tag in ("script", "style")),
    ]
]
_OPENING_DELIMITER = re.compile("|".join(f"({opening.pattern})" for opening, _ in _DELIMITERS), re.IGNORECASE)
_CLOSING_DELIMITER = re.compile("|".join(closing.pattern for _, closing in _DELIMITERS), re.IGNORECASE)
_OFFSET_MARKER = re.compile(r"<!--@(\d+)@")
_CODE_FENCE = re.compile(r"\n[ \t>]*(?:```|~~~)")
_BLANK_LINE = re.compile(r"\n[ \t]*\n")
_TAG = re.compile(r"(?<!\\)<(?P<slash>/?)(?P<name>[A-Za-z][\w-]*)(?P<attributes>\s[^<>]*)?(?<!/)>")
_ATTRIBUTE = re.compile(r"""([^\s=]+)(?:\s*=\s*("[^"]*"|'[^']*'|\S+))?""")


def remove_markdown_comments(text: str, extract_code: Callable[[str], Iterable[str]], max_passes: int = 16) -> str:
    """Remove the comments from `text`, including those that span blocks, which CommonMark would render.

    Args:
        text: Markdown source.
        extract_code: Returns the code blocks and code spans of a Markdown text. Inline tokens have no source offsets,
            so it receives a copy of `text` in which each comment is an HTML comment that starts with its offset.
        max_passes: The recursion limit. A code fence inside a comment that opens in mid-line inverts which of the
            following text is parsed as code, so each such comment requires another pass.
    """
    openings = list(_OPENING_DELIMITER.finditer(text))
    if not openings:
        return text
    marked_text = _CLOSING_DELIMITER.sub(
        "-->", _OPENING_DELIMITER.sub(lambda opening: f"<!--@{opening.start()}@", text)
    )
    code_offsets = {offset for code in extract_code(marked_text) for offset in _OFFSET_MARKER.findall(code)}
    closings_by_syntax = [list(closing.finditer(text)) for _, closing in _DELIMITERS]
    kept_segments, position = [], 0
    for opening in openings:
        start, syntax_index = opening.start(), (opening.lastindex or 0) - 1
        if start < position or str(start) in code_offsets or text.endswith("\\", 0, start):
            continue
        starts_line = not text[max(0, start - 4) : start].rpartition("\n")[2].strip(" ")
        closings = closings_by_syntax[syntax_index]
        closing_index = bisect_left(closings, opening.end(), key=re.Match.start)
        end = closings[closing_index].end() if closing_index < len(closings) else None
        if not starts_line:
            # In mid-line, a delimiter is literal text unless it is closed before a later paragraph opens a comment.
            if end is None:
                continue
            next_opening = _DELIMITERS[syntax_index][0].search(text, opening.end(), end)
            if next_opening and _BLANK_LINE.search(text, start, next_opening.start()):
                continue
        kept_segments.append(text[position:start])
        position = len(text) if end is None else end
        if max_passes > 1 and not starts_line and _CODE_FENCE.search(text, start, position):
            return remove_markdown_comments("".join([*kept_segments, text[position:]]), extract_code, max_passes - 1)
    return "".join([*kept_segments, text[position:]])


def remove_hidden_elements(text: str, extract_code: Callable[[str], Iterable[str]]) -> str:
    """Remove from `text` each HTML element that has the `hidden` attribute and an end tag.

    Args:
        text: Markdown source without comments.
        extract_code: As for `remove_markdown_comments`. It receives a copy of `text` with each tag's offset after it.
    """
    tags = list(_TAG.finditer(text))
    if not any(map(_is_hidden, tags)):
        return text
    marked_text = _TAG.sub(lambda tag: f"{tag[0]}<!--@{tag.start()}@-->", text)
    code_offsets = {int(offset) for code in extract_code(marked_text) for offset in _OFFSET_MARKER.findall(code)}
    start_tags_by_name: dict[str, list[re.Match[str]]] = {}
    hidden_ranges: list[tuple[int, int]] = []
    for tag in (tag for tag in tags if tag.start() not in code_offsets):
        start_tags = start_tags_by_name.setdefault(tag["name"].lower(), [])
        if not tag["slash"]:
            start_tags.append(tag)
        elif start_tags and _is_hidden(start_tag := start_tags.pop()):
            hidden_ranges.append((start_tag.start(), tag.end()))
    kept_segments: list[str] = []
    position = 0
    for start, end in sorted(hidden_ranges):
        kept_segments.append(text[position:start])  # empty for a nested range
        position = max(position, end)
    return "".join([*kept_segments, text[position:]])


def _is_hidden(tag: re.Match[str]) -> bool:
    """Return whether `tag` has the `hidden` attribute. As in HTML files, tab panels and `until-found` are excepted."""
    attributes = {name: value.strip("\"'{}") for name, value in _ATTRIBUTE.findall((tag["attributes"] or "").lower())}
    return attributes.get("hidden") in ("", "hidden", "true") and attributes.get("role") != "tabpanel"
