"""Reads a table of facts, and the templates that render them as questions and statements.

The CLI and the data files call a template a "wording".
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from foreknow.datafiles.questions import parse_boolean_cell, parse_question, parse_text_cell
from foreknow.datafiles.tables.reader import Record, TableReader, normalize_column_name
from foreknow.errors import DataError
from foreknow_training.datasets.generation.dates import DateRange, parse_date_column

_STANDARD_COLUMNS = ("subject", "relation", "answer", "answers", "date", "set")
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_NEGATION = re.compile(r"\b(?:not|no|never|cannot|neither|nor)\b(?!\.)|n['\u2019]t\b", re.IGNORECASE)
_WIKIDATA_ENTITY_URL = re.compile(r"https?://www\.wikidata\.org/entity/")
_ANY_RELATION = ""  # the key of the templates that name no relation
# The defaults expect the relation to be a noun, as most Wikidata property names are.
_DEFAULT_QUESTION_TEMPLATES = (
    "What is the {relation} of {subject}?",
    "What is {subject}'s {relation}?",
    "Name the {relation} of {subject}.",
    "For {subject}, what is the {relation}?",
)
_DEFAULT_STATEMENT_TEMPLATES = (
    "The {relation} of {subject} is {answer}.",
    "The {relation} of {subject} is not {answer}.",
)


@dataclass(frozen=True)
class Fact:
    """One row of a facts table: a subject, a relation and its answers."""

    subject: str
    relation: str
    answers: tuple[str, ...]  # Statements use the first.
    date: DateRange | None
    dataset_name: str | None  # the `set` column
    extra_columns: Mapping[str, str]
    location: str  # the file and line, for error messages


@dataclass(frozen=True)
class FactTemplate:
    """Text with `{column}` placeholders. It renders a statement if it has `{answer}`, and a question otherwise."""

    text: str
    is_negated: bool

    @cached_property
    def _segments(self) -> list[str]:
        """Literal text at the even indices, and normalized placeholder names at the odd ones."""
        segments = _PLACEHOLDER.split(self.text)
        return [normalize_column_name(segment) if index % 2 else segment for index, segment in enumerate(segments)]

    @cached_property
    def placeholders(self) -> set[str]:
        return set(self._segments[1::2])

    @property
    def is_statement(self) -> bool:
        return "answer" in self.placeholders

    def render_fact(self, fact: Fact, answer: str = "") -> str:
        """Substitute the placeholders in a single pass, so that braces in the fact's values stay literal.

        Raises:
            DataError: The fact has no value for a placeholder.
        """
        relation = fact.relation.replace("_", " ")
        values = {**fact.extra_columns, "subject": fact.subject, "relation": relation, "answer": answer}
        if fact.date:
            values["date"] = str(fact.date)
        if missing_columns := self.placeholders - values.keys():
            raise DataError(
                f"{fact.location}: the wording {self.text!r} needs {min(missing_columns)!r}, which is missing or empty"
            )
        text = "".join(values[segment] if index % 2 else segment for index, segment in enumerate(self._segments))
        has_double_period = text.endswith("..") and self.text.endswith("}.")  # after a value such as "Inc."
        return text[:-1] if has_double_period else text


class FactTemplateSet:
    """The question and statement templates of each relation."""

    def __init__(self, records: Sequence[Record] = ()) -> None:
        """Parse records with a `wording` column, and optionally `relation` and `negated`."""
        self._templates_by_relation: dict[str, list[FactTemplate]] = defaultdict(list)
        self._location_by_relation: dict[str, str] = {}
        for record in records:
            text = parse_text_cell(record, "wording") or ""
            is_negated = parse_boolean_cell(record, "negated")
            if is_negated is None:
                is_negated = has_negation(_PLACEHOLDER.sub("_", text))
            template = FactTemplate(text, is_negated)
            if "subject" not in template.placeholders:
                raise DataError(f"{record.location}: a wording needs {{subject}}, as in 'Who directed {{subject}}?'")
            relation = normalize_column_name(parse_text_cell(record, "relation") or _ANY_RELATION)
            self._templates_by_relation[relation].append(template)
            self._location_by_relation[relation] = record.location
        self._default_questions = [FactTemplate(text, has_negation(text)) for text in _DEFAULT_QUESTION_TEMPLATES]
        self._default_statements = [FactTemplate(text, has_negation(text)) for text in _DEFAULT_STATEMENT_TEMPLATES]

    def validate_templates(self, facts: Sequence[Fact], for_statements: bool = False) -> None:
        """Raise DataError for templates of the wrong type or for a misspelled relation.

        Either mistake would otherwise select the default templates silently.
        """
        if self._location_by_relation and not self._has_templates(for_statements):
            location = next(iter(self._location_by_relation.values()))
            if for_statements:
                raise DataError(f"{location}: no wording is a statement. A statement's wording must contain {{answer}}")
            raise DataError(f"{location}: no wording is a question. A question's wording must not contain {{answer}}")
        fact_relations = {normalize_column_name(fact.relation) for fact in facts}
        relations_without_facts = self._templates_by_relation.keys() - fact_relations - {_ANY_RELATION}
        relations_without_templates = fact_relations - self._templates_by_relation.keys()
        if relations_without_facts and relations_without_templates:
            relation = min(relations_without_facts)
            raise DataError(
                f"{self._location_by_relation[relation]}: no fact has the relation {relation!r}, while "
                f"{min(relations_without_templates)!r} has no wording. Correct its spelling, or remove it"
            )

    def get_templates(self, relation: str, for_statements: bool) -> list[FactTemplate]:
        """Return the templates for `relation`, or else those for any relation, or else the defaults."""
        for key in (normalize_column_name(relation), _ANY_RELATION):
            candidates = self._templates_by_relation.get(key, ())
            if templates := [template for template in candidates if template.is_statement == for_statements]:
                return templates
        if not for_statements:
            return self._default_questions
        # If other relations have statement templates, this one was omitted deliberately: another subject's answer may
        # be true of this subject too.
        return [] if self._has_templates(for_statements=True) else self._default_statements

    def _has_templates(self, for_statements: bool) -> bool:
        return any(
            template.is_statement == for_statements
            for templates in self._templates_by_relation.values()
            for template in templates
        )


def has_negation(statement: str) -> bool:
    """Return whether `statement` contains an English negation."""
    return bool(_NEGATION.search(statement))


def read_template_records(path: Path) -> list[Record]:
    """Read a `--wordings` file as records for `FactTemplateSet`."""
    if not (records := TableReader(path, "wording", ("relation", "negated")).read_records()):
        raise DataError(f"{path} contains no wordings")
    return records


def parse_template_option(text: str) -> Record:
    """Parse a `--wording` value, `TEMPLATE` or `RELATION=TEMPLATE`, as a record for `FactTemplateSet`."""
    relation, separator, template = text.partition("=")
    values = {"relation": relation, "wording": template} if separator and "{" not in relation else {"wording": text}
    return Record(f"--wording {text!r}", values)


def read_facts(path: Path) -> list[Fact]:
    """Read a facts table. Spellings of a relation such as "Director" and "director" become the most common one."""
    if not (records := TableReader(path, "subject", _STANDARD_COLUMNS, keep_all_columns=True).read_records()):
        raise DataError(f"{path} contains no facts")
    dates = parse_date_column([(record.location, parse_text_cell(record, "date")) for record in records])
    facts = [_parse_fact(record, date) for record, date in zip(records, dates, strict=True)]
    canonical_spellings: dict[str, str] = {}
    for spelling, _ in Counter(fact.relation for fact in facts).most_common():
        canonical_spellings.setdefault(normalize_column_name(spelling), spelling)
    return [replace(fact, relation=canonical_spellings[normalize_column_name(fact.relation)]) for fact in facts]


def merge_facts(facts: Sequence[Fact], templates: FactTemplateSet) -> list[Fact]:
    """Merge the facts that render to the same questions into one fact with all their answers.

    The merged fact has the earliest date, because from then on a model could have known a correct answer. It has no
    date if any of the facts has none.
    """
    groups: dict[tuple[str, ...], list[Fact]] = defaultdict(list)
    for fact in facts:
        question_templates = templates.get_templates(fact.relation, for_statements=False)
        groups[fact.relation, *(template.render_fact(fact) for template in question_templates)].append(fact)
    merged_facts = []
    for group in groups.values():
        answers = tuple(dict.fromkeys(answer for fact in group for answer in fact.answers))
        dates = [fact.date for fact in group if fact.date]
        merged_facts.append(replace(group[0], answers=answers, date=min(dates) if len(dates) == len(group) else None))
    return merged_facts


def _parse_fact(record: Record, date: DateRange | None) -> Fact:
    row = parse_question(record, "", "subject")
    if not row.relation or not row.answers:
        raise DataError(f"{record.location}: {'answer' if row.relation else 'relation'!r} is missing or empty")
    for value in (row.text, *row.answers):
        if _WIKIDATA_ENTITY_URL.match(value):
            raise DataError(
                f"{record.location}: {value} is a Wikidata entity URL; change the query to select its label"
            )
    extra_columns = {
        column: parse_text_cell(record, column) or "" for column in record.values if column not in _STANDARD_COLUMNS
    }
    return Fact(row.text, row.relation, row.answers, date, row.dataset_name or None, extra_columns, record.location)
