"""Runs the requests of the POST endpoints on the service, with admission control, cancellation and metrics."""

from collections.abc import Sequence
from contextlib import aclosing

from fastapi import Request

from foreknow.errors import InvalidRequestError
from foreknow.protocol.chat_request import ChatRequest
from foreknow.protocol.schemas import (
    BaseRequest,
    GenerateRequest,
    GenerateResult,
    ScoreRequest,
    ScoreResult,
    VerifyRequest,
    VerifyResult,
)
from foreknow.server.metrics import ServerMetrics
from foreknow.server.middleware.admission import AdmissionController, get_reservation
from foreknow.server.middleware.disconnect import cancel_on_disconnect
from foreknow.server.middleware.prompt_cache import PromptCachePolicy
from foreknow.server.middleware.request_body import RequestBodyReader
from foreknow.service.events import DecisionEvent, EventStream, ResultEvent, collect_result, get_reply_text
from foreknow.service.gate_service import GateService
from foreknow.service.requests.generate_state import GenerateRequestState
from foreknow.service.requests.score_state import ScoringState


class InferenceHandler:
    """The endpoints' interface to the `GateService`. Use it from the event loop only."""

    def __init__(
        self,
        service: GateService,
        admission: AdmissionController,
        metrics: ServerMetrics,
        cache_policy: PromptCachePolicy,
    ) -> None:
        self._service = service
        self._admission = admission
        self._metrics = metrics
        self._cache_policy = cache_policy
        self._body_reader = RequestBodyReader(service.limits)

    @property
    def timeout(self) -> float | None:
        """The deadline of a request in seconds, or None for no deadline."""
        return self._service.limits.deadline_seconds

    async def parse_body[Body: BaseRequest](self, request: Request, schema: type[Body]) -> Body:
        return await self._body_reader.parse_body(request, schema)

    async def score_questions(self, request: Request, body: ScoreRequest) -> list[ScoreResult]:
        self._admit_batch(request, "questions", body.questions)
        states = await self._body_reader.tokenize_body(
            request, self._service.input_processor.process_score_request, body
        )
        return await self._run_scoring(request, states)

    async def verify_statements(self, request: Request, body: VerifyRequest) -> list[VerifyResult]:
        self._admit_batch(request, "statements", body.statements)
        states = await self._body_reader.tokenize_body(
            request, self._service.input_processor.process_verify_request, body
        )
        return await self._run_scoring(request, states)

    async def start_generation(self, request: Request, body: GenerateRequest) -> EventStream:
        """Tokenize and admit a `/generate` request, and return its events. Inference starts on first iteration."""
        process_request = self._service.input_processor.process_generate_request
        state = await self._body_reader.tokenize_body(request, process_request, body)
        self._admission.reserve_requests(get_reservation(request), state.engine_requests)
        return self._stream_events(state)

    async def start_chat(self, request: Request, body: ChatRequest) -> EventStream:
        """Tokenize and admit a chat request, and return its events. Inference starts on first iteration."""
        state = await self._body_reader.tokenize_body(request, self._service.input_processor.process_chat_request, body)
        self._admission.reserve_requests(get_reservation(request), state.engine_requests)
        cache_keys = self._cache_policy.get_cache_keys(state.reply_request.messages, body.prompt_cache_key)
        return self._stream_events(state.with_cache_keys(*cache_keys))

    async def wait_for_result(self, request: Request, events: EventStream) -> GenerateResult:
        """Consume `events` and return the final result. A client disconnect or the deadline cancels the generation."""
        async with cancel_on_disconnect(request.receive, self.timeout):
            return await collect_result(events)

    def _admit_batch(self, request: Request, field_name: str, texts: Sequence[str] | None) -> None:
        """Check the batch size, and reserve queue capacity beyond the one question that the middleware reserved."""
        text_count = len(texts or ())
        max_questions = self._service.limits.max_questions
        if text_count > max_questions:
            raise InvalidRequestError(
                f"{field_name}: has {text_count} items; at most {max_questions} are allowed per request", field_name
            )
        if text_count > 1:
            self._admission.reserve_questions(get_reservation(request), text_count - 1)

    async def _run_scoring[Result: ScoreResult | VerifyResult](
        self, request: Request, states: Sequence[ScoringState[Result]]
    ) -> list[Result]:
        """Score `states` in order. A client disconnect, the deadline or any failure cancels the remaining work."""
        self._admission.reserve_requests(get_reservation(request), [state.engine_request for state in states])
        async with cancel_on_disconnect(request.receive, self.timeout):
            results = await self._service.score_batch(states)
        for result in results:
            self._metrics.record_result(result)
        return results

    async def _stream_events(self, state: GenerateRequestState) -> EventStream:
        """Yield the service's events, recording them in the metrics and a chat reply in the cache policy."""
        async with aclosing(self._service.generate_events(state)) as events:
            async for event in events:
                match event:
                    case DecisionEvent(decision):
                        self._metrics.record_result(decision)
                    case ResultEvent(result):
                        self._metrics.record_claims(result)
                        if state.is_chat:
                            was_prefilled = result.action == "answered" or state.reply_request.scorer is not None
                            self._cache_policy.record_reply(
                                state.reply_request.messages, get_reply_text(result), was_prefilled
                            )
                yield event
