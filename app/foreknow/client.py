"""Synchronous and asynchronous HTTP clients with the same methods as `Gate`. They don't import torch."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, Unpack, overload

import httpx2
from pydantic import BaseModel
from pydantic_core import from_json

from foreknow import errors
from foreknow.errors import ForeknowError, RemoteError
from foreknow.protocol.feedback import FeedbackRequest
from foreknow.protocol.schemas import (
    BaseRequest,
    Decision,
    GenerateOptions,
    GenerateRequest,
    GenerateResult,
    ScoreOptions,
    ScoreRequest,
    ScoreResult,
    StreamEvent,
    VerifyOptions,
    VerifyRequest,
    VerifyResult,
)
from foreknow.remote.errors import parse_retry_after

type _JsonObject = dict[str, Any]

_DEFAULT_BASE_URL = "http://127.0.0.1:8000"
_MAX_EVENT_BYTES = 32 * 2**20  # The last event repeats the whole answer: up to 4 MB from a fallback, before escaping.
_ERROR_TYPES_BY_CODE: dict[str, type[ForeknowError]] = {
    vars(cls)["code"]: cls for cls in vars(errors).values() if isinstance(cls, type) and "code" in vars(cls)
}


class _TextEvent(BaseModel):
    text: str


class Client:
    """A client for `foreknow serve`. It raises the same errors as `Gate`, and `RemoteError` if a request fails.

    Args:
        base_url: The server's URL, with or without the `/v1` suffix.
        api_key: The server's `--api-key`, sent as a bearer token.
        timeout: The timeout in seconds for each network operation, or None for no timeout.
    """

    def __init__(
        self, base_url: str = _DEFAULT_BASE_URL, *, api_key: str | None = None, timeout: float | None = 600
    ) -> None:
        self._http_client = httpx2.Client(**_build_http_options(base_url, api_key, timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection pool."""
        self._http_client.close()

    @overload
    def score(self, question: str, **options: Unpack[ScoreOptions]) -> ScoreResult: ...

    @overload
    def score(self, question: list[str], **options: Unpack[ScoreOptions]) -> list[ScoreResult]: ...

    def score(self, question: str | list[str], **options: Unpack[ScoreOptions]) -> ScoreResult | list[ScoreResult]:
        """Score one question, or a list of any length, which is split to fit the server's `max_questions`."""
        return self._post_in_batches("/score", ScoreRequest.from_arguments(question, **options), ScoreResult)

    @overload
    def verify(self, statement: str, **options: Unpack[VerifyOptions]) -> VerifyResult: ...

    @overload
    def verify(self, statement: list[str], **options: Unpack[VerifyOptions]) -> list[VerifyResult]: ...

    def verify(self, statement: str | list[str], **options: Unpack[VerifyOptions]) -> VerifyResult | list[VerifyResult]:
        """Classify one statement, or a list of any length, as true, false or unsure."""
        return self._post_in_batches("/verify", VerifyRequest.from_arguments(statement, **options), VerifyResult)

    def generate(self, question: str, **options: Unpack[GenerateOptions]) -> GenerateResult:
        """Score `question`, then answer it, route it or abstain."""
        body = _serialize_request(GenerateRequest.from_non_streaming_arguments(question, **options))
        return _parse_result(GenerateResult, self._request_json("/generate", body))

    def stream(self, question: str, **options: Unpack[GenerateOptions]) -> Iterator[StreamEvent]:
        """Yield a `Decision`, then the answer's text deltas, then a `GenerateResult`."""
        body = _serialize_request(GenerateRequest.from_arguments(question, **options, stream=True))
        event = None
        with _convert_transport_errors(), self._http_client.stream("POST", "/generate", json=body) as response:
            if not response.is_success:
                response.read()
                raise _parse_error_response(response)
            for raw_event in _open_event_source(response):
                if not _is_keep_alive(raw_event):
                    event = _parse_event(raw_event)
                    yield event
        _validate_last_event(event)

    def send_feedback(self, id: str, correct: bool, answers: Sequence[str] | None = None) -> None:
        """Mark the logged reply `id` as correct or not, optionally with the correct `answers`."""
        self._request_json("/feedback", _serialize_request(FeedbackRequest.from_mark(id, correct, answers)))

    def info(self) -> dict[str, Any]:
        """Return the server's model, probes and limits."""
        return self._request_json("/info")

    def _post_in_batches[Result: BaseModel](
        self, path: str, request: BaseRequest, schema: type[Result]
    ) -> Result | list[Result]:
        body = _serialize_request(request)
        if not _is_batch(body):
            return _parse_result(schema, self._request_json(path, body))
        results: list[Result] = []
        for batch_body in _split_batch(body, self.info()):
            results += _parse_results(schema, self._request_json(path, batch_body))
        return results

    def _request_json(self, path: str, body: _JsonObject | None = None) -> _JsonObject:
        with _convert_transport_errors():
            return _parse_response(self._http_client.request("POST" if body else "GET", path, json=body))


