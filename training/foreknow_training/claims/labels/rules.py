"""Labels spans by rule, from what the training data says about a prompt. Whatever it can't check is unknown."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from foreknow.claims.segmenter import LIST_MARKER
from foreknow.claims.spans import Span
from foreknow_training.claims.labels.facts import check_against_facts, compare_values, is_direct_answer
from foreknow_training.claims.labels.identifiers import qualify_identifier, resolve_names
from foreknow_training.claims.labels.span_label import SpanLabel
from foreknow_training.claims.replies import LocatedSpan, Reply
from foreknow_training.metrics.answer_matching import contains_reference

_HEADING_END = re.compile(r"\**:")
_VALUE_INTRODUCTION = re.compile(r"(?:\b(?:in|of|by|to|named|called)(?: the)?|:) \"?\Z")
_FIRST_PERSON = re.compile(r"\bI(?:'m| am| don't| do not| can| apologize| couldn't| have)")


def label_by_rule(replies: Sequence[Reply], cache_directory: Path) -> list[list[SpanLabel]]:
    """Return the label of each span of each reply."""
    names = (_qualify_span(reply, span) for reply in replies if not reply.prompt.is_invented for span in reply.spans)
    name_existence = resolve_names(filter(None, names), cache_directory)
    lowercase_words = {word for reply in replies for word in re.findall(r"\b[a-z]+\b", reply.text)}
    return [[_label_span(reply, span, name_existence, lowercase_words) for span in reply.spans] for reply in replies]


def _label_span(
    reply: Reply, located_span: LocatedSpan, name_existence: Mapping[str, bool | None], lowercase_words: Collection[str]
) -> SpanLabel:
    prompt, (span, segment) = reply.prompt, located_span
    if not prompt.has_claims:
        return SpanLabel.NOT_A_CLAIM
    if reply.is_truncated and span.end >= len(reply.text.rstrip()):
        return SpanLabel.UNKNOWN
    if name := _qualify_span(reply, located_span):
        return SpanLabel.FALSE if prompt.is_invented else _to_label(name_existence[name])
    if prompt.style == "passage":
        return _label_passage_span(reply, located_span, lowercase_words)
    if contains_reference(" ".join(message.content for message in prompt.messages), [span.text]):
        return SpanLabel.NOT_A_CLAIM if _is_mention(reply, located_span) else SpanLabel.UNKNOWN
    if _is_ordinary_word(reply, located_span, lowercase_words):
        return SpanLabel.NOT_A_CLAIM
    if segment.kind == "code" or span.kind == "identifier" or _FIRST_PERSON.search(segment.text):
        return SpanLabel.UNKNOWN
    if prompt.is_invented:
        may_be_ordinary_word = _starts_phrase(located_span) and span.text.isalpha() and not _is_whole_reply(reply, span)
        return SpanLabel.UNKNOWN if may_be_ordinary_word else SpanLabel.FALSE
    return _to_label(check_against_facts(reply, located_span))


def _label_passage_span(reply: Reply, located_span: LocatedSpan, lowercase_words: Collection[str]) -> SpanLabel:
    prompt, span = reply.prompt, located_span.span
    question = " ".join(message.content for message in prompt.messages).replace(prompt.reference, "")
    if contains_reference(question, [span.text]):
        return SpanLabel.NOT_A_CLAIM
    is_in_passage = contains_reference(prompt.reference, [span.text])
    verdict = compare_values(located_span, prompt.answers)
    if is_in_passage and (verdict or any(contains_reference(answer, [span.text]) for answer in prompt.answers)):
        return SpanLabel.TRUE
    if _is_ordinary_word(reply, located_span, lowercase_words):
        return SpanLabel.NOT_A_CLAIM
    if _FIRST_PERSON.search(located_span.segment.text) or contains_reference(reply.text, prompt.answers):
        return SpanLabel.UNKNOWN
    is_wrong_answer = verdict is False and is_direct_answer(reply, located_span)
    is_unsupported_figure = not is_in_passage and span.kind in ("date", "number")
    return SpanLabel.FALSE if is_wrong_answer or is_unsupported_figure else SpanLabel.UNKNOWN


def _is_mention(reply: Reply, located_span: LocatedSpan) -> bool:
    """Return whether a span from the caller's text only refers to it, unlike the town in "Orlen Abbey is in Orlen"."""
    span, segment = located_span
    if segment.kind != "text" or span.kind == "identifier":
        return False
    subject_matches = re.finditer(re.escape(reply.prompt.subject), reply.text, re.IGNORECASE)
    if any(match.start() <= span.start and span.end <= match.end() for match in subject_matches):
        return True
    is_list_item = reply.prompt.style == "request" and bool(LIST_MARKER.match(segment.text))
    return not is_list_item and not _VALUE_INTRODUCTION.search(located_span.text_before)


def _is_ordinary_word(reply: Reply, located_span: LocatedSpan, lowercase_words: Collection[str]) -> bool:
    """Return whether the span is capitalized for its position, like "However" or "Release Date:"."""
    span = located_span.span
    if span.kind != "name" or not _starts_phrase(located_span) or _is_whole_reply(reply, span):
        return False
    is_first_phrase = not re.search("[A-Za-z]", located_span.text_before)
    if is_first_phrase and _HEADING_END.match(located_span.text_after):
        return reply.prompt.is_invented or all(word in lowercase_words for word in span.text.lower().split())
    return is_first_phrase and span.text.istitle() and span.text.lower() in lowercase_words


def _starts_phrase(located_span: LocatedSpan) -> bool:
    is_after_heading = located_span.text_before.endswith(": ") and bool(re.match(" [a-z]", located_span.text_after))
    is_first_phrase = not re.search("[A-Za-z]", located_span.text_before)
    return located_span.segment.kind == "text" and (is_first_phrase or is_after_heading)


def _is_whole_reply(reply: Reply, span: Span) -> bool:
    return span.text == reply.text.strip(" .")


def _qualify_span(reply: Reply, located_span: LocatedSpan) -> str | None:
    is_checked = located_span.span.kind == "identifier" and reply.prompt.has_claims
    return qualify_identifier(reply, located_span) if is_checked else None


def _to_label(verdict: bool | None) -> SpanLabel:
    return SpanLabel.UNKNOWN if verdict is None else SpanLabel.from_boolean(verdict)
