"""The route on which a stronger remote model answers."""

from contextlib import aclosing

from foreknow.errors import InvalidRequestError, RemoteError
from foreknow.protocol.generation import AnswerStream, GenerationEnd, TextDelta
from foreknow.protocol.schemas import Attempt
from foreknow.remote.chat import RemoteChatModel
from foreknow.service.routing.context import RouteAnswer, RoutingContext


class EscalationRoute:
    """Returns the reply of the `fallback` model. It waits for the first word, until which it can still abstain."""

    def __init__(self, fallback: RemoteChatModel) -> None:
        self._fallback = fallback

    async def find_answer(self, context: RoutingContext) -> RouteAnswer | None:
        if context.state.on_unsure == "abstain":
            return None
        # `generate_answer` enforces the timeout, since only it sees the reasoning that counts as progress.
        stream = self._fallback.generate_answer(context.state.reply_request.messages, context.state.options)
        await context.exit_stack.enter_async_context(aclosing(stream))
        try:
            first_text = await self._read_first_text(stream)
        except (RemoteError, InvalidRequestError) as error:
            context.record_failure("escalate", str(error))
            return None
        context.attempts.append(Attempt(route="escalate", outcome="answered"))
        return RouteAnswer("escalated", _prepend_text(first_text, stream))

    async def _read_first_text(self, stream: AnswerStream) -> str:
        """Return the text of `stream` up to its first delta that isn't blank, or raise `RemoteError` at its end."""
        text = ""
        while not text.strip():
            event = await anext(stream)
            if isinstance(event, GenerationEnd):
                is_truncated = event.finish_reason == "length"
                cause = "reached max_tokens before its answer" if is_truncated else "sent an empty answer"
                raise self._fallback.endpoint.build_error(cause)
            text += event.text
        return text


async def _prepend_text(text: str, stream: AnswerStream) -> AnswerStream:
    yield TextDelta(text)
    async for event in stream:
        yield event