class AsyncClient:
    """The asynchronous equivalent of `Client`, with the same arguments and errors."""

    def __init__(
        self, base_url: str = _DEFAULT_BASE_URL, *, api_key: str | None = None, timeout: float | None = 600
    ) -> None:
        self._http_client = httpx2.AsyncClient(**_build_http_options(base_url, api_key, timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connection pool."""
        await self._http_client.aclose()

    @overload
    async def score(self, question: str, **options: Unpack[ScoreOptions]) -> ScoreResult: ...

    @overload
    async def score(self, question: list[str], **options: Unpack[ScoreOptions]) -> list[ScoreResult]: ...

    async def score(
        self, question: str | list[str], **options: Unpack[ScoreOptions]
    ) -> ScoreResult | list[ScoreResult]:
        """Score one question, or a list of any length, which is split to fit the server's `max_questions`."""
        return await self._post_in_batches("/score", ScoreRequest.from_arguments(question, **options), ScoreResult)

    @overload
    async def verify(self, statement: str, **options: Unpack[VerifyOptions]) -> VerifyResult: ...

    @overload
    async def verify(self, statement: list[str], **options: Unpack[VerifyOptions]) -> list[VerifyResult]: ...

    async def verify(
        self, statement: str | list[str], **options: Unpack[VerifyOptions]
    ) -> VerifyResult | list[VerifyResult]:
        """Classify one statement, or a list of any length, as true, false or unsure."""
        return await self._post_in_batches("/verify", VerifyRequest.from_arguments(statement, **options), VerifyResult)

    async def generate(self, question: str, **options: Unpack[GenerateOptions]) -> GenerateResult:
        """Score `question`, then answer it, route it or abstain."""
        body = _serialize_request(GenerateRequest.from_non_streaming_arguments(question, **options))
        return _parse_result(GenerateResult, await self._request_json("/generate", body))

    async def stream(self, question: str, **options: Unpack[GenerateOptions]) -> AsyncIterator[StreamEvent]:
        """Yield a `Decision`, then the answer's text deltas, then a `GenerateResult`."""
        body = _serialize_request(GenerateRequest.from_arguments(question, **options, stream=True))
        event = None
        with _convert_transport_errors():
            async with self._http_client.stream("POST", "/generate", json=body) as response:
                if not response.is_success:
                    await response.aread()
                    raise _parse_error_response(response)
                async for raw_event in _open_event_source(response):
                    if not _is_keep_alive(raw_event):
                        event = _parse_event(raw_event)
                        yield event
        _validate_last_event(event)

    async def send_feedback(self, id: str, correct: bool, answers: Sequence[str] | None = None) -> None:
        """Mark the logged reply `id` as correct or not, optionally with the correct `answers`."""
        await self._request_json("/feedback", _serialize_request(FeedbackRequest.from_mark(id, correct, answers)))

    async def info(self) -> dict[str, Any]:
        """Return the server's model, probes and limits."""
        return await self._request_json("/info")

    async def _post_in_batches[Result: BaseModel](
        self, path: str, request: BaseRequest, schema: type[Result]
    ) -> Result | list[Result]:
        body = _serialize_request(request)
        if not _is_batch(body):
            return _parse_result(schema, await self._request_json(path, body))
        results: list[Result] = []
        for batch_body in _split_batch(body, await self.info()):
            results += _parse_results(schema, await self._request_json(path, batch_body))
        return results

    async def _request_json(self, path: str, body: _JsonObject | None = None) -> _JsonObject:
        with _convert_transport_errors():
            return _parse_response(await self._http_client.request("POST" if body else "GET", path, json=body))


def _build_http_options(base_url: str, api_key: str | None, timeout: float | None) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    # Stripping /v1 lets one URL configure both this client and OpenAI's.
    return {"base_url": str(base_url).rstrip("/").removesuffix("/v1"), "headers": headers, "timeout": timeout}


def _serialize_request(request: BaseRequest) -> _JsonObject:
    return request.model_dump(exclude_defaults=True)


def _is_batch(body: _JsonObject) -> bool:
    return any(isinstance(value, list) for value in body.values())


def _split_batch(body: _JsonObject, server_info: _JsonObject) -> list[_JsonObject]:
    """Split `body` into request bodies with at most the server's `max_questions` texts each."""
    field_name = next(name for name, value in body.items() if isinstance(value, list))
    texts = body[field_name]
    with _convert_parse_errors("The response from /info"):
        batch_size = server_info["limits"]["max_questions"]
        return [body | {field_name: texts[start : start + batch_size]} for start in range(0, len(texts), batch_size)]


@contextmanager
def _convert_transport_errors() -> Iterator[None]:
    try:
        yield
    except httpx2.HTTPError as error:
        raise RemoteError(f"Can't reach the foreknow service: {str(error) or type(error).__name__}") from error


@contextmanager
def _convert_parse_errors(description: str) -> Iterator[None]:
    """Raise `RemoteError` if the data parsed in this context, which `description` names, is malformed."""
    try:
        yield
    except ValueError, KeyError, TypeError:
        raise RemoteError(f"{description} does not match foreknow's API; check base_url") from None


def _parse_response(response: httpx2.Response) -> _JsonObject:
    """Return the JSON body of a successful response, or raise the error that a failed one describes."""
    if not response.is_success:
        raise _parse_error_response(response)
    with _convert_parse_errors(f"The HTTP {response.status_code} response"):
        return dict(from_json(response.content))


def _parse_error_response(response: httpx2.Response) -> ForeknowError:
    with _convert_parse_errors(f"The HTTP {response.status_code} response"):
        error = _parse_error(dict(from_json(response.content)))
    error.retry_after = parse_retry_after(response)
    return error


def _parse_error(body: _JsonObject) -> ForeknowError:
    details = body["error"]
    error_type = _ERROR_TYPES_BY_CODE.get(details["code"], ForeknowError)
    return error_type(details["message"], details["param"])


def _parse_result[Result: BaseModel](schema: type[Result], body: _JsonObject) -> Result:
    with _convert_parse_errors("The result"):
        return schema(**body)


def _parse_results[Result: BaseModel](schema: type[Result], body: _JsonObject) -> list[Result]:
    with _convert_parse_errors("The list of results"):
        return [schema(**fields) for fields in body["results"]]


def _open_event_source(response: httpx2.Response) -> httpx2.EventSource:
    response.encoding = "utf-8-sig"  # An event stream is always UTF-8, and may start with a byte order mark.
    return httpx2.EventSource(response, _MAX_EVENT_BYTES)


def _is_keep_alive(raw_event: httpx2.ServerSentEvent) -> bool:
    """Return whether `raw_event` is a ping or an empty message, which a proxy may insert."""
    return raw_event.event == "ping" or (raw_event.event == "message" and not raw_event.data.strip())


def _parse_event(raw_event: httpx2.ServerSentEvent) -> StreamEvent:
    """Return the event's value, or raise the error that an `error` event describes."""
    with _convert_parse_errors("An event in the stream"):
        fields = from_json(raw_event.data)
        match raw_event.event:
            case "error":
                raise _parse_error(fields)
            case "text":
                return _TextEvent(**fields).text
            case "result":
                return GenerateResult(**fields)
            case _:
                return Decision(**fields)


def _validate_last_event(last_event: StreamEvent | None) -> None:
    if not isinstance(last_event, GenerateResult):
        raise RemoteError("The foreknow service closed the stream before the `result` event")
