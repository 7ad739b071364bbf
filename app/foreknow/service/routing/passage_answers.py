"""The response to a request whose passage was read: the short answer, a full reply, or the passage itself."""

import asyncio
import uuid
from dataclasses import replace
from functools import partial

from foreknow.claims.checker import ClaimChecker
from foreknow.config import QUOTATION_LEAD_IN
from foreknow.core.backend import InferenceBackend
from foreknow.core.request import DEFAULT_FEATURE_SPEC, EngineRequest
from foreknow.errors import PromptTooLongError
from foreknow.prompts.passage_prompts import insert_passage, parse_yes_no
from foreknow.protocol.schemas import Source
from foreknow.retrieval.evidence import contains_answer, has_unsupported_literals
from foreknow.service.output_processor import stream_extracted_answer
from foreknow.service.requests.probe_registry import ProbeRegistry
from foreknow.service.routing.context import RouteAnswer, RoutingContext
from foreknow.service.routing.model_reply import ModelReply
from foreknow.service.routing.passage_reader import PassageReader, PassageReadResult

# A chat gets a quotation instead of a short answer with a lower `PassageReadResult.answer_score`.
_MIN_CHAT_ANSWER_SCORE = 0.6
_MIN_CHAT_YES_NO_SCORE = 0.85


class PassageAnswerBuilder:
    """Gives a request for one fact its short answer, and any other chat a reply that is checked against the passage."""

    def __init__(self, backend: InferenceBackend, registry: ProbeRegistry, reader: PassageReader) -> None:
        self._backend = backend
        self._registry = registry
        self._reader = reader

    async def build_answer(self, context: RoutingContext, read_result: PassageReadResult) -> RouteAnswer | None:
        """Return the answer from a usable `read_result`, or None if `/generate` finds no short one there."""
        source, text = read_result.source, read_result.answer
        assert source
        if context.state.is_chat:
            needs_reply = read_result.is_truncated or not (context.asks_one_fact or read_result.is_yes_no)
            if needs_reply and (reply := await self._start_reply(context, source, read_result)):
                context.reply = reply
                return RouteAnswer("looked_up", reply.stream_events(), source, is_model_reply=True)
            min_score = _MIN_CHAT_ANSWER_SCORE if parse_yes_no(text) is None else _MIN_CHAT_YES_NO_SCORE
            if needs_reply or not text or read_result.answer_score < min_score:
                text = f"{QUOTATION_LEAD_IN}\n\n{source.text}"
        elif read_result.is_truncated:
            return None
        options, tokenizer = context.state.options, self._registry.tokenizer
        stream = stream_extracted_answer(text, options, read_result.prompt_token_count, tokenizer)
        return RouteAnswer("looked_up", stream, source)

    async def _start_reply(
        self, context: RoutingContext, source: Source, read_result: PassageReadResult
    ) -> ModelReply | None:
        """Start a reply to the caller's messages and `source`.

        Returns:
            The reply, buffered until it has stated the short answer. None if it can't be checked, or if a part is
            withheld before that, since the remaining steps would mislead.
        """
        policy = context.state.claim_policy
        if not (policy and self._reader.can_check_text):
            return None
        try:
            request = await asyncio.to_thread(self._build_request, context.state.reply_request, source)
        except PromptTooLongError:
            return None
        self._backend.abort_request(context.state.reply_request.request_id)
        checker = ClaimChecker(policy, request.messages, partial(self._is_segment_supported, request, read_result))
        reply = await ModelReply.start_request(self._backend, request, checker, context.exit_stack)
        if policy.withholds_text:

            def has_answer() -> bool:
                return bool(read_result.answer) and contains_answer(reply.buffered_text, read_result.answer)

            await reply.read_until(lambda: checker.withheld_claim_count or has_answer())
            if not checker.has_text or (checker.withheld_claim_count and not has_answer()):
                self._backend.abort_request(request.request_id)
                return None
        return reply

    async def _is_segment_supported(self, request: EngineRequest, read_result: PassageReadResult, text: str) -> bool:
        supplied_texts = (message.content for message in request.messages if message.role != "assistant")
        if has_unsupported_literals(text, supplied_texts):
            return False
        return await self._reader.is_text_supported(read_result, text)

    def _build_request(self, reply_request: EngineRequest, source: Source) -> EngineRequest:
        messages = insert_passage(reply_request.messages, source)
        prompt = self._registry.passage_prompt_builder.encode_messages(messages)
        return replace(
            reply_request,
            prompt=prompt,
            messages=messages,
            feature_spec=DEFAULT_FEATURE_SPEC,
            scorer=None,
            max_tokens=min(reply_request.max_tokens, self._registry.max_model_length - len(prompt.token_ids)),
            stream=True,  # Sentences are checked while later ones are decoded.
            cache_write_keys=(),
            is_follow_up=True,
            request_id=uuid.uuid4().hex,
        )
