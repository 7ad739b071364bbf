"""The built-in `famous` dataset: facts about well-known subjects, rendered as questions or as minimal pairs."""

from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from foreknow.datafiles.questions import Question, parse_question, parse_statement
from foreknow.datafiles.tables.reader import Record
from foreknow_training.datasets.generation.builders import generate_questions, generate_statements
from foreknow_training.datasets.generation.facts import FactTemplateSet, read_facts, read_template_records
from foreknow_training.datasets.keys import compute_digest

DATA_DIRECTORY = Path(__file__).parents[2] / "data"
FAMOUS_FACTS_PATH = DATA_DIRECTORY / "famous_facts.csv"
FAMOUS_TEMPLATES_PATH = DATA_DIRECTORY / "famous_wordings.csv"


@cache
def load_famous_questions() -> tuple[Question, ...]:
    """Render the facts as questions."""
    return _render_facts(generate_questions, parse_question)


@cache
def load_famous_statements() -> tuple[Question, ...]:
    """Render the facts as minimal pairs of a true and a false statement."""
    return _render_facts(generate_statements, parse_statement)


def _render_facts(
    generate_rows: Callable[..., Iterable[dict[str, Any]]], parse_record: Callable[[Record, str], Question]
) -> tuple[Question, ...]:
    """Render each fact with one of its templates, for its real subject and for a synthetic entity."""
    facts = read_facts(FAMOUS_FACTS_PATH)
    templates = FactTemplateSet(read_template_records(FAMOUS_TEMPLATES_PATH))
    examples = (
        parse_record(Record(f"famous, row {row_number}", row), "famous")
        for row_number, row in enumerate(generate_rows(facts, templates, templates_per_fact=1), 1)
    )
    # Shuffle deterministically by subject: the table is sorted by set, and --limit takes the first rows.
    return tuple(sorted(examples, key=lambda example: compute_digest(example.subject)))
