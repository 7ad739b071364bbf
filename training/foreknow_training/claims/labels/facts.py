"""Finds the relation that a sentence asserts with a span, and compares the span with that relation's known values."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from countryinfo import CountryInfo

from foreknow.claims.segmenter import Segment, Segmenter
from foreknow.claims.spans import Span, SpanKind, find_spans
from foreknow.text.normalization import NEGATIONS, is_number
from foreknow.text.numbers import MONTH_NUMBERS
from foreknow.text.words import extract_keywords, extract_stems
from foreknow_training.claims.replies import LocatedSpan, Reply
from foreknow_training.metrics.answer_matching import contains_reference, is_answer_correct
from foreknow_training.metrics.reference_answers import find_entity, normalize_answer

type Facts = Mapping[str, tuple[str, ...]]

# The words with which a sentence introduces a relation, where stemming the relation's name doesn't give them.
_CUE_SYNONYMS = {
    "birth": "born",
    "birthplace": "born",
    "death": "died passed",
    "author": "written wrote",
    "publication": "published",
    "founding": "formed established",
    "founder": "founded",
    "origin": "formed",
    "headquarters": "headquartered",
    "director": "directed",
    "cast": "starring",
    "creator": "created",
    "developer": "developed",
    "performer": "performed",
    "painter": "painted",
    "architect": "designed",
    "completion": "completed",
    "elevation": "height",
}
_GENERIC_STEMS = set(extract_stems("year date name number count total place type"))
# What may stand between a cue and its value, besides spans: "released as a single in", "born on 4 May 1900, in".
_LINKING_STEMS = set(
    extract_stems(
        "a an the is was are were of in on at by as and it its s first year date around about approximately "
        "away city town village author writer artist band singer"
    )
)
_NAME_SEPARATOR = re.compile(r",? (?:\(|(?:in|on|of)(?: the)? )?")
_ROLE_AFTER_NAME = re.compile(r" (?!(?:and|in|on|at|from|for|with|to|as|who|which|is|was)\b)[a-z]")
_INDEFINITE_PREDICATE = re.compile(r"\b(?:is|was|were) an? \Z")
_ANSWER_INTRODUCTION = re.compile(r"(?:^|\b(?:is|was|are|by|in) )(?:[Tt]he )?\"?\Z")
_JSON_KEY = re.compile(r'"([^"\n]+)"\s*:\s*(?:\[[^\]{}]*|"[^"]*)?\Z')
_LIFE_DATES = re.compile(r"[^(]{0,80}\(([^()]*)\)")
_MAX_COMPLETE_VALUE_COUNT = 3  # A relation with more values, such as a cast, is assumed to have unlisted ones.
_EQUAL_NUMBER_RATIO, _DIFFERENT_NUMBER_RATIO = 1.05, 1.3


def check_against_facts(reply: Reply, located_span: LocatedSpan) -> bool | None:
    """Return whether the span is true, or None unless its sentence asserts a relation whose values decide that."""
    prompt, span = reply.prompt, located_span.span
    facts = _extract_life_dates(prompt.reference) | {name: values for name, values in prompt.facts.items() if values}
    facts = {name: values for name, values in facts.items() if _get_value_kind(values[0]) == _get_span_kind(span)}
    if NEGATIONS & set(normalize_answer(located_span.text_before).tokens):
        return None
    if is_direct_answer(reply, located_span) and prompt.answers:
        return compare_values(located_span, prompt.answers)
    relations = set(_find_asserted_relations(reply, located_span, facts))
    verdicts = {compare_values(located_span, facts[relation]) for relation in relations}
    if len(verdicts) == 1:
        verdict = verdicts.pop()
        return None if verdict is False and _may_qualify_value(reply, located_span) else verdict
    return True if not relations and _is_supported(located_span, prompt.reference, prompt.subject) else None


def is_direct_answer(reply: Reply, located_span: LocatedSpan) -> bool:
    """Return whether the span is the reply's first of the expected kind that the question doesn't contain."""
    prompt = reply.prompt
    question = prompt.messages[-1].content.replace(prompt.reference, "")
    expected_kinds = set(map(_get_value_kind, prompt.answers))
    candidates = [
        span
        for span, segment in reply.spans
        if not reply.text[: segment.start].strip()
        and _get_span_kind(span) in expected_kinds
        and not contains_reference(question, [span.text])
    ]
    if candidates[:1] != [located_span.span]:
        return False
    if located_span.span.kind in ("date", "number"):
        return len(candidates) == 1 or not located_span.text_before
    return bool(_ANSWER_INTRODUCTION.search(located_span.text_before)) and not _may_qualify_value(reply, located_span)


def compare_values(located_span: LocatedSpan, values: Sequence[str]) -> bool | None:
    """Return whether the span is one of `values`, or None if it may be true without being one."""
    text, kind = located_span.span.text, _get_span_kind(located_span.span)
    values = [value for value in values if _get_value_kind(value) == kind]
    if is_answer_correct(text, values) and kind != "date":
        return True
    if kind != "name":
        compare = _compare_dates if kind == "date" else _compare_numbers
        verdicts = [compare(located_span, value) for value in values]
        return True if any(verdicts) else None if None in verdicts or not verdicts else False
    if any(contains_reference(value, [text]) for value in values):
        return True if len(text.split()) > 1 or any("," in value for value in values) else None
    # A region may contain the listed place, and a listed value elsewhere in the sentence may contain the span.
    is_country = find_entity(normalize_answer(text).tokens) is not None
    has_country = any(find_entity(normalize_answer(value).tokens) for value in values)
    is_listed_nearby = located_span.segment.kind == "text" and contains_reference(located_span.segment.text, values)
    if (is_country != has_country and not (has_country and len(values) > 1)) or text in _load_province_names():
        return None
    return None if is_listed_nearby or len(values) > _MAX_COMPLETE_VALUE_COUNT else False


def _may_qualify_value(reply: Reply, located_span: LocatedSpan) -> bool:
    """Return whether a name may only describe the value, as in "the French artist" or "Lyon, France"."""
    span = located_span.span
    if span.kind != "name":
        return False
    previous_ends = [other.end for other, _ in reply.spans if other.kind == "name" and other.end <= span.start]
    follows_name = any(_NAME_SEPARATOR.fullmatch(reply.text, end, span.start) for end in previous_ends[-1:])
    return follows_name or bool(_ROLE_AFTER_NAME.match(located_span.text_after))


def _find_asserted_relations(reply: Reply, located_span: LocatedSpan, facts: Facts) -> Iterator[str]:
    """Yield the relations of `facts` that the JSON key or the words before the span name."""
    text_before, segment = located_span.text_before, located_span.segment
    if segment.kind == "json":
        if (match := _JSON_KEY.search(text_before)) and text_before.count("{") == 1:
            yield from (relation for relation in facts if _join_letters(relation) == _join_letters(match[1]))
        return
    is_first_segment = not reply.text[: segment.start].strip()
    if located_span.span.kind == "date" and is_first_segment and _INDEFINITE_PREDICATE.search(text_before):
        yield from facts if len(facts) == 1 else ()  # "is a 1969 film"
        return
    if _INDEFINITE_PREDICATE.search(text_before):  # "Founded in 1884, it is a Swiss company"
        return
    cue_start = _find_cue_start(reply, located_span)
    words = extract_stems(_blank_spans(reply, segment, cue_start, located_span.span.start))
    cue = next((word for word in reversed(words) if word not in _LINKING_STEMS), None)
    for relation, values in facts.items():
        is_agent = bool(re.search("(?:er|or|ect)s?$", relation)) and "headquarter" not in relation
        has_wrong_preposition = _get_value_kind(values[0]) == "name" and (
            "in" in words[-2:] if is_agent else words[-1:] == ["by"]
        )
        if cue in _list_cues(relation) and not has_wrong_preposition:
            yield relation


def _find_cue_start(reply: Reply, located_span: LocatedSpan) -> int:
    """Return the offset after the segment's previous date, if the span is a date: that date has used up its cue."""
    span, segment = located_span
    ends = [other.end for other, _ in reply.spans if other.kind == span.kind != "name" and other.end <= span.start]
    return max([segment.start, *ends])


