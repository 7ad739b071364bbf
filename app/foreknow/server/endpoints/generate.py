"""`POST /generate`: gated generation, as one JSON response or as server-sent events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, Request, Response
from fastapi.sse import format_sse_event
from pydantic_core import to_json

from foreknow.protocol.generation import TextDelta
from foreknow.protocol.schemas import GenerateRequest, GenerateResult
from foreknow.server.middleware.disconnect import EventStreamResponse
from foreknow.server.openapi import build_openapi_options
from foreknow.server.state import get_server_state
from foreknow.service.events import DecisionEvent, EventStream, ResultEvent

router = APIRouter()


@router.post(
    "/generate", response_model=GenerateResult, **build_openapi_options(GenerateRequest, supports_streaming=True)
)
async def generate(request: Request) -> GenerateResult | Response:
    """Generate an answer if the score meets the threshold. Otherwise look the answer up, escalate or abstain."""
    inference = get_server_state(request).inference
    body = await inference.parse_body(request, GenerateRequest)
    events = await inference.start_generation(request, body)
    if body.stream:
        return EventStreamResponse(_encode_events(events), inference.timeout)
    return await inference.wait_for_result(request, events)


async def _encode_events(events: EventStream) -> AsyncGenerator[bytes]:
    """Encode each event as a server-sent event named `decision`, `text` or `result`."""
    async with aclosing(events):
        async for event in events:
            match event:
                case DecisionEvent(decision):
                    event_name, data = "decision", to_json(decision)
                case TextDelta(""):  # It has only claims, which the result repeats.
                    continue
                case TextDelta(text):
                    event_name, data = "text", to_json({"text": text})
                case ResultEvent(result):
                    event_name, data = "result", to_json(result)
            yield format_sse_event(data_str=data.decode(), event=event_name)
