"""`POST /v1/chat/completions`: OpenAI-compatible chat completions."""

from fastapi import APIRouter, Request, Response

from foreknow.protocol.chat_request import ChatRequest
from foreknow.server.endpoints.openai_api.chat_responses import (
    ChatCompletion,
    build_chat_completion,
    stream_chat_chunks,
)
from foreknow.server.middleware.disconnect import EventStreamResponse
from foreknow.server.openapi import build_openapi_options
from foreknow.server.state import get_server_state

router = APIRouter()


@router.post(
    "/v1/chat/completions", response_model=ChatCompletion, **build_openapi_options(ChatRequest, supports_streaming=True)
)
async def chat(request: Request) -> ChatCompletion | Response:
    """Create a gated chat completion in OpenAI's format. The `foreknow` field contains the gate's decision."""
    state = get_server_state(request)
    body = await state.inference.parse_body(request, ChatRequest)
    events = await state.inference.start_chat(request, body)
    if body.stream:
        chunks = stream_chat_chunks(events, state.service.model_name, body.stream_options.include_usage)
        return EventStreamResponse(chunks, state.inference.timeout)
    return build_chat_completion(await state.inference.wait_for_result(request, events))
