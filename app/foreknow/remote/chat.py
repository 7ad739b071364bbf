"""A client for models served through the OpenAI chat completions API."""

import re
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from typing import Any, ClassVar

from httpx2 import URL, Response
from pydantic import BaseModel

from foreknow.core.messages import Message
from foreknow.errors import InvalidRequestError, RemoteError
from foreknow.protocol.generation import AnswerStream, GenerationEnd, GenerationOptions, TextDelta
from foreknow.protocol.schemas import Usage
from foreknow.remote.completion import Completion, read_completion
from foreknow.remote.endpoint import Endpoint
from foreknow.remote.errors import RemoteStatusError
from foreknow.remote.filters import ImplicitReasoning, ReasoningFilter
from foreknow.remote.parameters import ParameterAdapter, RequestBody
from foreknow.text.stop_strings import StopStringFilter

_CONTROL_TOKEN_PATTERN = re.compile(r"<\|[^\s<>|]{1,40}\|>|<(?:start|end)_of_turn>")  # the syntax of most models
_TEST_MESSAGE = Message("user", "Reply with the word OK.")
_TEST_MAX_TOKENS = 256  # enough for short reasoning to reach its closing tag


class _ModelEntry(BaseModel):
    id: str


class ModelList(BaseModel):
    """The response of `GET /models`."""

    data: list[_ModelEntry]


def build_api_url(base_url: URL, path: str) -> URL:
    """Return the URL of `path`. `base_url` may be a bare host, the API root, or the `/chat/completions` URL."""
    api_root = base_url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return base_url.copy_with(path=api_root + path)


