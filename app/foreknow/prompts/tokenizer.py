"""A thread-safe wrapper around a model's tokenizer and chat template."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import cast

from jinja2 import TemplateError
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from foreknow.core.messages import Message, Role
from foreknow.prompts.reasoning import get_answer_prefix, starts_with_reasoning

# For models without a chat template. It is part of their fingerprint, so any edit invalidates their probes.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ {'system': '', 'user': '\\n\\nQ: ', 'assistant': '\\nA: '}[message.role] + message.content }}"
    "{% endfor %}{{ '\\nA:' }}"
)
# Its tokenization is part of every model's fingerprint.
_SAMPLE_TEXT = "Who wrote  “Solaris” in 1961?\nStanisław Lem, 소설 🙂"
_CALIBRATION_TEXTS = (
    "Which river flows through Kraków?",
    "The Vistula",
    "when did apollo 11 land",
    "July 1969",
    _SAMPLE_TEXT,
)
_PROMPT_END_TOKEN_COUNT = 16  # enough for any reasoning tag, even as byte tokens
_COUNT_CHUNK_CHARACTERS = 4096


class _FairLock:
    """A lock that, unlike `threading.Lock`, the releasing thread can't reacquire ahead of a waiting thread."""

    def __init__(self) -> None:
        self._waiter_lock, self._lock = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._waiter_lock:
            self._lock.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()


