"""An HTTP client for one configured server, with deadlines, size limits and `Retry-After` backoff.

URLs come only from the operator's settings, never from a request, and redirects are not followed.
"""

import asyncio
import os
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from typing import Any
from weakref import WeakKeyDictionary

from httpx2 import URL, AsyncClient, HTTPError, InvalidURL, Limits, Response
from pydantic import BaseModel, ValidationError

from foreknow.errors import InvalidRequestError, RemoteError
from foreknow.remote.errors import (
    ErrorBody,
    RemoteStatusError,
    RemoteTimeoutError,
    RemoteTransportError,
    is_auth_failure,
    parse_retry_after,
)

USER_AGENT = f"foreknow/{version('foreknow')}"
MAX_RESPONSE_BYTES = 4 * 2**20
_MAX_ERROR_BODY_BYTES = 2**16
_ERROR_BODY_TIMEOUT = 2.0  # seconds


class Endpoint:
    """A remote server. Its API key comes from the environment, because `ps` would show a command-line argument."""

    def __init__(
        self,
        option_name: str,
        url: str,
        timeout: float,
        user_agent: str = USER_AGENT,
        max_connections: int | None = None,
        *,
        send_api_key: bool = True,
        default_retry_after: float | None = None,
    ) -> None:
        """Validate the settings without opening a connection.

        Args:
            option_name: The option that sets `url`, such as "fallback". Errors identify the server by it.
            url: An http or https URL.
            timeout: The seconds from the start of a request to its deadline.
            user_agent: The `User-Agent` header.
            max_connections: The limit on concurrent requests in each event loop, or None for no limit.
            send_api_key: Whether to send `FOREKNOW_<OPTION_NAME>_API_KEY` as a bearer token.
            default_retry_after: The backoff in seconds after HTTP 429 without a `Retry-After` header.
        """
        self.option_name = option_name
        self.timeout = timeout
        self.url = parse_url(url, option_name)
        self._api_key_variable = f"FOREKNOW_{option_name.upper()}_API_KEY" if send_api_key else None
        self._headers = {"User-Agent": user_agent}
        if self._api_key_variable and (api_key := os.environ.get(self._api_key_variable, "").strip()):
            self._headers["Authorization"] = f"Bearer {api_key}"
        if not all(value.isascii() and value.isprintable() for value in self._headers.values()):
            raise InvalidRequestError(
                f"{option_name}: the API key and --contact must be plain ASCII on one line", option_name
            )
        self._pool_limits = Limits(max_connections=max_connections, max_keepalive_connections=max_connections or 64)
        # A connection is bound to one event loop, and the HTTP server and the gate run separate loops.
        self._clients_by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, tuple[AsyncClient, asyncio.Semaphore]]
        self._clients_by_loop = WeakKeyDictionary()
        self._default_retry_after = default_retry_after
        self._backoff_end_time = 0.0
        self._backoff_status = 0

    async def aclose(self) -> None:
        """Close the connections that belong to the running event loop."""
        if entry := self._clients_by_loop.pop(asyncio.get_running_loop(), None):
            client, _ = entry
            await client.aclose()

    def compute_deadline(self) -> float:
        """Return the event loop time that is `timeout` seconds from now."""
        return asyncio.get_running_loop().time() + self.timeout

    @asynccontextmanager
    async def enforce_deadline(self, deadline: float) -> AsyncIterator[None]:
        """Raise `RemoteTransportError` at `deadline` or on a transport error. All network I/O must run inside this.

        A per-read timeout is insufficient, because each keep-alive byte resets it.
        """
        try:
            async with asyncio.timeout_at(deadline):
                yield
        except TimeoutError:
            raise self.build_error(f"timed out after {self.timeout:g} s", RemoteTimeoutError) from None
        except (HTTPError, InvalidURL) as error:  # Its message may contain the URL, and with it an API key.
            raise self.build_error(f"failed: {type(error).__name__}", RemoteTransportError) from None

    @asynccontextmanager
    async def open_response(self, url: URL, body: Mapping[str, Any] | None = None) -> AsyncIterator[Response]:
        """POST `body` as JSON, or GET if there is none, and yield the response with its body unread.

        Raises:
            RemoteStatusError: The status is not 2xx, or a backoff is in effect, in which case nothing is sent.
        """
        client, semaphore = self._get_or_create_client()
        async with semaphore:  # Acquired first, so that queued requests also observe a backoff.
            remaining_seconds = self._backoff_end_time - time.monotonic()
            if remaining_seconds > 0:
                message = (
                    f"The {self.option_name} server requested a backoff; "
                    f"requests are paused for {remaining_seconds:.0f} s"
                )
                raise RemoteStatusError(message, self._backoff_status, remaining_seconds)
            async with client.stream("POST" if body else "GET", url, json=body) as response:
                retry_after = parse_retry_after(response)
                if retry_after is None and response.status_code == 429:
                    retry_after = self._default_retry_after
                self.pause_requests(retry_after or 0, response.status_code)
                if not response.is_success:
                    raise await self._read_status_error(response, retry_after)
                yield response

    def pause_requests(self, seconds: float, status: int) -> None:
        """Make `open_response` raise `RemoteStatusError` with `status` for at least the next `seconds`."""
        end_time = time.monotonic() + seconds
        if end_time > self._backoff_end_time:
            self._backoff_end_time, self._backoff_status = end_time, status

    async def request_json[Schema: BaseModel](
        self, schema: type[Schema], url: URL, body: Mapping[str, Any] | None = None
    ) -> Schema:
        """Send a request and parse its response as `schema`, all within `timeout`."""
        async with self.enforce_deadline(self.compute_deadline()), self.open_response(url, body) as response:
            return await self.read_json(schema, response)

    async def read_json[Schema: BaseModel](self, schema: type[Schema], response: Response) -> Schema:
        """Read a body of at most `MAX_RESPONSE_BYTES` and parse it as `schema`."""
        chunks = [chunk async for chunk in self.iterate_body(response, MAX_RESPONSE_BYTES)]
        return self.parse_json(schema, b"".join(chunks))

    async def iterate_body(self, response: Response, max_bytes: int) -> AsyncGenerator[bytes]:
        """Yield the decompressed body, and raise `RemoteError` once it exceeds `max_bytes`."""
        byte_count = 0
        async for chunk in response.aiter_bytes():
            byte_count += len(chunk)
            if byte_count > max_bytes:
                raise self.build_error(f"sent more than {max_bytes} bytes")
            yield chunk

    def parse_json[Schema: BaseModel](self, schema: type[Schema], data: str | bytes) -> Schema:
        """Parse `data` as `schema`, or raise a `RemoteError` that names the invalid field but not its value."""
        try:
            return schema.model_validate_json(data)
        except ValidationError as error:
            details = error.errors()[0]
            field_path = ".".join(map(str, details["loc"]))[:80] or "body"
            raise self.build_error(
                f"sent a response in an unexpected format ({field_path}: {details['type']})"
            ) from None

    def build_error(self, description: str, error_type: type[RemoteError] = RemoteError) -> RemoteError:
        """Return an error with the message "The <option_name> server <description>"."""
        return error_type(f"The {self.option_name} server {description}")

    def _get_or_create_client(self) -> tuple[AsyncClient, asyncio.Semaphore]:
        loop = asyncio.get_running_loop()
        if loop not in self._clients_by_loop:
            client = AsyncClient(headers=self._headers, timeout=None, limits=self._pool_limits)
            self._clients_by_loop[loop] = client, asyncio.Semaphore(self._pool_limits.max_connections or sys.maxsize)
        return self._clients_by_loop[loop]

    async def _read_status_error(self, response: Response, retry_after: float | None) -> RemoteStatusError:
        """Build the error for a non-2xx response. A failure to read the body is ignored, so the status is reported."""
        data = bytearray()
        with suppress(RemoteError, HTTPError, TimeoutError):
            async with asyncio.timeout(min(_ERROR_BODY_TIMEOUT, self.timeout / 2)):
                async for chunk in self.iterate_body(response, _MAX_ERROR_BODY_BYTES):
                    data += chunk
        status, body = response.status_code, ErrorBody.from_bytes(bytes(data))
        message = f"The {self.option_name} server returned HTTP {status}"
        if self._api_key_variable and is_auth_failure(status, body):
            message += f"; its key comes from {self._api_key_variable}"
        return RemoteStatusError(message, status, retry_after, body)


def parse_url(text: str, option_name: str) -> URL:
    """Parse an http or https URL, or raise an `InvalidRequestError` that names the option but not the URL."""
    with suppress(InvalidURL):
        url = URL(text)
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url
    raise InvalidRequestError(f"--{option_name} must be a URL that starts with http:// or https://", option_name)