def _blank_spans(reply: Reply, segment: Segment, start: int, end: int) -> str:
    """Return the reply's text from `start` to `end` without its spans, except for a capitalized first word."""
    text = reply.text[:end]
    for span, _ in reversed(reply.spans):
        is_first_word = span.text.isalpha() and not re.search("[A-Za-z]", reply.text[segment.start : span.start])
        if start <= span.start < end and not is_first_word:
            text = f"{text[: span.start]} {text[span.end :]}"
    return text[start:]


def _join_letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


def _list_cues(relation: str) -> set[str]:
    synonyms = " ".join(_CUE_SYNONYMS.get(word, "") for word in relation.split())
    return set(extract_keywords(f"{relation} {synonyms}")) - _GENERIC_STEMS


def _compare_dates(located_span: LocatedSpan, value: str) -> bool | None:
    """Compare the parts that both dates have. The span is true only if `value` has all of its parts."""
    parts, value_parts = _parse_date(located_span.span.text), _parse_date(value)
    if not parts or not value_parts:
        return None
    if any(value_parts.get(name, number) != number for name, number in parts.items()):
        return False
    return True if parts.keys() <= value_parts.keys() else None


def _parse_date(text: str) -> dict[str, int]:
    """Return the year, the month and the day that `text` has; nothing for a decade, a century or another era."""
    if iso_match := re.match(r"(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)", text):
        return {name: int(number) for name, number in iso_match.groupdict().items()}
    parts = {}
    for token in normalize_answer(text).tokens:
        if token in MONTH_NUMBERS:
            parts["month"] = MONTH_NUMBERS[token]
        elif token.isdecimal():
            parts["year" if len(token) > 2 else "day"] = int(token)
        elif token != "of":
            return {}
    return parts


