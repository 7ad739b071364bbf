"""Scoring of a request, selection of its route, and the events of its answer."""

from collections.abc import Sequence
from contextlib import AsyncExitStack

from foreknow.config import DEFAULT_MAX_TOKENS
from foreknow.core.backend import InferenceBackend
from foreknow.protocol.generation import GenerationEnd, TextDelta
from foreknow.protocol.schemas import ClaimReport, Decision, GenerateResult, Usage
from foreknow.service.decision_log.log import DecisionLog
from foreknow.service.decision_log.provenance import is_answer_supplied
from foreknow.service.decision_log.reply_id import ReplyMetadata, create_reply_id
from foreknow.service.events import DecisionEvent, EventStream, ResultEvent
from foreknow.service.requests.generate_state import GenerateRequestState
from foreknow.service.routing.context import Route, RouteAnswer, RoutingContext
from foreknow.service.routing.request_scoring import score_request


class Router:
    """Answers a request by the first of `routes` that finds an answer, or abstains. Decisions go to `decision_log`."""

    def __init__(self, backend: InferenceBackend, routes: Sequence[Route], decision_log: DecisionLog | None) -> None:
        self._backend = backend
        self._routes = routes
        self._decision_log = decision_log

    async def generate_events(self, state: GenerateRequestState) -> EventStream:
        """Yield the decision, the answer's text, and the result. Closing the generator aborts the work."""
        async with AsyncExitStack() as exit_stack:
            context = await score_request(self._backend, state, exit_stack)
            answer = await self._find_answer(context)
            if not (answer and answer.is_model_reply):
                self._backend.abort_request(state.reply_request.request_id)
            decision = _build_decision(context, answer)
            deltas: list[TextDelta] = []
            end: GenerationEnd | None = None
            try:
                yield DecisionEvent(decision)
                if answer:
                    async for event in answer.stream:
                        if isinstance(event, GenerationEnd):
                            end = event
                        elif event.text or event.claims:
                            deltas.append(event)
                            yield event
            finally:  # An answer that a disconnect or an error cut short is logged too.
                text = "".join(delta.text for delta in deltas) if answer else None
                claim_report = _build_claim_report(context, answer, deltas)
                if self._decision_log:
                    is_from_memory = bool(end and end.is_complete) and _is_from_memory(context, decision, text or "")
                    conversation = context.question.conversation
                    self._decision_log.append_decision(conversation, decision, text, is_from_memory, claim_report)
        yield ResultEvent(_build_result(state, decision, claim_report, text, end))

    async def _find_answer(self, context: RoutingContext) -> RouteAnswer | None:
        for route in self._routes:
            if answer := await route.find_answer(context):
                return answer
        return None


def _build_claim_report(
    context: RoutingContext, answer: RouteAnswer | None, deltas: Sequence[TextDelta]
) -> ClaimReport:
    policy = context.state.claim_policy
    if not policy:
        return ClaimReport()
    withheld_claim_count = context.reply.withheld_claim_count if context.reply else 0
    is_checked = answer.is_model_reply if answer else withheld_claim_count > 0
    return ClaimReport(
        claims=[claim for delta in deltas for claim in delta.claims] if is_checked else None,
        withheld_claim_count=withheld_claim_count,
        claim_threshold=policy.threshold,
    )


def _build_decision(context: RoutingContext, answer: RouteAnswer | None) -> Decision:
    decision = Decision(
        **dict(context.score_result),
        action=answer.action if answer else "abstained",
        sources=[answer.source] if answer and answer.source else [],
        attempts=context.attempts,
    )
    # Error bounds are measured on greedy answers to the probe's own prompt, at scores that reach the threshold.
    is_gate_outcome = decision.action == "abstained" or (decision.action == "answered" and context.is_known)
    if context.state.is_chat or not context.state.options.is_greedy or not is_gate_outcome:
        decision.promise = None
    # The ID is sent before the answer, so it omits a promise that `_build_result` may withdraw.
    promise = decision.promise if decision.action == "answered" and not _has_low_token_limit(context.state) else None
    is_from_memory = _is_from_memory(context, decision, answer="")
    max_error = promise.max_error if promise else None
    decision.id = create_reply_id(ReplyMetadata(decision.action, decision.score, is_from_memory, max_error))
    return decision


def _build_result(
    state: GenerateRequestState,
    decision: Decision,
    claim_report: ClaimReport,
    answer: str | None,
    end: GenerationEnd | None,
) -> GenerateResult:
    result = GenerateResult(
        **dict(decision),
        **dict(claim_report),
        answer=answer,
        finish_reason=end.finish_reason if end else None,
        usage=end.usage if end else Usage(prompt_tokens=len(state.reply_request.prompt.token_ids)),
    )
    if result.finish_reason == "length" and _has_low_token_limit(state):
        result.promise = None
    return result


def _has_low_token_limit(state: GenerateRequestState) -> bool:
    """Return whether `max_tokens` is below that of the answers on which error bounds are measured."""
    return state.reply_request.max_tokens < DEFAULT_MAX_TOKENS


def _is_from_memory(context: RoutingContext, decision: Decision, answer: str) -> bool:
    """Return whether `answer`, which is empty before generation, is greedy and from the question alone."""
    state, conversation = context.state, context.question.conversation
    if decision.action != "answered" or not state.options.is_greedy:
        return False
    if not state.is_chat:
        return True
    if not decision.in_scope or decision.sources or conversation.history:
        return False
    replies = [message.content for message in state.reply_request.messages if message.role == "assistant"]
    texts = [*(document.text for document in conversation.documents), *replies]
    return not is_answer_supplied(conversation.extracted_question, answer, texts)
