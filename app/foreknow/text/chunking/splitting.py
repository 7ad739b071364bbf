"""Splitting of prose and code at line, sentence and word boundaries.

pysbd is about 30 times slower, and semantic-text-splitter ends a sentence at "Dr.".
"""

import math
import re
from collections.abc import Iterator, Sequence

LINE_BOUNDARY = r"(?<=\n)"
# The period of an initial or of a title does not end a sentence.
_NAME_PREFIXES = ("[A-Z]", "Dr", "Mr", "Mrs", "Ms", "Prof", "St", "Mt")
SENTENCE_BOUNDARY = r"(?<=[.!?] )" + "".join(rf"(?<!\b{prefix}\. )" for prefix in _NAME_PREFIXES)
_CHUNK_SENTENCE_BOUNDARY = rf"{SENTENCE_BOUNDARY}(?<!\be\.g\. )(?<!\bi\.e\. )|(?<=[\u3002\uff01\uff1f])"
_WORD_BOUNDARY = r"(?<= )"
PROSE_BOUNDARIES = (LINE_BOUNDARY, _CHUNK_SENTENCE_BOUNDARY, r"(?<=[,;] )", _WORD_BOUNDARY)  # in order of preference
CODE_BOUNDARIES = (r"(?<=\n\n)", LINE_BOUNDARY, _WORD_BOUNDARY)
_WRAPPED_LINE = re.compile(r"^(.{45,}[^.!?:|\\\s]) *\n *(?=[^\W\d_]|[(\"'`<\[-]|\d+[^.)\d])", re.MULTILINE)


def join_wrapped_lines(text: str) -> str:
    """Replace each mid-sentence line break with a space. Short lines, as in an address, are not joined."""
    return _WRAPPED_LINE.sub(r"\1 ", text)


def split_text(text: str, max_characters: int, boundary_patterns: Sequence[str]) -> Iterator[str]:
    """Split `text` at the first pattern into parts of similar length, and each overlong part at the other patterns."""
    if len(text) <= max_characters:
        yield text
        return
    if not boundary_patterns:
        yield from (text[start : start + max_characters] for start in range(0, len(text), max_characters))
        return
    target_length = len(text) / math.ceil(len(text) / max_characters)
    part, remaining_length = "", len(text)
    for segment in re.split(boundary_patterns[0], text):
        is_full = len(part) + len(segment) > max_characters
        is_balanced = len(part) + len(segment) / 2 > target_length and remaining_length <= max_characters
        # A short part stays with a segment that must be split anyway.
        is_prefix = len(segment) > max_characters and len(part) < max_characters / 4
        if part and (is_full or is_balanced) and not is_prefix:
            yield from split_text(part, max_characters, boundary_patterns[1:])
            part = ""
        part += segment
        remaining_length -= len(segment)
    yield from split_text(part, max_characters, boundary_patterns[1:])


def split_last_sentences(text: str, max_characters: int) -> tuple[str, str]:
    """Split `text` before the last sentences that fit in `max_characters`. The second part is empty if none fits."""
    if len(text) <= max_characters:
        return "", text
    boundary = re.compile(f"{LINE_BOUNDARY}|{_CHUNK_SENTENCE_BOUNDARY}").search(text, len(text) - max_characters)
    index = boundary.start() if boundary else len(text)
    return text[:index].rstrip(), text[index:]


def truncate_text(text: str, max_characters: int) -> str:
    """Cut `text` to `max_characters`, at a word boundary if it has one."""
    return text if len(text) <= max_characters else text[: max_characters + 1].rsplit(" ", 1)[0][:max_characters]
