"""`PromptBuilder`: prompt layout, question normalization and length limits."""

from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foreknow.core.messages import Turn
from foreknow.core.prompt import PromptConfig
from foreknow.errors import PromptTooLongError
from foreknow.prompts.builder import PromptBuilder
from tests.support.fake_backend import load_tokenizer
from tests.support.models.tiny_tokenizer import CHAT_TEMPLATE, SPECIAL_TOKENS, decode_prompt

PROMPT_CONFIG = PromptConfig(system="Be brief.", examples=[("Who?", "Me")])


def create_builder(template=CHAT_TEMPLATE, max_tokens=1000):
    return PromptBuilder(load_tokenizer(template), PROMPT_CONFIG, max_tokens)


@pytest.fixture(scope="module")
def builder():
    return create_builder()


def get_question_token_ids(encoded):
    return [encoded.token_ids[position] for position in encoded.question_span]


def test_encode_question_inserts_history_between_examples_and_question(builder):
    encoded = builder.encode_question(" And Spain? ", [Turn("Capital of Peru?", "Lima")])
    assert decode_prompt(encoded.token_ids) == (
        "<bos><|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWho?<|im_end|>\n"
        "<|im_start|>assistant\nMe<|im_end|>\n<|im_start|>user\nCapital of Peru?<|im_end|>\n"
        "<|im_start|>assistant\nLima<|im_end|>\n<|im_start|>user\nAnd Spain?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert decode_prompt(get_question_token_ids(encoded)) == "And Spain?"
    assert (
        encoded.prefix_token_ids
        == builder.prefix_token_ids
        == tuple(encoded.token_ids[: len(builder.prefix_token_ids)])
    )


@given(st.lists(st.sampled_from([*SPECIAL_TOKENS, "{{ 7 * 7 }}", "\n"]) | st.text(max_size=8), max_size=6))
def test_encode_question_escapes_special_tokens_and_template_syntax(builder, fragments):
    question = f"A{''.join(fragments)}?"
    encoded = builder.encode_question(question)
    question_token_ids = get_question_token_ids(encoded)
    assert decode_prompt(question_token_ids) == question
    assert min(question_token_ids) >= len(SPECIAL_TOKENS)


@pytest.mark.parametrize(
    ("raw_question", "expected"),
    [
        (" who is the largest ", "Who is the largest?"),
        ("what is machu picchu's year", "What is Machu Picchu's year?"),
        ("Where is machu picchu", "Where is machu picchu?"),
        ("what is `grep` in a/b.txt", "What is `grep` in a/b.txt?"),
        ('who is "it"', 'Who is "it"?'),
        ("iPhone maker", "iPhone maker?"),
        ('Who asked "why?"', 'Who asked "why?"'),
        ("Name it.", "Name it."),
        ("首都\uff1f", "首都\uff1f"),
    ],
)
def test_encode_question_adds_capitals_and_question_mark(builder, raw_question, expected):
    encoded = builder.encode_question(raw_question)
    assert decode_prompt(get_question_token_ids(encoded)) == expected


@given(st.text("abcXß é'\"(-?.1", max_size=20))
def test_normalize_question_preserves_text_and_is_idempotent(builder, raw_question):
    normalized = builder.normalize_question(raw_question)
    assert normalized.casefold().removesuffix("?") == raw_question.strip().casefold().removesuffix("?")
    assert builder.normalize_question(normalized) == normalized


def test_find_token_position_returns_last_token_of_substring(builder):
    position = builder.find_token_position("Where is Machu Picchu now?", "machu picchu")
    assert decode_prompt(builder.encode_question("Where is Machu Picchu now?").token_ids[: position + 1]).endswith(
        "is Machu Picchu"
    )
    assert builder.find_token_position("Where is it?", "Peru") is None


def test_builder_uses_plain_template_without_chat_template():
    builder = create_builder(None)
    assert decode_prompt(builder.encode_question("Why?").token_ids) == "<bos>Be brief.\n\nQ: Who?\nA: Me\n\nQ: Why?\nA:"


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + CHAT_TEMPLATE,
        CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
    ],
    ids=["rejected", "dropped"],
)
def test_builder_inlines_system_message_without_system_role(template):
    builder = create_builder(template)
    assert decode_prompt(builder.encode_question("Why?").token_ids).startswith(
        "<bos><|im_start|>user\nBe brief.\n\nWho?<|im_end|>"
    )


def test_encode_question_pins_template_date():
    builder = create_builder("{{ strftime_now('%Y-%m-%d') }}" + CHAT_TEMPLATE)
    assert date.today().isoformat() != PROMPT_CONFIG.date
    assert decode_prompt(builder.encode_question("Why?").token_ids).startswith(PROMPT_CONFIG.date)


def test_encode_question_rejects_prompt_over_limit(builder):
    token_count = len(builder.encode_question("Why?").token_ids)
    builder = create_builder(max_tokens=token_count)
    assert len(builder.encode_question("Why?").token_ids) == token_count
    for question in ("Why??", "Why?" * 1_000_000):
        with pytest.raises(PromptTooLongError, match=f"the limit is {token_count} tokens"):
            builder.encode_question(question)
