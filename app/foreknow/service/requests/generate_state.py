"""Validated requests of `/generate` and chat."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from foreknow.claims.checker import ClaimPolicy
from foreknow.core.request import EngineRequest
from foreknow.probe.probe import Probe
from foreknow.protocol.generation import GenerationOptions
from foreknow.protocol.schemas import OnUnsure
from foreknow.service.requests.conversation import Conversation
from foreknow.service.requests.score_state import ScoreRequestState


@dataclass(frozen=True)
class GatedQuestion:
    """The question whose score decides a request's route.

    Attributes:
        conversation: The question and its context, as the caller typed them.
        normalized_conversation: The same with normalized capitalization, which entity extraction relies on.
        score_state: The request to score it.
    """

    conversation: Conversation
    normalized_conversation: Conversation
    score_state: ScoreRequestState


@dataclass(frozen=True, kw_only=True)
class ChatScope:
    """What it takes to classify a chat, and to find its question. The two functions tokenize, so they are CPU-bound.

    Attributes:
        probe: The `chat-scope` probe.
        request: Scores the whole conversation. None if the reply's own prefill does.
        candidates: The parts of the latest request that may be its question.
        build_candidate_request: Returns the request that scores one of them as a chat of its own.
        build_question: Returns the question to gate on, for one of them.
    """

    probe: Probe
    request: EngineRequest | None
    candidates: list[str]
    build_candidate_request: Callable[[str], EngineRequest]
    build_question: Callable[[str], GatedQuestion]


@dataclass(frozen=True, kw_only=True)
class GenerateRequestState:
    """A request for an answer.

    Attributes:
        question: The question to gate on, unless `chat_scope` finds another.
        reply_request: Generates the model's own reply. For `/generate` it is the scoring request too, so that one
            prefill serves both.
        options: As the caller gave them, without the defaults that suit only the gated model.
        on_unsure: The first route to try below the threshold.
        is_chat: Whether the reply has the caller's prompt, so that `question` is scored in a separate pass.
        chat_scope: None for `/generate`, and without a `chat-scope` probe.
        claim_policy: None if the reply can't be checked.
    """

    question: GatedQuestion
    reply_request: EngineRequest
    options: GenerationOptions
    on_unsure: OnUnsure
    is_chat: bool = False
    chat_scope: ChatScope | None = None
    claim_policy: ClaimPolicy | None = None

    @property
    def engine_requests(self) -> list[EngineRequest]:
        """The requests that run if the model answers from memory, for admission control."""
        if not self.is_chat:
            return [self.reply_request]
        scope_requests = [self.chat_scope.request] if self.chat_scope and self.chat_scope.request else []
        return [*scope_requests, self.question.score_state.engine_request, self.reply_request]

    def with_cache_keys(self, read_keys: tuple[str, ...], write_keys: tuple[str, ...]) -> Self:
        """Return a copy whose reply uses the prefix cache under these keys."""
        reply_request = replace(self.reply_request, cache_read_keys=read_keys, cache_write_keys=write_keys)
        return replace(self, reply_request=reply_request)
