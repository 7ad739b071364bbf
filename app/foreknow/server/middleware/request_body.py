"""Reads and validates JSON request bodies, with limits on size, upload time and item count.

FastAPI's built-in parsing has no such limits, and returns 500 when a validation error echoes NaN or a lone surrogate.
"""

import asyncio
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import HTTPException, Request

from foreknow.config import Limits
from foreknow.errors import BodyTimeoutError, BodyTooLargeError, InvalidRequestError
from foreknow.protocol.schemas import BaseRequest
from foreknow.server.middleware.admission import get_reservation

_BODY_TIMEOUT_SECONDS = 30  # Otherwise a stalled upload would keep its reservation and block a graceful shutdown.
_MAX_SMALL_BODY_BYTES = 16_384
_MAX_FIELD_COUNT = 200


class RequestBodyReader:
    """Parses and tokenizes request bodies, throttling large ones so that they cannot starve small ones."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._large_body_lock = asyncio.Lock()
        self._large_body_executor = ThreadPoolExecutor(1, "foreknow-large-bodies")

    async def parse_body[Body: BaseRequest](self, request: Request, schema: type[Body]) -> Body:
        """Receive the body of `request` and validate it as `schema`.

        Raises:
            HTTPException: A browser request has a content type other than JSON (415).
            BodyTooLargeError: The body exceeds `max_body_bytes`.
            BodyTimeoutError: The upload stalled.
            InvalidRequestError: The body is not valid JSON, or does not match `schema`.
        """
        data = await _receive_body(request, self._limits.max_body_bytes)
        if len(data) <= _MAX_SMALL_BODY_BYTES:
            return _parse_and_validate(data, schema, self._limits)
        # Parsing holds the GIL, so a worker thread would not unblock the event loop. Instead, parse large bodies one at
        # a time, and keep the lock for as long again afterward: they then use at most half of the event loop's time.
        await self._large_body_lock.acquire()
        start_time = time.monotonic()
        try:
            return _parse_and_validate(data, schema, self._limits)
        finally:
            asyncio.get_running_loop().call_later(time.monotonic() - start_time, self._large_body_lock.release)

    async def tokenize_body[Body, Result](
        self, request: Request, process_request: Callable[[Body], Result], body: Body
    ) -> Result:
        """Run `process_request(body)` in a thread. Large bodies share one, so they cannot exhaust the default pool."""
        is_large = get_reservation(request).body_bytes > _MAX_SMALL_BODY_BYTES
        executor = self._large_body_executor if is_large else None
        return await asyncio.get_running_loop().run_in_executor(executor, process_request, body)


async def _receive_body(request: Request, max_body_bytes: int) -> bytearray:
    # CSRF protection: any site can POST a form to localhost, but a JSON content type triggers a CORS preflight.
    if "origin" in request.headers and not request.headers.get("content-type", "").startswith("application/json"):
        raise HTTPException(415, "A browser request must have Content-Type: application/json")
    size_error = BodyTooLargeError(f"The request body exceeds the limit of {max_body_bytes} bytes (max_body_bytes)")
    if int(request.headers.get("content-length", 0)) > max_body_bytes:
        raise size_error
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > max_body_bytes:
                    raise size_error
    except TimeoutError:
        raise BodyTimeoutError(f"The request body was not received within {_BODY_TIMEOUT_SECONDS} seconds") from None
    return data


def _parse_and_validate[Body: BaseRequest](data: bytearray, schema: type[Body], limits: Limits) -> Body:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"body: not valid UTF-8 JSON ({error})") from None
    if not isinstance(fields, dict):
        example_field = next(name for name, field in schema.model_fields.items() if field.examples)
        raise InvalidRequestError(f"body: must be a JSON object, with a field such as `{example_field}`")
    if len(fields) > _MAX_FIELD_COUNT:
        raise InvalidRequestError(
            f"body: has {len(fields)} fields; the valid ones are {', '.join(schema.model_fields)}"
        )
    # Counting is far cheaper than validation. A valid message contains fewer than two JSON values per token.
    max_value_count = 2 * limits.max_prompt_tokens + limits.max_questions + _MAX_FIELD_COUNT
    for field_name in schema.model_fields:
        if _exceeds_value_count(fields.get(field_name), max_value_count):
            raise InvalidRequestError(
                f"{field_name}: has too many items; the limit per request is {limits.max_questions} questions or "
                f"statements, or {limits.max_prompt_tokens} tokens of messages",
                field_name,
            )
    return schema.from_dict(fields)


def _exceeds_value_count(root: Any, max_value_count: int) -> bool:
    """Check whether `root` and its nested JSON values number more than `max_value_count`, stopping at the limit."""
    values = [root]
    for value in values:  # Breadth-first traversal: the list grows during iteration.
        if isinstance(value, dict | list):
            if len(values) + len(value) > max_value_count:
                return True
            values += value.values() if isinstance(value, dict) else value
    return False
