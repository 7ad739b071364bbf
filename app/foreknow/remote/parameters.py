"""Renames or drops the chat parameters that a server rejects."""

import logging
import re
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from foreknow.remote.errors import ErrorBody, RemoteStatusError

logger = logging.getLogger(__name__)

type RequestBody = dict[str, Any]

_REQUIRED_PARAMETERS = ("messages", "model")
_PARAMETER_ALIASES = {"max_tokens": "max_completion_tokens"}
# Providers share no error codes, so these match their codes and fixed phrases.
_UNSUPPORTED_PATTERN = re.compile(
    r"unsupported|(?:not|n't) (?:support|permitted|allowed)|unknown|unrecogni[sz]ed|extra_forbidden|deprecated|instead",
    re.IGNORECASE,
)
_OUT_OF_RANGE_PATTERN = re.compile(
    r"\b(?:too (?:large|long|high|many|small|low)|at (?:most|least)|(?:less|greater) than|(?:must|should) be"
    r"|above|below|between|range|exceed|maximum|minimum)",
    re.IGNORECASE,
)
_UNSUPPORTED_VALUE_PATTERN = re.compile(r"unsupported[ _]value", re.IGNORECASE)
_ONLY_DEFAULT_PATTERN = re.compile(r"only the default", re.IGNORECASE)
_ANY_VALUE = object()


class ParameterAdapter:
    """Caches which parameters one server does not support. The sender must apply a dropped `stop` itself."""

    def __init__(self, server_name: str, protected_parameters: Collection[str], drop_invalid_values: bool) -> None:
        """Create an adapter for one server.

        Args:
            server_name: Identifies the server in log messages.
            protected_parameters: The parameters that are never dropped.
            drop_invalid_values: Whether to drop a supported parameter, for that request only, if its value is rejected.
        """
        self._server_name = server_name
        self._protected_parameters = {*_REQUIRED_PARAMETERS, *_PARAMETER_ALIASES.values(), *protected_parameters}
        self._drop_invalid_values = drop_invalid_values
        self._unsupported_values: dict[str, object] = {}  # name -> the unsupported value, or _ANY_VALUE

    async def send_request[Result](
        self, body: RequestBody, send: Callable[[RequestBody], Awaitable[Result]]
    ) -> tuple[Result, RequestBody]:
        """Call `send`, and retry once for each rejected parameter. Return its result and the accepted body."""
        for name, value in self._unsupported_values.items():
            if name in body and value in (_ANY_VALUE, body[name]):
                body = _replace_parameter(body, name)
        newly_unsupported: dict[str, object] = {}
        while True:
            try:
                result = await send(body)
                break
            except RemoteStatusError as error:
                if not error.is_bad_request:
                    raise
                error.param = rejected_name = _find_rejected_parameter(error.body, body)
                unsupported_phrases = _UNSUPPORTED_PATTERN.findall(error.body.text)
                is_unsupported = bool(unsupported_phrases) and not _OUT_OF_RANGE_PATTERN.search(error.body.text)
                if rejected_name is None or not self._can_replace(rejected_name, is_unsupported):
                    raise
                # An error may echo the request, and one caller's text must not change the requests of others.
                if is_unsupported and not any(phrase in str(body) for phrase in unsupported_phrases):
                    is_value_specific = _is_value_specific(error.body)
                    newly_unsupported[rejected_name] = body[rejected_name] if is_value_specific else _ANY_VALUE
                body = _replace_parameter(body, rejected_name)
        for name in newly_unsupported.keys() - self._unsupported_values.keys():
            action = f"sent as `{_PARAMETER_ALIASES[name]}`" if name in _PARAMETER_ALIASES else "omitted"
            logger.warning(
                "The %s server does not support `%s`, so it is %s in later requests", self._server_name, name, action
            )
        self._unsupported_values |= newly_unsupported
        return result, body

    def _can_replace(self, name: str, is_unsupported: bool) -> bool:
        if name in self._protected_parameters:
            return False
        # A server that knows `store` would store the chat without it; one that knows `max_tokens` may ignore its alias.
        return is_unsupported or (self._drop_invalid_values and name != "store" and name not in _PARAMETER_ALIASES)


def _find_rejected_parameter(error: ErrorBody, body: RequestBody) -> str | None:
    """Return the key of `body` in `error.param`, or else the first optional key that `error.text` mentions."""
    if error.param:
        return next((name for name in re.findall(r"\w+", error.param) if name in body), None)
    return next(
        (word for word in re.findall(r"\w+", error.text) if word in body and word not in _REQUIRED_PARAMETERS), None
    )


def _is_value_specific(error: ErrorBody) -> bool:
    """Return whether `error` rejects only the value that was sent, as opposed to every explicit value."""
    return bool(_UNSUPPORTED_VALUE_PATTERN.search(error.text)) and not _ONLY_DEFAULT_PATTERN.search(error.text)


def _replace_parameter(body: RequestBody, name: str) -> RequestBody:
    """Return `body` with `name` renamed if it has an alias, or else removed."""
    removed_names = ("stream", "stream_options") if name == "stream" else (name,)
    renamed_fields = {_PARAMETER_ALIASES[name]: body[name]} if name in _PARAMETER_ALIASES else {}
    return {key: value for key, value in body.items() if key not in removed_names} | renamed_fields
