"""The configuration of a probe's prompt, a tokenized prompt, and the fingerprint of the model that reads it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel, Field

from foreknow.core.features import TokenPosition
from foreknow.core.messages import Turn


class PromptConfig(BaseModel, frozen=True):
    """The text around a question. Each probe stores its own, so a changed default affects no existing probe.

    A hash of the serialized fields validates `answers.jsonl`: renaming or adding one invalidates stored answers.
    """

    system: str = "Answer with only the answer, in as few words as possible."
    examples: tuple[Turn, ...] = (
        Turn("What is the largest planet in the Solar System?", "Jupiter"),
        Turn("Who painted The Night Watch?", "Rembrandt van Rijn"),
        Turn("In what year did the Berlin Wall fall?", "1989"),
        Turn("Which country is Machu Picchu in?", "Peru"),
    )
    # Some chat templates print the current date, which would change every score daily.
    date: str = "2025-01-01"
    # Normalize the capitalization, and end the text with a question mark.
    as_question: bool = True
    # Likewise, with a period. Serialized only when set, which keeps it out of the hash of every question prompt.
    as_statement: bool = Field(default=False, exclude_if=lambda value: not value)


class ModelFingerprint(BaseModel, frozen=True):
    """Hashes of the parts of a checkpoint that determine its activations. The field names are stored."""

    weights: str
    tokenizer: str
    chat_template: str


@dataclass(frozen=True)
class EncodedPrompt:
    """A tokenized prompt.

    Attributes:
        token_ids: The whole prompt.
        prefix_token_ids: The leading tokens that all prompts of one `PromptConfig` share; computed only once.
        question_span: The indices of the question's tokens in `token_ids`.
        extra_positions: The index in `token_ids` of each further token position to read.
    """

    token_ids: Sequence[int]
    prefix_token_ids: tuple[int, ...]
    question_span: range
    extra_positions: Mapping[TokenPosition, int] = field(default_factory=dict)

    @property
    def suffix_length(self) -> int:
        """The number of tokens after the shared prefix."""
        return len(self.token_ids) - len(self.prefix_token_ids)

    def get_span(self, position: TokenPosition) -> range:
        """Return the token indices whose hidden states are averaged for `position`.

        Raises:
            KeyError: `position` is not a standard position and is missing from `extra_positions`.
        """
        if position == "question_mean":
            return self.question_span
        indices: dict[str, int] = {"question_end": self.question_span.stop - 1, "prompt_end": len(self.token_ids) - 1}
        index = self.extra_positions[position] if position in self.extra_positions else indices[position]
        return range(index, index + 1)

    def get_relative_spans(self, start: int, positions: Sequence[TokenPosition]) -> list[range]:
        """Return the span of each of `positions`, relative to the token index `start`."""
        return [range(span.start - start, span.stop - start) for span in map(self.get_span, positions)]
