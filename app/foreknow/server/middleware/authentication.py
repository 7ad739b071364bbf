"""Bearer token authentication, and DNS rebinding protection for a server without an API key."""

import re
import secrets
from dataclasses import dataclass, field
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from foreknow.errors import AuthenticationError, ForbiddenError, ForeknowError, InvalidRequestError
from foreknow.server.errors import create_error_response

# Matches localhost, its subdomains and IP literals, with an optional port.
_LOCAL_HOST_PATTERN = re.compile(r"((.+\.)?localhost|[\d.]+|\[.+\])(:\d+)?", re.IGNORECASE)
# These paths expose no question and run no inference. Every other path requires the key, even if it has no route.
_PUBLIC_PATHS = ("/", "/health", "/ready", "/metrics", "/docs", "/openapi.json")


@dataclass(frozen=True)
class AccessPolicy:
    """The server's access control settings.

    Attributes:
        api_key: The bearer token that clients must send, or None to disable authentication.
        without_key: Allow binding a non-loopback address although `api_key` is None.
        allowed_hosts: Additional host names that browser requests may use when `api_key` is None.
        share_prompt_cache: Let every client reuse every other client's cached prompt prefixes.
    """

    api_key: str | None = field(default=None, repr=False)
    without_key: bool = False
    allowed_hosts: tuple[str, ...] = ()
    share_prompt_cache: bool = False

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise InvalidRequestError("--api-key must be printable ASCII without spaces, and not empty", "api_key")
        for host_name in self.allowed_hosts:
            if not re.fullmatch(r"[\w.-]+(:\d+)?", host_name):
                raise InvalidRequestError(
                    f"--allowed-host must be one host name, such as chat.example.org; got {host_name!r}"
                )

    @property
    def is_loopback_only(self) -> bool:
        """Whether the server may bind only a loopback address."""
        return not self.api_key and not self.without_key

    def find_access_error(self, path: str, headers: Headers) -> ForeknowError | None:
        """Return the 401 or 403 error with which to reject a request, or None if it is allowed."""
        if path in _PUBLIC_PATHS or path.startswith("/static/"):
            return None
        if self.api_key:
            return _find_token_error(headers.get("authorization", ""), self.api_key)
        # DNS rebinding: a site can resolve its own name to 127.0.0.1, and the browser then lets it read the responses.
        if "origin" in headers and not self._is_host_allowed(headers.get("host", "")):
            return ForbiddenError(
                "Without --api-key, the Host of a browser request must be localhost, an IP address or an --allowed-host"
            )
        return None

    def _is_host_allowed(self, host: str) -> bool:
        allowed_names = {name.lower().partition(":")[0] for name in self.allowed_hosts}
        return bool(_LOCAL_HOST_PATTERN.fullmatch(host)) or host.lower().partition(":")[0] in allowed_names


def _find_token_error(authorization: str, api_key: str) -> AuthenticationError | None:
    scheme, _, token = (part.strip() for part in authorization.partition(" "))
    if scheme.lower() == "bearer" and secrets.compare_digest(token.encode(), api_key.encode()):
        return None
    if token:
        return AuthenticationError("The API key is invalid")
    return AuthenticationError("The API key is missing; send `Authorization: Bearer KEY`")


def add_authentication(app: FastAPI, access: AccessPolicy) -> None:
    """Enforce `access` on `app` and, if it has an API key, declare the bearer scheme in the OpenAPI document."""
    app.add_middleware(AuthenticationMiddleware, access=access)
    build_base_document = app.openapi

    def build_document_with_security() -> dict[str, Any]:
        document = build_base_document()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path in document["paths"].keys() - set(_PUBLIC_PATHS):
            for operation in document["paths"][path].values():
                operation["security"] = [{"key": []}]
        return document

    if access.api_key:
        app.openapi = build_document_with_security  # type: ignore[method-assign]


class AuthenticationMiddleware:
    """Rejects a request that `access` does not allow, before its body is read."""

    def __init__(self, app: ASGIApp, access: AccessPolicy) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (error := self._access.find_access_error(scope["path"], Headers(scope=scope))):
            return await create_error_response(error)(scope, receive, send)
        return await self._app(scope, receive, send)
