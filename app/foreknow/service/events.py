"""The events of answering one request: a `DecisionEvent`, any number of `TextDelta`s, and a `ResultEvent`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from foreknow.config import ABSTENTION_MESSAGE
from foreknow.protocol.generation import TextDelta
from foreknow.protocol.schemas import Decision, GenerateResult


@dataclass(frozen=True, slots=True)
class DecisionEvent:
    """The route is chosen, and no text has been sent yet."""

    decision: Decision


@dataclass(frozen=True, slots=True)
class ResultEvent:
    """The request has ended. `result` repeats the decision, and holds the whole answer."""

    result: GenerateResult


type ServiceEvent = DecisionEvent | TextDelta | ResultEvent
type EventStream = AsyncGenerator[ServiceEvent]


def get_reply_text(result: GenerateResult) -> str:
    """Return the text to show to a person: the answer, or the abstention message."""
    return ABSTENTION_MESSAGE if result.answer is None else result.answer


async def collect_result(events: EventStream) -> GenerateResult:
    """Consume `events`, and return the result."""
    async with aclosing(events):
        return [event.result async for event in events if isinstance(event, ResultEvent)][-1]
