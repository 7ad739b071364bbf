"""Paraphrases questions in the styles that users type, and holds out templates from training.

A question's template is its text with `_` in place of the subject.
"""

import json
import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

from foreknow.datafiles.questions import Question

# The probability that a question gets a paraphrase in each style.
_STYLE_PROBABILITIES = {"lower_case": 0.2, "search_box": 0.04, "reworded": 0.08}
_HOLDOUT_INTERVAL = 4  # One template in this many is held out from training.
_HELD_OUT_TEMPLATE_PROBABILITY = 0.75  # for the rewording of a test question
# For questions whose template is not in data/wordings.json. As in that file, the last one is held out.
_FALLBACK_TEMPLATES = ("Quick question: _", "Please answer this. _", "I was wondering... _", "Hey, help me out here: _")
_STOP_WORD_PATTERN = re.compile(r"^what (?:is|was|are|were) |\b(?:the|is|was|are|were|does|did|do) |[\",]")


def generate_paraphrases(question: Question, held_out: bool) -> list[Question]:
    """Generate at most one paraphrase of `question` in each style.

    The random generator is seeded by the question's text, so adding data doesn't change a question's paraphrases.

    Args:
        held_out: Whether the question is in the test set. Only then may a paraphrase use a held-out template.
    """
    rng = random.Random(question.text)
    paraphrases = []
    for style, probability in _STYLE_PROBABILITIES.items():
        if rng.random() >= probability:
            continue
        uses_held_out_template = style == "reworded" and held_out and rng.random() < _HELD_OUT_TEMPLATE_PROBABILITY
        template_index = -1 if uses_held_out_template else rng.randrange(_HOLDOUT_INTERVAL - 1)
        text = _apply_style(question, style, template_index)
        if text.strip() and text != question.text:
            paraphrases.append(
                replace(
                    question,
                    text=text,
                    style=style,
                    original_text=question.text,
                    has_held_out_wording=uses_held_out_template or question.has_held_out_wording,
                )
            )
    return paraphrases


def hold_out_templates(questions: Sequence[Question]) -> list[Question]:
    """Set `has_held_out_wording` on the questions that use the rarest quarter of their relation's templates.

    A template that occurs only once is ignored.
    """
    template_counts_by_relation: dict[str, Counter[str]] = defaultdict(Counter)
    for question in questions:
        if question.relation and (template := _extract_template(question)):
            template_counts_by_relation[question.relation][template] += 1
    held_out_templates = set()
    for relation, template_counts in template_counts_by_relation.items():
        templates = [template for template, count in template_counts.most_common() if count > 1]
        training_count = len(templates) - len(templates) // _HOLDOUT_INTERVAL
        held_out_templates |= {(relation, template) for template in templates[training_count:]}
    return [
        replace(question, has_held_out_wording=True)
        if (question.relation, _extract_template(question)) in held_out_templates
        else question
        for question in questions
    ]


def _apply_style(question: Question, style: str, template_index: int) -> str:
    lowercase_text = question.text.lower().rstrip("? ")
    if style == "lower_case":
        return lowercase_text
    entry = _load_paraphrase_table().get(_extract_template(question))
    subject = question.subject or ""
    if style == "search_box":
        if entry:
            return str(entry["search"].replace("_", subject).lower())
        return _STOP_WORD_PATTERN.sub("", lowercase_text)
    if entry:
        return str(entry["others"][template_index].replace("_", subject))
    return _FALLBACK_TEMPLATES[template_index].replace("_", question.text)


def _extract_template(question: Question) -> str | None:
    if question.subject and question.subject in question.text:
        return question.text.replace(question.subject, "_")
    return None


@cache
def _load_paraphrase_table() -> dict[str | None, dict[str, Any]]:
    """Map each template under `asked` to its entry, which has a `search` query and rewordings under `others`."""
    entries = json.loads(files("foreknow_training").joinpath("data/wordings.json").read_bytes())
    return {template: entry for entry in entries for template in entry["asked"]}
