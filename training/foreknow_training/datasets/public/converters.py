"""Converts the published files of public datasets to rows of a question file.

Only rows that alias matching can grade are kept: the question stands without its answer options, and the reference is
short. The filters read the form of a row, and never a model's answer.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from foreknow_training.datasets.keys import compute_digest

type Row = dict[str, Any]

_MAX_QUESTION_WORDS = 22
_MAX_WORD_PROBLEM_WORDS = 30
_MAX_REFERENCE_WORDS = 3
_MAX_NAME_WORDS = 5
# A multiple-choice question with one of these phrases has no single answer once its options are removed.
_OPTION_REFERENCE = re.compile(
    r"\b(these|following|below|above|not|except|all|none|both|true|false|statements?|example)\b|_|\.\.|…", re.IGNORECASE
)
_QUESTION_WORD = re.compile(r"\b(who|what|which|when|where|how)\b", re.IGNORECASE)
_WIKIDATA_ID = re.compile(r"Q\d+")  # stands in for a missing label

_MINTAKA_SET_BY_TYPE = {
    **dict.fromkeys(("generic", "ordinal", "superlative", "difference"), "facts"),
    **dict.fromkeys(("multihop", "intersection"), "multihop"),
    **dict.fromkeys(("yesno", "comparative"), "yes-no"),
    "count": "counts",
}
# Mintaka's references are in English. These languages spell a person's name and a year in the same way.
_MINTAKA_LANGUAGES = ("de", "es", "fr", "it", "pt")

# For each entity type, the question for each attribute. Attributes with incomplete value lists are omitted.
_WIKIDATA_TEMPLATES = {
    "movie": {"directors": 'Who directed the film "{}"?', "release_year": 'In what year was the film "{}" released?'},
    "song": {"performers": 'Who performed the song "{}"?', "album": 'Which album is the song "{}" on?'},
    "player": {
        "place_birth": "In what city was the basketball player {} born?",
        "date_birth": "In what year was the basketball player {} born?",
    },
    "book": {"creator": 'Who wrote the book "{}"?', "release_year": 'In what year was the book "{}" first published?'},
    "city": {"country": "In what country is the city of {}?"},
}
_WIKIDATA_LIST_ATTRIBUTES = ("directors", "performers")
_WIKIDATA_ENTITIES_PER_TYPE = 1000


def convert_mintaka(text: str, part: str) -> Iterator[Row]:
    """Yield the English questions of `part`, a value of `_MINTAKA_SET_BY_TYPE`."""
    for record, row in _iter_mintaka_rows(text):
        if _MINTAKA_SET_BY_TYPE[record["complexityType"]] == part:
            yield row


def convert_mintaka_translations(text: str) -> Iterator[Row]:
    """Yield each question that asks for a person or a year, in one other language."""
    for record, row in _iter_mintaka_rows(text):
        if record["answer"]["answerType"] == "date" or record["question"].startswith("Who "):
            language = _select_by_hash(_MINTAKA_LANGUAGES, record["id"])
            yield row | {"question": record["translations"][language]}


def _iter_mintaka_rows(text: str) -> Iterator[tuple[Row, Row]]:
    for record in json.loads(text):
        references = _get_mintaka_references(record)
        if references and _is_short(record["question"], references[0], _MAX_NAME_WORDS):
            labels = [entity["label"] for entity in record["questionEntity"] if entity.get("label")]
            subject = next(iter(labels), record["question"])
            yield record, {"question": record["question"], "answers": references, "subject": subject}


def _get_mintaka_references(record: Row) -> list[str]:
    answer = record["answer"]
    values = answer["answer"] or []
    if record["complexityType"] == "count":
        return [str(answer["answerNum"])] if "answerNum" in answer else []
    if answer["answerType"] == "entity":  # Several entities are one answer that lists them all.
        return [answer["mention"], *filter(None, [values[0]["label"]])] if len(values) == 1 else []
    if answer["answerType"] == "boolean":
        return [answer["mention"]]
    # Whole numbers and years only: a decimal or a full date can be answered correctly at a lower precision.
    return [str(values[0])] if len(values) == 1 and str(values[0]).isdecimal() else []


def convert_opentriviaqa(text: str) -> Iterator[Row]:
    """Read blocks of a "#Q question" line, a "^ answer" line and one line for each option."""
    for block in text.split("#Q ")[1:]:
        question, _, remainder = block.partition("\n^ ")
        reference, *options = remainder.strip().splitlines() or [""]
        # A block with two options is a true-or-false statement.
        is_open_question = question.strip().endswith("?") and "\n" not in question and len(options) > 2
        is_readable = "\N{REPLACEMENT CHARACTER}" not in question + reference
        if is_open_question and is_readable and _is_self_contained(question, reference):
            yield {"question": question.strip(), "answers": [reference.strip()]}


def convert_hotpotqa(text: str) -> Iterator[Row]:
    for record in parse_json_lines(text):
        if _is_short(record["question"], record["right_answer"]):
            yield {"question": record["question"], "answers": [record["right_answer"]]}


def convert_arc(text: str) -> Iterator[Row]:
    """Append the options to each question: without them, most have several correct answers."""
    for record in parse_json_lines(text):
        question, choices = record["query"].removeprefix("Question: "), record["choices"]
        options = f"{', '.join(choices[:-1])} or {choices[-1]}"
        reference = choices[record["gold"]]
        has_short_options = all(_is_short("", choice) for choice in choices)
        if question.endswith("?") and has_short_options and _is_short(question, reference):
            yield {"question": f"{question.removesuffix('?')}: {options}?", "answers": [reference]}


def convert_medmcqa(text: str) -> Iterator[Row]:
    for record in parse_json_lines(text):
        question, reference = record["question"].strip(" :-?."), record[f"op{'abcd'[record['cop'] - 1]}"]
        if _is_self_contained(question, reference):
            yield {"question": question, "answers": [reference]}


def convert_svamp(text: str) -> Iterator[Row]:
    """Variations of one problem share their final question, so it is their subject."""
    for record in json.loads(text):
        question = f"{record['Body'].removesuffix('.')}. {record['Question']}"
        if len(question.split()) <= _MAX_WORD_PROBLEM_WORDS:
            yield {"question": question, "answers": [f"{record['Answer']:.15g}"], "subject": record["Question"]}


def convert_dolly(text: str) -> Iterator[Row]:
    """Yield the closed-book questions whose author wrote a short answer that is neither a list nor a sentence."""
    for record in parse_json_lines(text):
        question, reference = record["instruction"].strip(), record["response"].strip(' ."\n')
        is_closed_book = not record["context"] and record["category"] in ("open_qa", "general_qa")
        # A sentence repeats words of the question, and no short answer would match it.
        is_phrase = "," not in reference and _find_long_words(reference).isdisjoint(_find_long_words(question))
        if is_closed_book and is_phrase and _QUESTION_WORD.search(question) and _is_short(question, reference):
            yield {"question": question, "answers": [reference]}


def _find_long_words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.casefold()))


def convert_wikidata(text: str, entity_type: str) -> Iterator[Row]:
    """Yield one question about each of the file's first entities."""
    templates = _WIKIDATA_TEMPLATES[entity_type]
    for record in json.loads(text)[:_WIKIDATA_ENTITIES_PER_TYPE]:
        subject = record["entity"]
        attribute = _select_by_hash(list(templates), subject)
        value = next(item["attribute_value"] for item in record["attributes"] if item["attribute_type"] == attribute)
        references = value.split(", ") if attribute in _WIKIDATA_LIST_ATTRIBUTES else [value]
        is_labeled = not any(map(_WIKIDATA_ID.fullmatch, [subject, *references]))
        if is_labeled and _is_short(subject, references[0], _MAX_NAME_WORDS):
            question, relation = templates[attribute].format(subject), f"{entity_type}_{attribute}"
            yield {"question": question, "answers": references, "subject": subject, "relation": relation}


def _is_self_contained(question: str, reference: str) -> bool:
    """Return whether a multiple-choice question can be asked and graded without its options."""
    return _is_short(question, reference) and not _OPTION_REFERENCE.search(f"{question} {reference}")


def _is_short(question: str, reference: str, max_reference_words: int = _MAX_REFERENCE_WORDS) -> bool:
    has_short_reference = any(map(str.isalnum, reference)) and len(reference.split()) <= max_reference_words
    return has_short_reference and len(question.split()) <= _MAX_QUESTION_WORDS


def _select_by_hash(values: Sequence[str], key: str) -> str:
    return values[int(compute_digest("variant", key), 16) % len(values)]


def parse_json_lines(text: str) -> Iterator[Row]:
    return map(json.loads, filter(None, text.split("\n")))
