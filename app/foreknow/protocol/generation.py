"""The options and the events of generating an answer, whether a local or a remote model generates it."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass

from foreknow.config import MIN_SAMPLING_TEMPERATURE
from foreknow.core.outputs import FinishReason
from foreknow.protocol.schemas import Claim, Usage


@dataclass(frozen=True)
class GenerationOptions:
    """OpenAI's chat parameters. The field names are sent to remote servers; None leaves a value to the server."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stream: bool = False
    store: bool | None = None
    safety_identifier: str | None = None

    @property
    def is_greedy(self) -> bool:
        return (self.temperature or 0) < MIN_SAMPLING_TEMPERATURE


@dataclass(frozen=True, slots=True)
class TextDelta:
    """The next part of an answer's text, and the claims that are now scored, which may be in earlier parts."""

    text: str
    claims: tuple[Claim, ...] = ()


@dataclass(frozen=True, slots=True)
class GenerationEnd:
    """The last event of an answer. `is_complete` is as in `CompletionOutput`."""

    finish_reason: FinishReason
    usage: Usage
    is_complete: bool = False


type AnswerStream = AsyncGenerator[TextDelta | GenerationEnd]