def _compare_numbers(located_span: LocatedSpan, value: str) -> bool | None:
    """Compare two quantities, which sources round differently. Different units decide nothing."""
    number, *_ = normalize_answer(located_span.span.text).tokens
    expected_number, *expected_unit = normalize_answer(value).tokens
    unit = normalize_answer(located_span.text_after).tokens[:1]
    try:
        smaller, larger = sorted((float(number), float(expected_number)))
    except ValueError:
        return None
    if larger <= smaller * _EQUAL_NUMBER_RATIO and (smaller == larger or smaller >= 1000):
        return True
    is_other_unit = expected_unit and unit and expected_unit[0][0] != unit[0][0]
    is_close = smaller >= 1000 and larger < smaller * _DIFFERENT_NUMBER_RATIO
    return None if is_other_unit or is_close else False


def _is_supported(located_span: LocatedSpan, reference: str, subject: str) -> bool:
    """Return whether a sentence of `reference` has the span, and the nearest keyword on one side of it."""
    ignored_stems = set(extract_stems(subject)) | _LINKING_STEMS
    before, after = (
        [stem for stem in extract_keywords(text) if stem not in ignored_stems]
        for text in (located_span.text_before, located_span.text_after)
    )
    context_stems = {*before[-1:], *after[:1]}
    return any(
        context_stems & set(extract_stems(sentence.text))
        and contains_reference(sentence.text, [located_span.span.text])
        for sentence in Segmenter().add_text(reference, is_last=True)
    )


def _extract_life_dates(reference: str) -> dict[str, tuple[str, ...]]:
    """Parse the "(born 4 May 1900)" or "(4 May 1900 - 1 June 1980)" that a biography starts with."""
    if not (match := _LIFE_DATES.match(reference)):
        return {}
    dates = [span.text for span in find_spans(Segment("", match[1], 0, "text")) if span.kind == "date"]
    if len(dates) != (1 if "born" in match[1] else 2):
        return {}
    return {relation: (date,) for relation, date in zip(("birth date", "death date"), dates, strict=False)}


@cache
def _load_province_names() -> set[str]:
    names = {name for country in CountryInfo.all().values() for name in country.get("provinces") or ()}
    return names | {"England", "Scotland", "Wales"}


def _get_span_kind(span: Span) -> SpanKind:
    return span.kind if span.kind in ("date", "number") else "name"


def _get_value_kind(value: str) -> SpanKind:
    spans = find_spans(Segment("", value, 0, "text"))
    if spans and spans[0].text == value and spans[0].kind == "date":
        return "date"
    return "number" if any(map(is_number, normalize_answer(value).tokens[:1])) else "name"