class Tokenizer:
    """A checkpoint's tokenizer, with a plain question-and-answer template if it has no chat template.

    Attributes:
        max_token_length: The length of the longest vocabulary entry, in characters.
        effective_template: The template plus the text appended to close a reasoning block, for the fingerprint.
            Probes and answers that were computed with the block open are invalid with it closed.
    """

    def __init__(
        self, directory: Path, config: PreTrainedConfig | None = None, trust_remote_code: bool = False
    ) -> None:
        self._tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            directory, config=config, trust_remote_code=trust_remote_code
        )
        # Some checkpoints enable it. It deletes spaces before punctuation, so streamed text would change afterwards.
        self._tokenizer.clean_up_tokenization_spaces = False
        # Encoding mutates a tokenizer setting. Decoding doesn't read it, so streaming never waits for this lock.
        self._lock = _FairLock()
        self._vocabulary = self._tokenizer.get_vocab()
        self.max_token_length = max(map(len, self._vocabulary))
        special_tokens = {
            token_id: str(token) for token_id, token in self._tokenizer.added_tokens_decoder.items() if token.special
        }
        self.control_tokens = list(special_tokens.values())
        self.control_token_ids = frozenset(special_tokens)
        self.has_chat_template = self._tokenizer.chat_template is not None
        if self.has_chat_template:
            self._template = self._tokenizer.get_chat_template()
        else:
            adds_bos = self._tokenizer.encode("a")[0] == self._tokenizer.bos_token_id
            self._template = "{{ bos_token }}" + _PLAIN_TEMPLATE if adds_bos else _PLAIN_TEMPLATE
        self._default_prompt_end = ""
        with suppress(TemplateError):  # `PromptBuilder` reports template errors.
            default_token_ids = self._apply_template([Message("user", "a")], None)
            self._default_prompt_end = self._decode_prompt_end(default_token_ids)
        self.effective_template = self._template + get_answer_prefix(self._default_prompt_end, self._default_prompt_end)

    def get_fingerprint_data(self) -> object:
        """Return the vocabulary and a sample tokenization, as JSON-serializable data."""
        return sorted(self._vocabulary.items()), self.encode_sample_text()

    def encode_sample_text(self) -> list[int]:
        with self._lock:
            return list(self._tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=False))

    def encode_calibration_chat(self) -> list[int]:
        """Tokenize the short, varied chat on which quantization measures the activation ranges."""
        roles: Iterator[Role] = cycle(("user", "assistant"))
        messages = [Message(role, text) for role, text in zip(roles, _CALIBRATION_TEXTS, strict=False)]
        return self.encode_chat(messages, datetime(2025, 1, 1))

    def get_eos_token_ids(self) -> set[int]:
        """Return the tokens that end an answer. Without a chat template, that includes every token with a newline."""
        with self._lock:
            eos_token_ids = {self._tokenizer.eos_token_id} - {None}
            if not self.has_chat_template:
                eos_token_ids |= {
                    token_id for token_id in self._vocabulary.values() if "\n" in self._tokenizer.decode([token_id])
                }
        return eos_token_ids

    def encode_chat(self, messages: Sequence[Message], date: datetime | None) -> list[int]:
        """Tokenize a prompt whose next token starts the answer. The template sees `date`, or today's if it is None."""
        token_ids = self._apply_template(messages, date)
        if answer_prefix := get_answer_prefix(self._decode_prompt_end(token_ids), self._default_prompt_end):
            with self._lock:
                token_ids += self._tokenizer.encode(answer_prefix, add_special_tokens=False)
        return token_ids

    def encode_answer(self, text: str) -> list[int]:
        """Tokenize `text` as the continuation of a prompt. Special tokens in it are encoded as plain text."""
        continuation = text if self.has_chat_template else f" {text}"
        with self._lock:
            return list(
                self._tokenizer.encode(continuation, add_special_tokens=False, split_special_tokens=True, verbose=False)
            )

    def decode_tokens(self, token_ids: Sequence[int]) -> str:
        """Decode `token_ids`, omitting special tokens."""
        return cast(str, self._tokenizer.decode(list(token_ids), skip_special_tokens=True))

    def decode_answer(self, token_ids: Sequence[int]) -> str:
        """Decode and strip an answer, omitting special tokens. Without a chat template, keep only its first line."""
        text = self.decode_tokens(token_ids)
        return (text if self.has_chat_template else text.partition("\n")[0]).strip()

    def exceeds_token_count(self, text: str, token_count: int) -> bool:
        """Return whether `text` has more than about `token_count` tokens.

        It tokenizes in chunks, so it can stop early and holds the lock for only one chunk at a time.
        """
        for start in range(0, len(text), _COUNT_CHUNK_CHARACTERS):
            token_count -= len(self.encode_answer(text[start : start + _COUNT_CHUNK_CHARACTERS]))
            if token_count < 0:
                return True
        return False

    def starts_with_reasoning(self, output_token_ids: Sequence[int]) -> bool:
        return starts_with_reasoning(cast(str, self._tokenizer.decode(list(output_token_ids))))

    def is_common_word(self, word: str) -> bool:
        """Return whether lowercase `word` is a single token that is more frequent than its capitalized form.

        Token IDs stand in for frequency, because vocabularies are ordered from frequent to rare.
        """
        with self._lock:
            encodings = self._tokenizer([f" {word}", f" {word.capitalize()}"], add_special_tokens=False)
        lowercase_ids, capitalized_ids = encodings.input_ids
        return len(lowercase_ids) == 1 and (len(capitalized_ids) > 1 or lowercase_ids <= capitalized_ids)

    def _decode_prompt_end(self, token_ids: Sequence[int]) -> str:
        return cast(str, self._tokenizer.decode(list(token_ids[-_PROMPT_END_TOKEN_COUNT:])))

    def _apply_template(self, messages: Sequence[Message], date: datetime | None) -> list[int]:
        with self._lock:
            token_ids = self._tokenizer.apply_chat_template(
                [message.to_dict() for message in messages],
                chat_template=_pin_template_date(self._template, date) if date else self._template,
                add_generation_prompt=True,
                sanitize_control_tokens=True,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
                enable_thinking=False,
            )
        return cast(list[int], token_ids)


@cache
def _pin_template_date(template: str, date: datetime) -> str:
    """Make `strftime_now` in `template` format `date`. A macro shadows it, because functions can't be passed in."""
    if "strftime_now" not in template:
        return template
    values = {f"%{code}": date.strftime(f"%{code}") for code in "aAbBdFHIjmMpSTyY"} | {"%-d": str(date.day)}
    filters = "".join(f"|replace('{code}', '{value}')" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template
