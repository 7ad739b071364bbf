"""The routes on which the model answers from its own knowledge."""

from foreknow.claims.checker import ClaimChecker
from foreknow.core.backend import InferenceBackend
from foreknow.service.routing.context import RouteAnswer, RoutingContext


class MemoryRoute:
    """Returns the model's own reply, unless the gate stops it or a claim is withheld before any text can be sent."""

    def __init__(self, backend: InferenceBackend) -> None:
        self._backend = backend

    async def find_answer(self, context: RoutingContext) -> RouteAnswer | None:
        state = context.state
        if not context.is_stopped:
            reply = await context.start_reply(self._backend)
            if (checker := reply.checker) and state.claim_policy and state.claim_policy.withholds_text:
                await reply.read_until(lambda: _is_action_final(context, checker))
            if not reply.withheld_claim_count:
                return RouteAnswer("answered", reply.stream_events(), is_model_reply=True)
            if reply.checker and _has_remainder(context, reply.checker):
                return None
        self._backend.abort_request(state.reply_request.request_id)  # frees the engine before a slower route runs
        return None


class RemainderRoute:
    """Returns what is left of a reply with withheld claims, if anything is. It comes after the other routes."""

    async def find_answer(self, context: RoutingContext) -> RouteAnswer | None:
        reply = context.reply
        if not (reply and (checker := reply.checker) and _has_remainder(context, checker)):
            return None
        await reply.read_until(lambda: checker.has_text)
        return RouteAnswer("answered", reply.stream_events(), is_model_reply=True) if checker.has_text else None


def _is_action_final(context: RoutingContext, checker: ClaimChecker) -> bool:
    """Return whether enough of the reply is buffered to choose its route."""
    if checker.withheld_claim_count:
        return True
    # A request for a fact is not answered by an opening such as "Sure!".
    return context.state.options.stream and (checker.has_claim if context.asks_one_fact else checker.has_text)


def _has_remainder(context: RoutingContext, checker: ClaimChecker) -> bool:
    """Return whether the rest of the reply may be sent. Once the fact that was asked for is withheld, it may not."""
    is_fact_withheld = context.asks_one_fact and checker.is_first_claim_withheld
    return bool(checker.withheld_claim_count) and not (context.is_stopped or is_fact_withheld)
