"""Truncation of generated text at stop strings."""

from collections.abc import Collection


def truncate_at_stop(text: str, stop_strings: Collection[str]) -> str:
    """Return `text` up to the earliest occurrence of any of `stop_strings`."""
    return text[: min((index for stop in stop_strings if (index := text.find(stop)) >= 0), default=None)]


class StopStringFilter:
    """Applies `truncate_at_stop` to a stream. The output does not depend on how the text is split into chunks."""

    def __init__(self, stop_strings: Collection[str]) -> None:
        self._stop_strings = stop_strings
        self._holdback_length = max(map(len, stop_strings), default=1) - 1
        self._pending_text = ""
        self.is_stopped = False

    @property
    def has_match(self) -> bool:
        """Whether a stop string has occurred. Until `is_stopped`, a longer one that starts earlier may still follow."""
        return self.is_stopped or any(stop in self._pending_text for stop in self._stop_strings)

    def filter_text(self, text: str, is_last: bool = False) -> str:
        """Add `text`, and return the new output. Unless `is_last`, a suffix that may start a stop string is held."""
        if self.is_stopped:
            return ""
        text = self._pending_text + text
        output_length = len(text) if is_last else max(len(text) - self._holdback_length, 0)
        truncated_text = truncate_at_stop(text, self._stop_strings)
        self.is_stopped = len(truncated_text) < output_length
        self._pending_text = text[output_length:]
        return truncated_text[:output_length]
