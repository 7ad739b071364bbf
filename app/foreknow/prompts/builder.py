"""Builds the tokenized prompts of both training and serving, so that a probe sees identical inputs in each."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import takewhile

from jinja2 import TemplateError

from foreknow.core.messages import Message, Role, Turn, find_request_indices
from foreknow.core.prompt import EncodedPrompt, PromptConfig
from foreknow.errors import InvalidRequestError, ModelError, PromptTooLongError
from foreknow.prompts.normalization import normalize_question
from foreknow.prompts.tokenizer import Tokenizer

# Bundled `chat-scope` probes are trained with this value. A longer span would dilute the request in a pasted document.
_MAX_CHAT_SPAN_TOKENS = 64


class PromptBuilder:
    """Renders questions and chats with the model's chat template.

    A prompt over `max_tokens` raises `PromptTooLongError`. It is never truncated, which would change the activations
    that the probe reads.

    Attributes:
        tokenizer: The model's tokenizer.
        prefix_token_ids: The tokens that precede every question: the system message and the few-shot examples.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_config: PromptConfig, max_tokens: int) -> None:
        self.tokenizer = tokenizer
        self._config = prompt_config
        self._date = datetime.fromisoformat(prompt_config.date)
        self._max_tokens = max_tokens
        self._supports_system_role = self._preserves_system_messages("system", "user")
        self._must_merge_system_messages = self._supports_system_role and not (
            self._preserves_system_messages("system", "system", "user", "assistant", "system", "user")
            and self._preserves_system_messages("user", "assistant", "system", "user")
        )
        self.prefix_token_ids, self._template_suffix_length = self._find_template_affixes(())
        template_length = len(self.prefix_token_ids) + self._template_suffix_length
        if template_length >= max_tokens:
            raise PromptTooLongError(
                f"The prompt has {template_length} tokens without a question, and the limit is {max_tokens}"
            )

    def encode_question(self, question: str, history: Sequence[Turn] = ()) -> EncodedPrompt:
        """Normalize `question` and tokenize its prompt. `history` contains the conversation's earlier turns."""
        self._check_text_size(self.build_messages(question.strip(), history), "question")
        question = self.normalize_question(question)
        token_ids = self._tokenize_within_limit(self.build_messages(question, history), "question", self._date)
        context_token_ids = self._find_template_affixes(history)[0] if history else self.prefix_token_ids
        question_start = min(get_common_prefix_length(context_token_ids, token_ids), len(token_ids) - 1)
        question_end = max(question_start + 1, len(token_ids) - self._template_suffix_length)
        # The question's first characters can merge with the prefix's last token. The prompt then has no shared prefix.
        matched_length = min(question_start, get_common_prefix_length(self.prefix_token_ids, token_ids))
        shared_prefix = self.prefix_token_ids if matched_length == len(self.prefix_token_ids) else ()
        return EncodedPrompt(token_ids, shared_prefix, range(question_start, question_end))

    def encode_messages(self, messages: Sequence[Message]) -> EncodedPrompt:
        """Tokenize a caller's chat with the current date, and without the probe's system message and examples.

        The prompt's `question_span` covers the user messages after the last assistant message, or their last
        `_MAX_CHAT_SPAN_TOKENS` tokens.
        """
        messages = self.merge_system_messages(messages)
        try:
            token_ids = self._tokenize_within_limit(messages, "messages", None)
            return EncodedPrompt(token_ids, (), self._find_request_span(messages, token_ids))
        except ModelError as error:
            raise InvalidRequestError(f"messages: {error}", "messages") from None

    def encode_with_shared_prefix(self, messages: Sequence[Message]) -> EncodedPrompt:
        """As `encode_messages`, but with everything before the last message's text as the shared prefix.

        Shared prefixes are never evicted, so the earlier messages must not be a caller's.
        """
        prompt = self.encode_messages(messages)
        other_prompt = self.encode_messages([*messages[:-1], replace(messages[-1], content="\u00a7")])
        max_length = min(other_prompt.question_span.start, prompt.question_span.start)
        prefix_length = get_common_prefix_length(prompt.token_ids[:max_length], other_prompt.token_ids)
        return replace(prompt, prefix_token_ids=tuple(prompt.token_ids[:prefix_length]))

    def merge_system_messages(self, messages: Sequence[Message]) -> list[Message]:
        """Join all system messages into one leading message, if the template would drop or reject any of them."""
        system_texts = [message.content for message in messages if message.role == "system"]
        if not (self._must_merge_system_messages and system_texts):
            return list(messages)
        other_messages = [message for message in messages if message.role != "system"]
        return [Message("system", "\n\n".join(system_texts)), *other_messages]

    def build_messages(self, question: str, history: Sequence[Turn] = ()) -> list[Message]:
        """Build the chat: the system message, the few-shot examples, `history`, and `question` as given."""
        messages = [Message("system", self._config.system)] if self._config.system else []
        for turn in (*self._config.examples, *history):
            messages += [Message("user", turn.question), Message("assistant", turn.answer)]
        return [*messages, Message("user", question)]

    def normalize_question(self, question: str) -> str:
        """Return `question` as it appears in the prompt."""
        if self._config.as_statement:
            return normalize_question(question, self.tokenizer.is_common_word, ".")
        if self._config.as_question:
            return normalize_question(question, self.tokenizer.is_common_word, "?")
        return question.strip()

    def find_token_position(self, question: str, substring: str) -> int | None:
        """Return the position of the last token of `substring` in the prompt of `question`, or None if it is absent.

        The first case-insensitive match is used.
        """
        question = self.normalize_question(question)
        match = re.search(re.escape(substring), question, re.IGNORECASE)
        if not match:
            return None
        truncated_token_ids = self._tokenize_question(question[: match.end()], ())
        return get_common_prefix_length(truncated_token_ids, self._tokenize_question(question, ())) - 1

    def _tokenize_within_limit(
        self, messages: Sequence[Message], parameter_name: str, date: datetime | None
    ) -> list[int]:
        """Tokenize `messages`, or raise `PromptTooLongError` for `parameter_name`. The cheapest checks run first."""
        self._check_text_size(messages, parameter_name)
        text = "".join(message.content for message in messages)
        precheck_limit = 2 * self._max_tokens  # The margin allows for text that the template strips.
        if len(text) > precheck_limit and self.tokenizer.exceeds_token_count(text, precheck_limit):
            raise self._create_length_error(f"over {precheck_limit} tokens", parameter_name)
        token_ids = self._tokenize_messages(messages, date)
        if len(token_ids) > self._max_tokens:
            raise self._create_length_error(f"{len(token_ids)} tokens", parameter_name)
        return token_ids

    def _check_text_size(self, messages: Sequence[Message], parameter_name: str) -> None:
        """Reject text that can't fit under any tokenization, to avoid normalizing and tokenizing megabytes."""
        character_count = sum(len(message.content) for message in messages)
        if character_count > self._max_tokens * self.tokenizer.max_token_length or len(messages) > self._max_tokens:
            raise self._create_length_error(f"{character_count} characters in {len(messages)} messages", parameter_name)

    def _create_length_error(self, size_description: str, parameter_name: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"The prompt has {size_description}, and the limit is {self._max_tokens} tokens", parameter_name
        )

    def _find_template_affixes(self, history: Sequence[Turn]) -> tuple[tuple[int, ...], int]:
        """Return the tokens before the question and the token count after it, by comparing two questions' prompts."""
        first, second = self._tokenize_question("a", history), self._tokenize_question("Z", history)
        prefix_length = get_common_prefix_length(first, second)
        suffix_length = get_common_prefix_length(reversed(first), reversed(second))
        return tuple(first[:prefix_length]), suffix_length

    def _find_request_span(self, messages: Sequence[Message], token_ids: Sequence[int]) -> range:
        """Return the `question_span` of `token_ids`, by comparing them with the prompt of a different request."""
        end = max(1, len(token_ids) - self._template_suffix_length)
        start = end - 1
        if request_indices := find_request_indices(messages):
            index = request_indices[0]
            placeholder = Message("user", "a" if messages[index].content.lstrip().startswith("Z") else "Z")
            other_token_ids = self._tokenize_messages([*messages[:index], placeholder], None)
            start = min(start, get_common_prefix_length(other_token_ids, token_ids))
        return range(max(start, end - _MAX_CHAT_SPAN_TOKENS), end)

    def _tokenize_question(self, question: str, history: Sequence[Turn]) -> list[int]:
        return self._tokenize_messages(self.build_messages(question, history), self._date)

    def _tokenize_messages(self, messages: Sequence[Message], date: datetime | None) -> list[int]:
        if not self._supports_system_role:
            messages = _inline_system_messages(messages)
        try:
            return self.tokenizer.encode_chat(messages, date)
        except TemplateError as error:
            raise ModelError(f"The model's chat template rejects the prompt: {error}") from error

    def _preserves_system_messages(self, *roles: Role) -> bool:
        """Return whether the template renders every system message of a chat with these `roles`."""

        def encode_variant(changed_index: int | None) -> list[int]:
            messages = [Message(role, "Z" if index == changed_index else "a") for index, role in enumerate(roles)]
            return self.tokenizer.encode_chat(messages, self._date)

        try:
            original = encode_variant(None)
            return all(encode_variant(index) != original for index, role in enumerate(roles) if role == "system")
        except TemplateError:
            return False


def _inline_system_messages(messages: Sequence[Message]) -> list[Message]:
    """Prepend each system message's text to the next message, for templates without a system role."""
    inlined_messages = []
    system_text = ""
    for message in messages:
        if message.role == "system":
            system_text += f"{message.content}\n\n"
        else:
            inlined_messages.append(Message(message.role, system_text + message.content))
            system_text = ""
    return inlined_messages


def get_common_prefix_length(first: Iterable[int], second: Iterable[int]) -> int:
    # Counts the leading equal pairs without a Python-level loop.
    return sum(takewhile(bool, map(int.__eq__, first, second, strict=False)))
