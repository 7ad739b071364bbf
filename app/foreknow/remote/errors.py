"""Exceptions for failed requests to remote servers, and parsers for their error responses."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Self

from httpx2 import Response
from pydantic_core import from_json

from foreknow.errors import RemoteError

_MAX_RETRY_AFTER = 3600.0  # seconds
_API_KEY_PATTERN = re.compile(r"\bapi[ _-]?key", re.IGNORECASE)


@dataclass(frozen=True)
class ErrorBody:
    """An error response in any provider's format. `text` may quote an API key or a prompt: never expose it."""

    text: str = ""
    param: str | None = None

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Join the strings of a JSON body into `text`, or decode any other body as it is."""
        try:
            fields = list(_iterate_strings(from_json(data), ""))
        except ValueError:
            return cls(data.decode(errors="replace"))
        param = next((value for key, value in fields if key == "param"), None)
        return cls(" ".join(value for _, value in fields), param or None)


class RemoteTransportError(RemoteError):
    """The connection could not be established, or was lost."""


class RemoteTimeoutError(RemoteTransportError):
    """The server made no progress before the deadline."""


class RemoteStatusError(RemoteError):
    """The server returned the non-2xx `remote_status`, for this request or at the start of the current backoff."""

    # Unpickling, as from a Ray worker, passes `message` alone and then restores the attributes.
    def __init__(
        self, message: str, remote_status: int = 0, retry_after: float | None = None, body: ErrorBody | None = None
    ) -> None:
        super().__init__(message)
        self.remote_status = remote_status
        self.retry_after = retry_after
        self.body = body or ErrorBody()

    @property
    def is_bad_request(self) -> bool:
        """Whether the server rejected the request's content, as opposed to its API key."""
        return self.remote_status in (400, 422) and not is_auth_failure(self.remote_status, self.body)


def is_auth_failure(status: int, body: ErrorBody) -> bool:
    """Return whether a response rejects the API key. Gemini reports an invalid key with HTTP 400."""
    return status in (401, 403) or (status == 400 and bool(_API_KEY_PATTERN.search(body.text)))


def parse_retry_after(response: Response) -> float | None:
    """Return the `Retry-After` header, which is a delay or a date, in seconds; None if it is absent or invalid."""
    value = response.headers.get("retry-after", "")
    with suppress(ValueError, OverflowError):
        is_number = value.replace(".", "", 1).isdigit()
        seconds = float(value) if is_number else parsedate_to_datetime(value).timestamp() - time.time()
        return min(max(seconds, 0), _MAX_RETRY_AFTER)
    return None


def _iterate_strings(value: object, key: str) -> Iterator[tuple[str, str]]:
    """Yield each string with its key, except under `input`, where a pydantic server echoes the request."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_strings(item, key)
    elif isinstance(value, dict):
        for child_key, item in value.items():
            if child_key != "input":
                yield from _iterate_strings(item, child_key)
