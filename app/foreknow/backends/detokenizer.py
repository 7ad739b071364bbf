"""Incremental conversion of generated tokens to text."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from foreknow.text.stop_strings import StopStringFilter

if TYPE_CHECKING:
    from foreknow.prompts.tokenizer import Tokenizer

_REPLACEMENT_CHARACTER = "\ufffd"


class IncrementalDetokenizer:
    """Yields the text of one completion as its tokens arrive, at a cost per token that doesn't grow with its length.

    The parts add up to `Tokenizer.decode_answer` of all tokens, cut at the first stop string. So an incomplete UTF-8
    character, trailing whitespace and a possible start of a stop string are held back.

    `tokenizers.DecodeStream` does the same only for tokenizers with a Rust backend, and a checkpoint may bring any.

    Attributes:
        text_length: The length of the text so far, including what is held back.
    """

    def __init__(self, tokenizer: Tokenizer, stop_strings: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._stop_filter = StopStringFilter(stop_strings)
        # A token's text can depend on the preceding token, so the last decoded tokens are kept as context.
        self._context_ids: list[int] = []
        self._pending_ids: list[int] = []
        self._trailing_whitespace = ""
        self.text_length = 0

    @property
    def has_stop_string(self) -> bool:
        """Whether the text so far contains a stop string."""
        return self._stop_filter.has_match

    def add_token(self, token_id: int) -> str:
        """Return the text that `token_id` makes final, which may be empty."""
        new_text = self._decode_pending(token_id)
        if not self.text_length:
            new_text = new_text.lstrip()
        self.text_length += len(new_text)
        text = self._trailing_whitespace + new_text
        stripped_text = text.rstrip()
        self._trailing_whitespace = text[len(stripped_text) :]
        return self._stop_filter.filter_text(stripped_text)

    def _decode_pending(self, token_id: int) -> str:
        """Return the text of the pending tokens and `token_id`, or "" while it ends in an incomplete character."""
        self._pending_ids.append(token_id)
        context_length = len(self._tokenizer.decode_tokens(self._context_ids))
        text = self._tokenizer.decode_tokens(self._context_ids + self._pending_ids)[context_length:]
        if not text or text.endswith(_REPLACEMENT_CHARACTER):
            return ""
        self._context_ids, self._pending_ids = self._pending_ids, []
        return text
