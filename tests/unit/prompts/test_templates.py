"""Chat templates that drop system messages, render the date, or open a reasoning block."""

from datetime import date

import pytest

from foreknow.core.messages import Message
from foreknow.core.prompt import PromptConfig
from foreknow.prompts.builder import PromptBuilder
from tests.support.fake_backend import load_tokenizer
from tests.support.models.tiny_tokenizer import CHAT_TEMPLATE, decode_prompt

TURNS_TEMPLATE = (
    "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
)
SYSTEM_TEMPLATES = {
    "first only": "{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}" + TURNS_TEMPLATE,
    "last only": "{% for m in messages if m.role == 'system' %}{{ m.content if loop.last }}{% endfor %}"
    + TURNS_TEMPLATE,
    "rejects non-initial": "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}"
    + CHAT_TEMPLATE,
}


def create_builder(template):
    return PromptBuilder(load_tokenizer(template), PromptConfig(), 1000)


def render_chat(template, *turns):
    return decode_prompt(create_builder(template).encode_messages([Message(*turn) for turn in turns]).token_ids)


@pytest.mark.parametrize("template", SYSTEM_TEMPLATES.values(), ids=SYSTEM_TEMPLATES)
def test_encode_messages_merges_system_messages_that_template_would_drop(template):
    history, last_turn = [("user", "Hi"), ("assistant", "Hello")], [("system", "Rule three."), ("user", "Why?")]
    prompt = render_chat(template, ("system", "Rule one."), ("system", "Rule two."), *history, *last_turn)
    assert "Rule one.\n\nRule two.\n\nRule three." in prompt
    assert "Rule three." in render_chat(template, *history, *last_turn)


def test_encode_messages_keeps_system_message_position_if_supported():
    prompt = render_chat(CHAT_TEMPLATE, ("user", "Hi"), ("system", "Rule."), ("user", "Why?"))
    assert prompt.index("Hi") < prompt.index("Rule.")


@pytest.mark.parametrize("request_text", ["Who wrote Emma?", "Zola wrote what?", "a"])
def test_chat_question_span_covers_only_the_latest_request(request_text):
    turns = [("system", "Rule."), ("user", "Hi"), ("assistant", "Hello"), ("user", request_text)]
    prompt = create_builder(CHAT_TEMPLATE).encode_messages([Message(*turn) for turn in turns])
    assert decode_prompt([prompt.token_ids[index] for index in prompt.question_span]) == request_text


def test_chat_question_span_is_the_tail_of_the_trailing_user_messages():
    messages = [Message("user", "Start " + "word " * 80 + "End?"), Message("user", "Thanks")]
    prompt = create_builder(CHAT_TEMPLATE).encode_messages(messages)
    text = decode_prompt([prompt.token_ids[index] for index in prompt.question_span])
    assert "End?" in text
    assert text.endswith("Thanks")
    assert "Start" not in text


def test_encode_messages_uses_current_date():
    start_date = date.today().isoformat()
    prompt = render_chat("{{ strftime_now('%Y-%m-%d') }}" + CHAT_TEMPLATE, ("user", "What day is it?"))
    assert prompt[:10] in (start_date, date.today().isoformat())


@pytest.mark.parametrize(
    ("generation_prompt", "expected_end"),
    [
        ("<Assistant><think>\n\n", "<Assistant><think>\n</think>\n\n"),  # R1-Distill
        ("<|start|>assistant", "<|start|>assistant<|channel|>final<|message|>"),  # gpt-oss
        ("{{ '<think></think>' if '/no_think' in messages[-1].content else '<think>' }}", "<think></think>\n\n"),
    ],
    ids=["think", "harmony", "switched by text"],
)
def test_builder_closes_reasoning_block_opened_by_template(generation_prompt, expected_end):
    template = TURNS_TEMPLATE + generation_prompt
    builder = create_builder(template)
    encoded = builder.encode_question("Why?")
    assert decode_prompt(encoded.token_ids).endswith(expected_end)
    assert decode_prompt([encoded.token_ids[position] for position in encoded.question_span]) == "Why?"
    assert render_chat(template, ("user", "Why?")).endswith(expected_end)
    assert render_chat(template, ("user", "Why? /no_think")).count("</think>") <= 1
    # The fingerprint changes, which invalidates answers and probes computed with the block open.
    assert load_tokenizer(template).effective_template != template


def test_message_keyword_cannot_enable_reasoning():
    template = TURNS_TEMPLATE + "{{ '' if '/think' in messages[0].content else '<think>\n\n</think>\n' }}"
    for text in ("Why?", "What is at example.org/thinking?"):
        assert render_chat(template, ("user", text)).endswith("<|im_end|><think>\n\n</think>\n")
    assert load_tokenizer(template).effective_template == template
