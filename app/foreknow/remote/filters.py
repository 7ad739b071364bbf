"""Incremental filters on a completion's text. The output does not depend on how the text is split into chunks."""

from typing import Literal

_OPEN_TAG, _CLOSE_TAG = "<think>", "</think>"

# Whether a server's chat template opens the reasoning in the prompt, so that a completion has only the closing tag.
type ImplicitReasoning = Literal["yes", "no", "unknown"]


class ReasoningFilter:
    """Removes the reasoning that precedes an answer: `<think>...</think>`, or `...</think>`."""

    def __init__(self, implicit: ImplicitReasoning, is_streamed: bool, prompt: str) -> None:
        """Create a filter for one completion.

        Args:
            implicit: What is known about the server. Unless it is "no", text is buffered until a closing tag.
            is_streamed: Whether the caller streams. If not, buffering adds no latency, so it is always used.
            prompt: If it contains the closing tag and `implicit` is "no", a lone closing tag is answer text.
        """
        self._state: Literal["start", "explicit", "untagged", "separator", "answer"] = "start"
        self._is_implicit = implicit == "yes"
        self._should_buffer = implicit != "no" or not is_streamed
        self._tags_are_literal = implicit == "no" and _CLOSE_TAG in prompt
        self._buffer: list[str] = []
        self._tail = ""  # the end of the text so far, where a tag may have started
        self._has_output = False
        self.found_reasoning = self.found_implicit = False
        self.leaked_reasoning = False  # whether text already returned turned out to be reasoning

    def filter_text(self, text: str) -> str:
        """Return the part of the text so far that is confirmed to belong to the answer."""
        if self._state == "separator":
            text = text.lstrip()
            if text:
                self._state = "answer"
        if self._state in ("separator", "answer"):
            return text
        self._buffer.append(text)
        window = self._tail + text
        if self._state == "start":
            self._tail = window = window.lstrip()
            if _OPEN_TAG.startswith(window) and window != _OPEN_TAG:
                return ""
            self._state = "explicit" if window.startswith(_OPEN_TAG) else "untagged"
            self.found_reasoning |= self._state == "explicit"
        self._tail = window[-len(_CLOSE_TAG) :]
        text_before_tag, tag, text_after_tag = window.partition(_CLOSE_TAG)
        if (
            self._state == "untagged"
            and not self._is_implicit
            and (self._tags_are_literal or _OPEN_TAG in text_before_tag)
        ):
            self._state = "answer"  # The answer itself mentions the tags.
        elif tag:
            self.found_implicit, self.leaked_reasoning = self._state == "untagged", self._has_output
            self.found_reasoning = True
            self._buffer.clear()
            self._state = "separator"
            return self.filter_text(text_after_tag)
        elif self._state == "explicit" or self._should_buffer:
            return ""
        self._has_output = True
        return self._pop_buffer()

    def flush_text(self, is_complete: bool) -> str:
        """Return the buffered text at the end of the completion, unless it is unclosed reasoning."""
        is_reasoning = self._state == "explicit" or (self._is_implicit and not is_complete)
        return "" if is_reasoning else self._pop_buffer()

    def _pop_buffer(self) -> str:
        text, self._buffer = "".join(self._buffer), []
        return text
