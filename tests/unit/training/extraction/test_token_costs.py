"""The selection of prompts within a token budget."""

from foreknow.core.prompt import EncodedPrompt
from foreknow_training.extraction.token_costs import select_within_budget

PREFIX = (1,) * 100


def make_prompt(context=()):
    """Make a prompt with a question of 10 tokens."""
    start = len(PREFIX) + len(context)
    return EncodedPrompt([*PREFIX, *context, *[2] * 10], PREFIX, range(start, start + 10))


def test_the_shared_prefix_is_free_and_one_prompt_is_always_selected():
    assert select_within_budget([make_prompt()] * 30, PREFIX, 205) == list(range(20))
    assert select_within_budget([make_prompt()] * 30, PREFIX, 1) == [0]


def test_a_passage_counts_once_for_its_questions():
    prompts = [make_prompt([passage_token] * 50) for passage_token in (3, 4, 5)] * 2
    assert select_within_budget(prompts, PREFIX, 145) == [0, 3, 1, 4]
