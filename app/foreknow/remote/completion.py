"""Parses a chat completion from a JSON body or an event stream, with a size limit and an idle timeout."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from typing import Any, Literal

from httpx2 import EventSource, Response, ServerSentEvent
from pydantic import AliasChoices, AliasPath, BaseModel, Field

from foreknow.errors import RemoteError
from foreknow.protocol.schemas import Usage
from foreknow.remote.endpoint import MAX_RESPONSE_BYTES, Endpoint
from foreknow.remote.errors import RemoteTimeoutError

# Each token of a stream comes with a few hundred bytes of JSON, so the stream may be larger than its text.
_MAX_STREAM_BYTES = 4 * MAX_RESPONSE_BYTES
_DRAIN_TIMEOUT = 0.05  # seconds
_ANSWER_PART_TYPES = ("text", "output_text")
_FINISH_REASONS: dict[str, Literal["stop", "length"]] = {
    **dict.fromkeys(("stop", "stop_sequence", "eos", "eos_token", "end", "end_turn", "complete", "completed"), "stop"),
    **dict.fromkeys(("length", "model_length", "max_tokens"), "length"),
}


def _build_message_alias(*names: str) -> AliasChoices:
    """Match `names` in the first choice's `message` (non-streaming) or `delta` (streaming)."""
    return AliasChoices(*(AliasPath("choices", 0, key, name) for key in ("message", "delta") for name in names))


class _ContentPart(BaseModel):
    type: str = "text"
    text: str | None = None
    thinking: str | list[_ContentPart] | None = None

    def get_all_text(self) -> str:
        thinking = self.thinking or ""
        if not isinstance(thinking, str):
            thinking = "".join(part.get_all_text() for part in thinking)
        return (self.text or "") + thinking


class Completion(BaseModel):
    """A complete chat completion, or one chunk of a streamed one."""

    content: str | list[_ContentPart] | None = Field(None, validation_alias=_build_message_alias("content"))
    reasoning: Any = Field(None, validation_alias=_build_message_alias("reasoning"))
    reasoning_content: Any = Field(None, validation_alias=_build_message_alias("reasoning_content"))
    raw_finish_reason: str | None = Field(None, validation_alias=AliasPath("choices", 0, "finish_reason"))
    usage: Usage | None = None
    error: Any = None
    object: Any = None

    @property
    def text(self) -> str:
        """The content without its reasoning parts. It may still contain `<think>` tags."""
        if isinstance(self.content, list):
            return "".join(part.text or "" for part in self.content if part.type in _ANSWER_PART_TYPES)
        return self.content or ""

    @property
    def finish_reason(self) -> Literal["stop", "length"] | None:
        """The provider's finish reason in OpenAI's terms, or None if it is absent or not a normal end."""
        return _FINISH_REASONS.get((self.raw_finish_reason or "").lower())

    @property
    def reasoning_text(self) -> str:
        """The reasoning that the server separated from the answer."""
        parts = self.content if isinstance(self.content, list) else []
        texts = [part.get_all_text() for part in parts if part.type not in _ANSWER_PART_TYPES]
        return "".join(text for text in (self.reasoning, self.reasoning_content, *texts) if isinstance(text, str))

    @property
    def has_progress(self) -> bool:
        """Whether the chunk has answer or reasoning text, unlike a keep-alive."""
        return bool(self.text.strip() or self.reasoning_text.strip())


async def read_completion(endpoint: Endpoint, response: Response, deadline: float) -> AsyncGenerator[Completion]:
    """Yield the chunks of a successful completion, or raise `RemoteError`. A chunk with text resets `deadline`."""
    if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
        async with endpoint.enforce_deadline(deadline):
            completion = _validate_chunk(endpoint, await endpoint.read_json(Completion, response))
        if completion.content is None and completion.finish_reason != "length":
            raise endpoint.build_error("sent no answer")
        yield completion
        return
    # An event stream is always UTF-8, and may start with a byte order mark.
    limited_response = Response(
        response.status_code,
        headers={"content-type": "text/event-stream; charset=utf-8-sig"},
        content=endpoint.iterate_body(response, _MAX_STREAM_BYTES),
        request=response.request,
    )
    events = aiter(EventSource(limited_response, MAX_RESPONSE_BYTES))
    is_finished = False
    text_byte_count = 0
    while True:
        try:
            async with endpoint.enforce_deadline(deadline):
                event = await anext(events, None)
        except RemoteTimeoutError:
            if not is_finished:
                raise
            return
        if event is None:
            if not is_finished:
                raise endpoint.build_error("closed the stream before the answer was complete")
            return
        if event.event == "error":
            raise endpoint.build_error("reported an error")
        if event.data.strip() == "[DONE]":
            await _drain_events(endpoint, events)
            return
        if not event.data.strip() or event.event == "ping":
            continue
        chunk = _validate_chunk(endpoint, endpoint.parse_json(Completion, event.data))
        text_byte_count += len(chunk.text.encode())
        if text_byte_count > MAX_RESPONSE_BYTES:
            raise endpoint.build_error(f"sent more than {MAX_RESPONSE_BYTES} bytes of text")
        is_finished = is_finished or chunk.finish_reason is not None
        yield chunk
        if chunk.has_progress:  # Reset after the yield, so that a slow consumer does not cause a timeout.
            deadline = endpoint.compute_deadline()


def _validate_chunk(endpoint: Endpoint, chunk: Completion) -> Completion:
    """Return `chunk`, or raise `RemoteError` if it reports an error or an abnormal finish reason."""
    if chunk.error or chunk.object == "error":
        raise endpoint.build_error("reported an error")
    if chunk.raw_finish_reason == "content_filter":
        raise endpoint.build_error("withheld its answer (finish_reason: content_filter)")
    if chunk.raw_finish_reason and not chunk.finish_reason:
        # Callers see this message, so it never quotes arbitrary text from the server.
        reason = chunk.raw_finish_reason if chunk.raw_finish_reason in ("abort", "error", "tool_calls") else "?"
        raise endpoint.build_error(f"did not finish its answer (finish_reason: {reason})")
    return chunk


async def _drain_events(endpoint: Endpoint, events: AsyncIterator[ServerSentEvent]) -> None:
    """Read to the end of the body if it ends promptly, so that the connection can be reused."""
    with suppress(RemoteError):
        async with endpoint.enforce_deadline(asyncio.get_running_loop().time() + _DRAIN_TIMEOUT):
            async for _ in events:
                pass