class RemoteChatModel:
    """One model on an OpenAI-compatible server. It adapts to unsupported parameters and strips reasoning."""

    # Subclasses override these arguments of `ParameterAdapter`.
    protected_parameters: ClassVar[tuple[str, ...]] = ()
    drop_invalid_values: ClassVar[bool] = True

    def __init__(
        self, endpoint: Endpoint, model_name: str | None, default_parameters: Mapping[str, Any] | None = None
    ) -> None:
        """Create the client without sending a request.

        Args:
            endpoint: The server.
            model_name: None selects the only model that the server lists.
            default_parameters: Body fields for each request that does not set them itself.
        """
        self.endpoint = endpoint
        self._model_field = {"model": model_name} if model_name else None
        self._default_parameters = default_parameters or {}
        self._control_token_pattern = _CONTROL_TOKEN_PATTERN
        self._adapter = ParameterAdapter(endpoint.option_name, self.protected_parameters, self.drop_invalid_values)
        self._implicit_reasoning: ImplicitReasoning = "unknown"
        # Whether to stream even for a non-streaming caller: only a stream shows a reasoning model's progress.
        self._should_stream = False

    def register_control_tokens(self, control_tokens: Iterable[str]) -> None:
        """Escape `control_tokens` in outgoing messages, in addition to those with the common syntax."""
        patterns = [_CONTROL_TOKEN_PATTERN.pattern, *map(re.escape, control_tokens)]
        self._control_token_pattern = re.compile("|".join(patterns))

    async def resolve_model_field(self) -> dict[str, str]:
        """Return `{"model": name}` for the configured or only listed model, or `{}` if the server lists none.

        Raises:
            InvalidRequestError: No model name is configured, and the server lists several.
        """
        if self._model_field is not None:
            return self._model_field
        try:
            models = (await self.endpoint.request_json(ModelList, build_api_url(self.endpoint.url, "/models"))).data
        except RemoteStatusError as error:
            if error.remote_status in (401, 403):  # The API key may still be valid for completions.
                return {}
            if error.remote_status not in (404, 405, 501):
                raise
            models = []
        if len(models) > 1:
            option_name = self.endpoint.option_name
            model_names = ", ".join(model.id for model in models[:10])
            raise InvalidRequestError(
                f"The {option_name} server has {len(models)} models; "
                f"select one with --{option_name}-model: {model_names}"
            )
        self._model_field = {"model": models[0].id} if models else {}
        return self._model_field

    async def send_test_request(self) -> None:
        """Request a short completion, to detect the reasoning format and test the API key, which `/models` may not."""
        self._should_stream = True  # It stays set if this request times out, as it does with a slow reasoning model.
        reasoning_filter = ReasoningFilter("unknown", is_streamed=False, prompt="")
        async for _ in self._stream_answer([_TEST_MESSAGE], GenerationOptions(_TEST_MAX_TOKENS), reasoning_filter):
            pass
        self._should_stream = reasoning_filter.found_reasoning
        if reasoning_filter.found_implicit:
            self._implicit_reasoning = "yes"

    async def generate_answer(self, messages: Sequence[Message], options: GenerationOptions) -> AnswerStream:
        """Yield the answer's text deltas without reasoning, then a `GenerationEnd`.

        Without `options.stream` the text is buffered, so any `RemoteError` is raised before the first yield.
        """
        reasoning_filter = ReasoningFilter(self._implicit_reasoning, options.stream, str(messages))
        request_options = replace(options, stream=options.stream or self._should_stream)
        buffer: list[str] = []
        async with aclosing(self._stream_answer(messages, request_options, reasoning_filter)) as events:
            async for event in events:
                if isinstance(event, TextDelta) and not options.stream:
                    buffer.append(event.text)
                    continue
                if buffer:
                    yield TextDelta("".join(buffer))
                yield event

    def convert_status_error(self, error: RemoteStatusError) -> RemoteError:
        """Return the error to raise for a completion request that got an error status."""
        if not error.is_bad_request:
            return error
        message = str(error)
        if error.param:
            message += f": it rejected {error.param}"
        if self._model_field is None:
            message += f"; the API key can't list models, so set --{self.endpoint.option_name}-model"
        return RemoteStatusError(message, error.remote_status, error.retry_after, error.body)

    async def _stream_answer(
        self, messages: Sequence[Message], options: GenerationOptions, reasoning_filter: ReasoningFilter
    ) -> AnswerStream:
        usage, finish_reason = Usage(), None
        async with AsyncExitStack() as stack:
            chunks, body = await self._open_completion(messages, options, stack)
            server_applies_stop = "stop" in body
            stop_filter = StopStringFilter(() if server_applies_stop else options.stop)
            async for chunk in chunks:
                usage = chunk.usage or usage
                finish_reason = chunk.finish_reason or finish_reason
                reasoning_filter.found_reasoning |= bool(chunk.reasoning_text)
                text = stop_filter.filter_text(reasoning_filter.filter_text(chunk.text))
                if reasoning_filter.found_implicit:
                    self._record_reasoning_format(found_implicit=True)
                if reasoning_filter.leaked_reasoning:
                    raise self.endpoint.build_error("streamed its reasoning without an opening tag")
                if text:
                    yield TextDelta(text)
                if stop_filter.is_stopped:
                    break
        is_complete = finish_reason != "length" and not stop_filter.is_stopped and not server_applies_stop
        if is_complete:
            self._record_reasoning_format(reasoning_filter.found_implicit)
        if text := stop_filter.filter_text(reasoning_filter.flush_text(is_complete), is_last=True):
            yield TextDelta(text)
        is_truncated = finish_reason == "length" and not stop_filter.is_stopped
        yield GenerationEnd("length" if is_truncated else "stop", usage, is_complete)

    def _record_reasoning_format(self, found_implicit: bool) -> None:
        """Update the detected format. Only `send_test_request` sets "yes": a caller's prompt can elicit the tag."""
        if self._implicit_reasoning != "yes":
            self._implicit_reasoning = "unknown" if found_implicit else "no"

    async def _open_completion(
        self, messages: Sequence[Message], options: GenerationOptions, stack: AsyncExitStack
    ) -> tuple[AsyncGenerator[Completion], RequestBody]:
        """Return the response's chunks, which `stack` closes, and the request body that the server accepted."""

        async def send_body(body: RequestBody) -> Response:
            url = build_api_url(self.endpoint.url, "/chat/completions")
            return await stack.enter_async_context(self.endpoint.open_response(url, body))

        deadline = self.endpoint.compute_deadline()
        try:
            async with self.endpoint.enforce_deadline(deadline):
                body = await self._build_body(messages, options)
                response, accepted_body = await self._adapter.send_request(body, send_body)
        except RemoteStatusError as error:
            raise self.convert_status_error(error) from None
        chunks = await stack.enter_async_context(aclosing(read_completion(self.endpoint, response, deadline)))
        return chunks, accepted_body

    async def _build_body(self, messages: Sequence[Message], options: GenerationOptions) -> RequestBody:
        escaped_messages = [
            Message(message.role, self._escape_control_tokens(message.content)).to_dict() for message in messages
        ]
        body = {**self._default_parameters, **await self.resolve_model_field(), "messages": escaped_messages}
        body |= {name: value for name, value in vars(options).items() if value not in (None, ())}
        if options.stream:
            body["stream_options"] = {"include_usage": True}
        return body

    def _escape_control_tokens(self, text: str) -> str:
        """Insert a zero-width space into each control token, which the server would otherwise parse as a turn end."""
        return self._control_token_pattern.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)
