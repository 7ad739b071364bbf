"""Builds the tables that the default data of the `claim` kind has in addition to the built-in ones."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping

from foreknow_training.datasets.generation.famous_facts import DATA_DIRECTORY
from foreknow_training.datasets.public.converters import Row, parse_json_lines
from foreknow_training.datasets.public.files import WIKIDATA_BY_TYPE

# For each Wikidata file: the entity type, the number of subjects, and the relation of each attribute that is used.
_WIKIDATA_TABLES = {
    "book": ("book", 130, {"creator": "author", "release_year": "publication year"}),
    "movie": ("film", 90, {"directors": "director", "release_year": "release year", "cast": "cast"}),
    "song": ("song", 80, {"performers": "performer", "publication_year": "release year", "album": "album"}),
    "city": ("city", 80, {"country": "country", "population": "population"}),
    "player": ("basketball player", 70, {"date_birth": "birth year", "place_birth": "birthplace"}),
}
_LIST_ATTRIBUTES = {"directors", "cast", "performers", "creator"}
_BIOGRAPHY_COUNT = 70
_PASSAGE_COUNT = 130
_DOLLY_COUNTS = {"general_qa": 30, "brainstorming": 25, "open_qa": 50, "creative_writing": 25}
_CAPITALIZED_PHRASE = re.compile(r"[A-Z][\w'-]*(?: (?:(?:of|the|and|in|a) )*[A-Z][\w'-]*)*")


def build_subject_rows(dolly_text: str, halueval_text: str, leads_text: str, *wikidata_texts: str) -> Iterator[Row]:
    """Yield facts and biographies. Subjects are ranked by their mentions in `dolly_text` and `halueval_text`.

    Args:
        wikidata_texts: The content of each file of `WIKIDATA_BY_TYPE`.
    """
    texts = [row["knowledge"] for row in parse_json_lines(halueval_text)]
    texts += [f"{row['context']} {row['response']}" for row in parse_json_lines(dolly_text)]
    mention_counts = Counter(phrase for text in texts for phrase in set(_CAPITALIZED_PHRASE.findall(text)))
    yield from _build_fact_rows(dict(zip(WIKIDATA_BY_TYPE, wikidata_texts, strict=True)), mention_counts)
    yield from _build_biography_rows(leads_text, mention_counts)


def build_request_rows(dolly_text: str) -> Iterator[Row]:
    """Yield short prompts that people wrote. Every fifth row is reserved for the chat benchmark."""
    remaining_counts = Counter(_DOLLY_COUNTS)
    for index, row in enumerate(parse_json_lines(dolly_text)):
        if index % 5 and remaining_counts[row["category"]] and not row["context"] and len(row["instruction"]) < 120:
            remaining_counts[row["category"]] -= 1
            yield {"question": row["instruction"], "set": "general"}


def build_passage_rows() -> list[Row]:
    """Return an evenly spaced sample of the built-in dataset `passages`."""
    rows = list(parse_json_lines((DATA_DIRECTORY / "passages.jsonl").read_text(encoding="utf-8")))
    return rows[:: len(rows) // _PASSAGE_COUNT]


def _build_fact_rows(text_by_type: Mapping[str, str], mention_counts: Counter[str]) -> Iterator[Row]:
    """Yield the facts of the most often mentioned subjects, which a small model is likely to know in part."""
    for file_name, (entity_type, subject_count, relations) in _WIKIDATA_TABLES.items():
        entities = json.loads(text_by_type[file_name])
        title_counts = Counter(entity["entity"] for entity in entities)
        entities = [entity for entity in entities if title_counts[entity["entity"]] == 1]
        if file_name == "book":  # The file starts with the best known.
            entities = entities[: 4 * subject_count : 4]
        else:  # A one-word title is mostly mentioned in another sense.
            entities = [entity for entity in entities if file_name == "city" or " " in entity["entity"]]
            entities.sort(key=lambda entity: -mention_counts[entity["entity"]])
            entities = entities[: 3 * subject_count : 3]
        for entity in entities:
            for attribute in entity["attributes"]:
                name, value = attribute["attribute_type"], attribute["attribute_value"]
                if name in relations:
                    answers = value.split(", ") if name in _LIST_ATTRIBUTES else [value]
                    yield {
                        "subject": entity["entity"],
                        "relation": relations[name],
                        "answers": answers,
                        "set": entity_type,
                    }


def _build_biography_rows(text: str, mention_counts: Counter[str]) -> Iterator[Row]:
    """Yield the Wikipedia leads of the most often mentioned people."""
    leads = json.loads(text)
    biographies = [lead for lead in leads if re.match(r"[^.]*\([^)]*(born |\d{4} ?\u2013)", lead["text"])]
    biographies.sort(key=lambda lead: -mention_counts[lead["title"]] * (" " in lead["title"]))
    for lead in biographies[: 2 * _BIOGRAPHY_COUNT : 2]:
        yield {"subject": lead["title"], "reference": lead["text"], "set": "person"}
