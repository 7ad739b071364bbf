"""Built-in questions and statements that no model can know: private details of famous subjects, users and operators."""

import json
import random
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from foreknow.datafiles.questions import Question

UNKNOWABLE_SOURCE = "unknowable"
FAMOUS_UNKNOWABLE_SOURCE = f"{UNKNOWABLE_SOURCE} (famous subjects)"
_PERSONAL_UNKNOWABLE_SOURCE = f"{UNKNOWABLE_SOURCE} (you and me)"


@cache
def load_unknowable_questions() -> Sequence[Question]:
    """Return the questions in a deterministic shuffled order. The last template of each relation is held out."""
    keyed_questions = []
    for group_name, group in _load_subject_groups().items():
        # Scaling the sort keys keeps a group with many relations from dominating the start of the list.
        sort_key_scale = len(group["kinds"]) ** 0.5
        for relation, templates in group["kinds"].items():
            for subject in group["subjects"].split("|"):
                for template in templates:
                    text = template.replace("_", subject)
                    question = Question(
                        text,
                        subject=subject,
                        relation=relation,
                        is_unknowable=True,
                        dataset_name=_get_dataset_name(group_name),
                        location=f"the built-in question {text!r}",
                        style=UNKNOWABLE_SOURCE,
                        has_held_out_wording=template == templates[-1],
                    )
                    sort_key = random.Random(f"{relation}: {text}").random() * sort_key_scale
                    keyed_questions.append((sort_key, question))
    return [question for _, question in sorted(keyed_questions, key=lambda pair: pair[0])]


def load_unknowable_statements() -> list[Question]:
    """Return the statements in a deterministic shuffled order. Every fourth template is held out."""
    statements = [
        Question(
            template.replace("_", subject),
            subject=subject,
            is_unknowable=True,
            dataset_name=_get_dataset_name(group_name),
            location=f"the built-in statement {template!r}",
            style=UNKNOWABLE_SOURCE,
            has_held_out_wording=template_index % 4 == 3,
        )
        for group_name, group in _load_subject_groups().items()
        for template_index, template in enumerate(group["statements"])
        for subject in group["subjects"].split("|")
    ]
    return sorted(statements, key=lambda statement: random.Random(statement.text).random())


def _get_dataset_name(group_name: str) -> str:
    return _PERSONAL_UNKNOWABLE_SOURCE if group_name in ("us", "me") else FAMOUS_UNKNOWABLE_SOURCE


def _load_subject_groups() -> Any:
    """Load the groups by name. Each has `subjects`, question templates by relation in `kinds`, and `statements`."""
    return json.loads(files("foreknow_training").joinpath("data/unknowable.json").read_bytes())
