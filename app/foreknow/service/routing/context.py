"""The interface of a route, and the per-request state that routes share."""

import logging
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Protocol

from foreknow.core.backend import InferenceBackend
from foreknow.protocol.generation import AnswerStream
from foreknow.protocol.schemas import Action, Attempt, AttemptRoute, ScoreResult, Source
from foreknow.service.requests.generate_state import GatedQuestion, GenerateRequestState
from foreknow.service.routing.model_reply import ModelReply

logger = logging.getLogger(__name__)


@dataclass
class RoutingContext:
    """A scored request on its way through the routes.

    Attributes:
        state: The validated request.
        question: The question that `score_result` belongs to.
        score_result: The probes' verdict.
        exit_stack: Closed when the request ends or is cancelled. A route registers its open streams here.
        reply: Set once the model's own reply has started, so that it is generated only once.
        has_unknown_subject: The model doesn't know what the request is about.
        asks_for_information: The request is neither small talk nor fiction.
        attempts: The routes other than memory that were tried, in order.
    """

    state: GenerateRequestState
    question: GatedQuestion
    score_result: ScoreResult
    exit_stack: AsyncExitStack
    reply: ModelReply | None = None
    has_unknown_subject: bool = False
    asks_for_information: bool = True
    attempts: list[Attempt] = field(default_factory=list)

    @property
    def is_known(self) -> bool:
        """Whether the score reaches the threshold, and the subject is not unknown."""
        return self.score_result.verdict == "knows" and not self.has_unknown_subject

    @property
    def asks_one_fact(self) -> bool:
        return self.score_result.in_scope or not self.state.is_chat

    @property
    def is_gated(self) -> bool:
        """Whether the model's reply is withheld as a whole, unless `is_known`."""
        return self.state.on_unsure != "answer" and (self.asks_one_fact or self.has_unknown_subject)

    @property
    def is_stopped(self) -> bool:
        """Whether the model may not answer from memory."""
        return self.is_gated and not self.is_known

    @property
    def may_stop_early(self) -> bool:
        """False if a threshold of 0 asks for every reply."""
        policy = self.state.claim_policy
        return self.score_result.threshold != 0 and not (policy and policy.threshold == 0)

    def has_attempt(self, route: AttemptRoute) -> bool:
        return any(attempt.route == route for attempt in self.attempts)

    def mark_subject_unknown(self) -> None:
        """Withhold the model's own reply as a whole, if `may_stop_early`."""
        if self.may_stop_early:
            self.has_unknown_subject = True
            self.score_result = self.score_result.model_copy(update={"reason": "unknown_subject"})

    async def start_reply(self, backend: InferenceBackend) -> ModelReply:
        """Return the model's own reply, which is started on the first call."""
        self.reply = self.reply or await ModelReply.start_own_reply(backend, self.state, self.exit_stack)
        return self.reply

    def record_failure(self, route: AttemptRoute, cause: str) -> None:
        """Log that `route` failed, and add the attempt. The caller sees `cause`."""
        logger.warning("%s", cause)
        self.attempts.append(Attempt(route=route, outcome="failed", cause=cause))


@dataclass(frozen=True)
class RouteAnswer:
    """The answer that a route found, and the passage that supports it, if any.

    `is_model_reply` says that `stream` is that of `RoutingContext.reply`, whose claims can be checked.
    """

    action: Action
    stream: AnswerStream
    source: Source | None = None
    is_model_reply: bool = False


class Route(Protocol):
    """One way of answering a question."""

    async def find_answer(self, context: RoutingContext) -> RouteAnswer | None:
        """Return an answer, or None if this route doesn't apply or finds none, so that the next one is tried."""
