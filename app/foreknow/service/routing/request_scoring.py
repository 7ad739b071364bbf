"""Scores a request before its route is chosen: the type of request, and whether the model knows the answer."""

import asyncio
from contextlib import AsyncExitStack

from foreknow.backends.batch import generate_final_output, generate_final_outputs
from foreknow.core.backend import InferenceBackend
from foreknow.protocol.schemas import ScoreResult
from foreknow.service.requests.conversation import select_question
from foreknow.service.requests.generate_state import ChatScope, GatedQuestion, GenerateRequestState
from foreknow.service.routing.context import RoutingContext
from foreknow.service.routing.model_reply import ModelReply

# A score at which a request for a fact is more likely than not. A probe's own threshold may be on either side.
_LIKELY_FACT_SCORE = 0.5
# In fiction or rewriting, only these spans can be claims about the world.
_FICTION_SPAN_KINDS = ("identifier",)


async def score_request(
    backend: InferenceBackend, state: GenerateRequestState, exit_stack: AsyncExitStack
) -> RoutingContext:
    """Run the probes that come before the answer. A reply that shares their prefill is left running."""
    if not state.is_chat:
        reply = await ModelReply.start_own_reply(backend, state, exit_stack)
        score_result = state.question.score_state.build_result(reply.first_output)
        return RoutingContext(state, state.question, score_result, exit_stack, reply)
    if state.chat_scope:
        return await _score_conversation(backend, state, state.chat_scope, exit_stack)
    score_result = await _score_question(backend, state.question)
    scope_score = score_result.signals.scope
    # An unclear request that comes with a text is a task on that text.
    is_unclear = scope_score is not None and scope_score < _LIKELY_FACT_SCORE
    if is_unclear and state.question.conversation.has_inline_context:
        score_result = score_result.model_copy(update={"in_scope": False, "reason": None})
    return RoutingContext(state, state.question, score_result, exit_stack)


async def _score_conversation(
    backend: InferenceBackend, state: GenerateRequestState, scope: ChatScope, exit_stack: AsyncExitStack
) -> RoutingContext:
    """Classify the whole conversation with the `chat-scope` probe, and score its question."""
    reply = None
    if scope.request:
        output = await generate_final_output(backend, scope.request)
    else:
        reply = await ModelReply.start_own_reply(backend, state, exit_stack)
        output = reply.first_output
    threshold = scope.probe.header.calibration.threshold or 0
    may_ask_one_fact = output.score >= min(threshold, _LIKELY_FACT_SCORE)
    question = state.question
    if may_ask_one_fact and len(scope.candidates) > 1:
        question = await _find_question(backend, scope, question)
    score_result = await _score_question(backend, question)
    # Between the two thresholds the `scope` probe decides, which reads the question alone.
    asks_one_fact = output.score >= threshold or (may_ask_one_fact and score_result.in_scope)
    labels = scope.probe.list_positive_outputs(output.scores)
    open_request_labels = [] if asks_one_fact else labels
    is_fiction = "fiction" in open_request_labels
    if is_fiction and reply and reply.checker:
        reply.checker.candidate_kinds = _FICTION_SPAN_KINDS

    score_result = score_result.model_copy(
        update={
            "in_scope": asks_one_fact,
            "reason": score_result.reason if asks_one_fact else None,
            "signals": score_result.signals.model_copy(update={"scope": output.score}),
        }
    )
    asks_for_information = not is_fiction and "small_talk" not in labels
    context = RoutingContext(
        state, question, score_result, exit_stack, reply, asks_for_information=asks_for_information
    )
    if "unknown_subject" in open_request_labels and not is_fiction:
        context.mark_subject_unknown()
    return context


async def _find_question(backend: InferenceBackend, scope: ChatScope, default_question: GatedQuestion) -> GatedQuestion:
    """Return the candidate that, as a chat of its own, looks most like a request for one fact.

    If no single sentence does, `default_question` is returned, which keeps a preamble available as a document.
    """
    requests = await asyncio.to_thread(list, map(scope.build_candidate_request, scope.candidates))
    scores = [output.score for output in await generate_final_outputs(backend, requests)]
    text = select_question(scope.candidates, scores)
    if all(candidate in text for candidate in scope.candidates):  # the whole request
        return default_question
    backend.abort_request(default_question.score_state.engine_request.request_id)  # releases its reservation
    return await asyncio.to_thread(scope.build_question, text)


async def _score_question(backend: InferenceBackend, question: GatedQuestion) -> ScoreResult:
    output = await generate_final_output(backend, question.score_state.engine_request)
    return question.score_state.build_result(output)
