"""Chat messages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

type Role = Literal["system", "user", "assistant"]


@dataclass(frozen=True, slots=True)
class Message:
    """One message of a chat."""

    role: Role
    content: str

    def to_dict(self) -> dict[str, str]:
        """Convert to the form that chat templates and OpenAI's API take."""
        return {"role": self.role, "content": self.content}


class Turn(NamedTuple):
    """A user message and the reply to it. The field names are stored in decision logs."""

    question: str
    answer: str


def find_request_indices(messages: Sequence[Message]) -> list[int]:
    """Return the indices of the user messages after the last assistant message, which form the current request."""
    start = max((index + 1 for index, message in enumerate(messages) if message.role == "assistant"), default=0)
    return [index for index in range(start, len(messages)) if messages[index].role == "user"]
