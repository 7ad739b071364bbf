"""Converts the gate's results and stream events to OpenAI's chat completion format."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from fastapi.sse import format_sse_event
from pydantic import BaseModel, Field
from pydantic_core import to_json

from foreknow.protocol import schemas
from foreknow.protocol.feedback import CHAT_COMPLETION_ID_PREFIX
from foreknow.protocol.generation import TextDelta
from foreknow.protocol.schemas import ClaimReport, GenerateResult, Usage
from foreknow.service.events import DecisionEvent, EventStream, ResultEvent, get_reply_text


class Decision(ClaimReport, schemas.Decision):
    """The routing decision, with the claims of the reply."""


class ChatUsage(Usage):
    total_tokens: int


class AssistantMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str
    refusal: None = None


class Choice(BaseModel):
    index: int = 0
    message: AssistantMessage
    finish_reason: Literal["stop", "length"]
    logprobs: None = None


class _CompletionMetadata(BaseModel):
    id: str = ""
    created: int = Field(default_factory=lambda: int(time.time()))
    model: str


class ChatCompletion(_CompletionMetadata):
    object: Literal["chat.completion"] = "chat.completion"
    choices: list[Choice]
    usage: ChatUsage
    foreknow: Decision


def build_chat_completion(result: GenerateResult) -> ChatCompletion:
    """Convert `result` to a non-streaming response. The content of an abstention is `ABSTENTION_MESSAGE`."""
    message = AssistantMessage(content=get_reply_text(result))
    return ChatCompletion(
        id=CHAT_COMPLETION_ID_PREFIX + result.id,
        model=result.model,
        choices=[Choice(message=message, finish_reason=result.finish_reason or "stop")],
        usage=_build_usage(result),
        foreknow=Decision(**dict(result)),
    )


async def stream_chat_chunks(events: EventStream, model_name: str, include_usage: bool) -> AsyncGenerator[bytes]:
    """Encode `events` as `chat.completion.chunk` server-sent events, followed by `[DONE]`.

    The first chunk carries the decision in its `foreknow` field, and the last one repeats it with the claims. With
    `include_usage`, a further chunk has no choices and carries the token counts, and every other has `"usage": null`.
    """
    common_fields = _CompletionMetadata(model=model_name).model_dump() | {"object": "chat.completion.chunk"}
    if include_usage:
        common_fields["usage"] = None

    def encode_chunk(delta: dict[str, str] | None, finish_reason: str | None = None, **extra_fields: Any) -> bytes:
        choices = []
        if delta is not None:
            choices.append({"index": 0, "delta": delta, "finish_reason": finish_reason, "logprobs": None})
        return format_sse_event(data_str=to_json(common_fields | {"choices": choices} | extra_fields).decode())

    async with aclosing(events):
        async for event in events:
            match event:
                case DecisionEvent(decision):
                    common_fields["id"] = CHAT_COMPLETION_ID_PREFIX + decision.id
                    yield encode_chunk({"role": "assistant", "content": ""}, foreknow=decision)
                case TextDelta(text, ()):
                    yield encode_chunk({"content": text})
                case TextDelta(text, claims):
                    yield encode_chunk({"content": text}, foreknow_claims=claims)
                case ResultEvent(result):
                    if result.answer is None:
                        yield encode_chunk({"content": get_reply_text(result)})
                    checked_decision = Decision(**dict(result))
                    yield encode_chunk({}, result.finish_reason or "stop", foreknow=checked_decision)
                    if include_usage:
                        yield encode_chunk(None, usage=_build_usage(result), foreknow=checked_decision)
    yield format_sse_event(data_str="[DONE]")


def _build_usage(result: GenerateResult) -> ChatUsage:
    usage = result.usage
    return ChatUsage(**dict(usage), total_tokens=usage.prompt_tokens + usage.completion_tokens)
