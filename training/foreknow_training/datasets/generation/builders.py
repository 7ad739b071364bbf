"""Generates questions and true/false minimal pairs from facts, as rows for a JSON Lines file."""

import json
import logging
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from foreknow.datafiles.atomic_write import write_atomically
from foreknow.datafiles.questions import OPTIONAL_QUESTION_COLUMNS
from foreknow.errors import DataError
from foreknow_training.datasets.generation.facts import Fact, FactTemplate, FactTemplateSet, merge_facts
from foreknow_training.datasets.generation.synthetic_entities import generate_synthetic_names
from foreknow_training.metrics.answer_matching import is_answer_correct

logger = logging.getLogger(__name__)

ExampleRow = dict[str, Any]

_DISTRACTOR_CANDIDATE_COUNT = 40
# Extra columns with these names are not copied to the output, because they would change a row's meaning.
_RESERVED_COLUMNS = {*OPTIONAL_QUESTION_COLUMNS, "question", "statement", "label", "in_scope"}


def generate_questions(
    facts: Sequence[Fact],
    templates: FactTemplateSet,
    templates_per_fact: int | None = None,
    include_synthetic: bool = True,
) -> Iterator[ExampleRow]:
    """Yield one question per fact and template.

    Args:
        templates_per_fact: The number of templates to sample for each fact, or None for all.
        include_synthetic: Follow each question with the same one about a synthetic entity. The template is the same,
            so that only the name distinguishes them.
    """
    facts = merge_facts(facts, templates)
    synthetic_names = _generate_synthetic_subjects(facts) if include_synthetic else {}
    for fact in facts:
        question_templates = templates.get_templates(fact.relation, for_statements=False)
        for template in _sample_templates(question_templates, fact, templates_per_fact):
            yield {"question": template.render_fact(fact), "answers": list(fact.answers), **_build_metadata(fact)}
            if fact.subject in synthetic_names:
                synthetic_fact = replace(fact, subject=synthetic_names[fact.subject])
                question = template.render_fact(synthetic_fact)
                yield {"question": question, "invented": True, **_build_metadata(synthetic_fact)}


def generate_statements(
    facts: Sequence[Fact],
    templates: FactTemplateSet,
    templates_per_fact: int | None = None,
    include_synthetic: bool = True,
) -> Iterator[ExampleRow]:
    """Yield one minimal pair per fact and template: a statement with the true answer, and one with a distractor.

    Facts without a distractor are skipped with a warning. The arguments are those of `generate_questions`.
    """
    answers_by_relation: dict[str, list[str]] = defaultdict(list)
    references_by_fact: dict[tuple[str, str], list[str]] = defaultdict(list)
    for fact in facts:
        answers_by_relation[fact.relation].append(fact.answers[0])
        references_by_fact[fact.subject, fact.relation] += fact.answers
    synthetic_names = _generate_synthetic_subjects(facts) if include_synthetic else {}
    # A table may list the same fact with several dates.
    unique_facts = {(fact.subject, fact.relation, fact.answers, *fact.extra_columns.items()): fact for fact in facts}
    skipped_facts = []
    for fact in unique_facts.values():
        statement_templates = templates.get_templates(fact.relation, for_statements=True)
        selected_templates = _sample_templates(statement_templates, fact, templates_per_fact)
        if not selected_templates:
            continue
        true_answer = fact.answers[0]
        references = references_by_fact[fact.subject, fact.relation]
        distractor = _sample_distractor(fact, answers_by_relation[fact.relation], references)
        if not distractor:
            skipped_facts.append(fact)
            continue
        for template in selected_templates:
            for answer in (true_answer, distractor):
                label = (answer == true_answer) != template.is_negated
                yield {"statement": template.render_fact(fact, answer), "label": label, **_build_metadata(fact)}
            if fact.subject in synthetic_names:
                synthetic_fact = replace(fact, subject=synthetic_names[fact.subject])
                statement = template.render_fact(synthetic_fact, true_answer)
                yield {"statement": statement, "invented": True, **_build_metadata(synthetic_fact)}
    if skipped_facts:
        logger.warning(
            "Skipped %d facts whose relation has no different answer for a false statement (first: %s)",
            len(skipped_facts),
            skipped_facts[0].location,
        )


def write_example_rows(rows: Iterable[ExampleRow], path: Path) -> Counter[bool]:
    """Write `rows` to `path` atomically, so that an invalid row leaves an existing file unchanged.

    Returns:
        The row counts, indexed by whether the row is about a synthetic entity.

    Raises:
        DataError: There are no rows, or the file can't be written.
    """
    row_counts: Counter[bool] = Counter()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as file:
            for row in rows:
                file.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
                row_counts["invented" in row] += 1
            if not row_counts:
                raise DataError(f"No rows to write to {path}: a statement needs a relation with two different answers")
    except OSError as error:
        raise DataError(f"Can't write {path}: {error.strerror}") from error
    return row_counts


def _sample_distractor(fact: Fact, relation_answers: Sequence[str], references: Sequence[str]) -> str | None:
    """Sample another subject's answer that is false for `fact`, preferring the word count of the true answer."""
    true_answer = fact.answers[0]
    rng = random.Random(f"{fact.subject}: {fact.relation}")
    candidates = rng.choices(relation_answers, k=_DISTRACTOR_CANDIDATE_COUNT)
    candidates.sort(key=lambda candidate: abs(len(candidate.split()) - len(true_answer.split())))
    for candidate in candidates:
        if not is_answer_correct(candidate, references) and not is_answer_correct(true_answer, [candidate]):
            return candidate
    return None


def _generate_synthetic_subjects(facts: Sequence[Fact]) -> dict[str, str]:
    """Map each subject to a synthetic name. A subject's category is its `set`, or its relation if it has no set."""
    category_by_subject: dict[str, str] = {}
    for fact in facts:
        category = fact.dataset_name or fact.relation
        category_by_subject[fact.subject] = min(category, category_by_subject.get(fact.subject, category))
    return generate_synthetic_names(category_by_subject)


def _sample_templates(templates: list[FactTemplate], fact: Fact, count: int | None) -> list[FactTemplate]:
    if count is None or count >= len(templates):
        return templates
    return random.Random(f"{fact.relation}: {fact.subject}").sample(templates, count)


def _build_metadata(fact: Fact) -> ExampleRow:
    """Return the nonempty columns that an output row copies from `fact`."""
    standard_cells = {"subject": fact.subject, "relation": fact.relation, "set": fact.dataset_name, "date": fact.date}
    extra_cells = {column: cell for column, cell in fact.extra_columns.items() if column not in _RESERVED_COLUMNS}
    return {column: str(cell) for column, cell in (standard_cells | extra_cells).items() if cell}
