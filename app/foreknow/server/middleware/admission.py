"""Admission control: rejects a request with 429 before any inference if the server has no capacity for it.

An admitted request keeps its reservation until its response is complete.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foreknow.config import Limits
from foreknow.core.backend import InferenceBackend
from foreknow.core.request import EngineRequest
from foreknow.errors import OverloadedError
from foreknow.server.errors import create_error_response
from foreknow.service.requests.queue_limiter import QueueLimiter

_MAX_BUFFERED_BODIES = 32  # All in-flight bodies together may total this multiple of `max_body_bytes`.
_RESERVATION_KEY = "reservation"


@dataclass
class Reservation:
    """The capacity that one HTTP request occupies, until `exit_stack` is closed."""

    body_bytes: int = 0
    exit_stack: ExitStack = field(default_factory=ExitStack)


def get_reservation(request: Request) -> Reservation:
    """Return the reservation that `AdmissionMiddleware` made for a POST request."""
    reservation: Reservation = request.scope[_RESERVATION_KEY]
    return reservation


class AdmissionController:
    """Limits queue depth, estimated queue wait and buffered body bytes. Use it from the event loop only."""

    def __init__(self, backend: InferenceBackend, queue_limiter: QueueLimiter, limits: Limits) -> None:
        self._backend = backend
        self._queue_limiter = queue_limiter
        self._max_buffered_bytes = _MAX_BUFFERED_BODIES * limits.max_body_bytes
        self._buffered_bytes = 0
        # Capped at half the deadline: with a wait of the full deadline, each request would time out as it starts.
        self._max_wait_seconds = min(limits.max_wait_seconds, (limits.deadline_seconds or float("inf")) / 2)

    def reserve_questions(self, reservation: Reservation, question_count: int) -> None:
        """Add `question_count` questions to `reservation`.

        Raises:
            OverloadedError: The queue is full, or its estimated wait exceeds the limit.
        """
        reservation.exit_stack.enter_context(self._queue_limiter.reserve_questions(question_count))
        self._check_queue_wait(token_count=0)

    def reserve_body_bytes(self, reservation: Reservation, byte_count: int) -> None:
        """Add `byte_count` bytes of request body to `reservation`.

        Raises:
            OverloadedError: The bodies of all requests would exceed the limit.
        """
        if self._buffered_bytes + byte_count > self._max_buffered_bytes:
            raise OverloadedError(
                f"Too many large requests are in flight (the limit is {self._max_buffered_bytes} bytes in total); "
                "retry later"
            )
        reservation.body_bytes += byte_count
        self._buffered_bytes += byte_count

    def reserve_requests(self, reservation: Reservation, engine_requests: Sequence[EngineRequest]) -> None:
        """Count the prompts of `engine_requests` as queued work, including those that are submitted only later.

        Raises:
            OverloadedError: The estimated wait of the longest prompt exceeds the limit.
        """
        self._check_queue_wait(max((request.prompt.suffix_length for request in engine_requests), default=0))
        for engine_request in engine_requests:
            self._backend.reserve_request(engine_request)
            reservation.exit_stack.callback(self._backend.abort_request, engine_request.request_id)

    def release_capacity(self, reservation: Reservation) -> None:
        """Release `reservation`, and abort its unfinished engine requests."""
        self._buffered_bytes -= reservation.body_bytes
        reservation.exit_stack.close()

    def _check_queue_wait(self, token_count: int) -> None:
        if self._backend.estimate_wait(token_count) > self._max_wait_seconds:
            raise OverloadedError(
                f"The queue is full (the estimated wait exceeds {self._max_wait_seconds:g} seconds); retry later"
            )


class AdmissionMiddleware:
    """Reserves one question for each inference request, and its body bytes as they arrive.

    An endpoint whose body contains more questions adds them to `get_reservation(request)`.
    """

    def __init__(self, app: ASGIApp, admission: AdmissionController) -> None:
        self._app = app
        self._admission = admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        reservation = scope[_RESERVATION_KEY] = Reservation()

        async def receive_and_reserve() -> Message:
            message = await receive()
            self._admission.reserve_body_bytes(reservation, len(message.get("body", b"")))
            return message

        try:
            if scope["path"] != "/feedback":  # A mark needs no inference, and must not be lost under load.
                self._admission.reserve_questions(reservation, 1)
        except OverloadedError as error:
            self._admission.release_capacity(reservation)
            return await create_error_response(error)(scope, receive, send)
        try:
            return await self._app(scope, receive_and_reserve, send)
        finally:
            self._admission.release_capacity(reservation)
