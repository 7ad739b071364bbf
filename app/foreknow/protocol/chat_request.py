"""The OpenAI chat completions request. An unsupported parameter is rejected, unless its value is a no-op."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from foreknow.core.messages import Message
from foreknow.errors import InvalidRequestError
from foreknow.protocol.schemas import AnswerOptions, BaseRequest

# pydantic rejects unpaired surrogates only in a constrained string, so the constraint is nominal.
UnicodeText = Annotated[str, Field(max_length=2**31)]

# Each unsupported parameter, with the values that have no effect and are therefore accepted.
_NO_OP_VALUES: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "reasoning_effort": ("none",),
    "service_tier": ("auto", "default"),
    # Fields of an assistant message that a client copies from an earlier response:
    "tool_calls": ([],),
    "annotations": ([],),
}


class _OpenAIRequestModel(BaseRequest):
    """The base class of the request and its nested objects. It drops null and no-op fields before validation."""

    @model_validator(mode="before")
    @classmethod
    def _drop_no_op_fields(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for name, value in values.items():
            if name in _NO_OP_VALUES and value is not None and value not in _NO_OP_VALUES[name]:
                raise InvalidRequestError(f"{name}: this value is not supported; omit the parameter", name)
        return {name: value for name, value in values.items() if name not in _NO_OP_VALUES and value is not None}


class TextPart(_OpenAIRequestModel):
    """A text part of a message's content."""

    type: Literal["text"]
    text: UnicodeText


def _normalize_content(content: object) -> object:
    """Convert string content to a list of one text part, and reject parts of other types."""
    if isinstance(content, list) and any(isinstance(part, dict) and part.get("type") != "text" for part in content):
        raise InvalidRequestError("messages: only text parts are supported", "messages")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatMessage(_OpenAIRequestModel):
    """One message of the conversation."""

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[TextPart],
        Field(fail_fast=True),
        BeforeValidator(_normalize_content, json_schema_input_type=str | list[TextPart]),
    ]
    name: UnicodeText | None = None

    def to_message(self) -> Message:
        """Convert to a `Message`: the parts are joined, and `developer` becomes `system`."""
        text = "\n".join(part.text for part in self.content)
        return Message("system" if self.role == "developer" else self.role, text)


class StreamOptions(_OpenAIRequestModel):
    """Options for a streamed response."""

    include_usage: bool = Field(default=False, description="Whether to send a final chunk with the token counts.")
    include_obfuscation: Literal[False] = False


_StopStrings = list[Annotated[str, Field(min_length=1, max_length=1000)]]


def _normalize_stop(stop: object) -> object:
    return [stop] if isinstance(stop, str) else stop


class ChatRequest(AnswerOptions, _OpenAIRequestModel):
    """An OpenAI chat completions request, extended with foreknow's gating fields."""

    messages: list[ChatMessage] = Field(
        min_length=1,
        fail_fast=True,
        description="The conversation. The last message must have the role `user`.",
        examples=[[{"role": "user", "content": "What is the capital of France?"}]],
    )
    model: UnicodeText | None = Field(
        default=None, description="Ignored: the server has one model, which serves any name."
    )
    max_completion_tokens: int | None = Field(default=None, ge=1, description="An alias of `max_tokens`.")
    top_p: float | None = Field(default=None, ge=0, le=1, description="The probability mass for nucleus sampling.")
    stop: Annotated[
        _StopStrings,
        Field(max_length=4),
        BeforeValidator(_normalize_stop, json_schema_input_type=str | _StopStrings),
    ] = Field(default_factory=list, description="Up to four strings at which generation stops.")
    stream_options: StreamOptions = StreamOptions()
    prompt_cache_key: UnicodeText | None = Field(
        default=None, description="Requests with the same key share a prefix cache."
    )
    # Forwarded to the fallback or upstream server, if one generates the response.
    store: Literal[False] | None = None
    safety_identifier: UnicodeText | None = None
    # Accepted for compatibility. They don't affect the response.
    user: UnicodeText | None = None
    metadata: dict[str, str] | None = None

    @model_validator(mode="after")
    def _validate_last_message(self) -> Self:
        last_message = self.messages[-1].to_message()
        if last_message.role != "user" or not last_message.content.strip():
            raise InvalidRequestError(
                "messages: the last message must have the role `user` and must not be blank", "messages"
            )
        return self

    @model_validator(mode="after")
    def _validate_token_limits(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise InvalidRequestError(
                "max_tokens: differs from `max_completion_tokens`; set only one of them", "max_tokens"
            )
        return self
