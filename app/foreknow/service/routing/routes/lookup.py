"""The routes on which the answer is read from retrieved passages."""

import asyncio
from collections.abc import Sequence

from foreknow.errors import RemoteError
from foreknow.protocol.schemas import Source
from foreknow.retrieval.base import RankedPassage, Reranker, Retriever
from foreknow.retrieval.evidence import contains_answer, find_homonym_passages
from foreknow.retrieval.ranking import find_relevant_passages
from foreknow.service.requests.conversation import Conversation
from foreknow.service.routing.context import RouteAnswer, RoutingContext
from foreknow.service.routing.passage_answers import PassageAnswerBuilder
from foreknow.service.routing.passage_reader import PassageReader, PassageReadResult, ReadingPolicy

# Values of `RankedPassage.relevance`, chosen on the development sets of the documents benchmark.
_MIN_RELEVANCE = 0.001  # for a passage to be read
_CLEAR_RELEVANCE = 0.02  # for a passage to be read although the model would answer from memory
_SAME_TOPIC_RELEVANCE = 0.5  # for an open request to count as one about the documents
_SHORT_ANSWER_POLICY = ReadingPolicy(final_support=0.9)
_CHAT_POLICY = ReadingPolicy(usable_support=0.5, final_support=0.9)  # A chat can quote a passage.


class LookupRoute:
    """Searches `retriever` for at most `timeout` seconds, and returns an answer that a passage supports."""

    def __init__(
        self,
        retriever: Retriever,
        reranker: Reranker | None,
        timeout: float,
        reader: PassageReader,
        answer_builder: PassageAnswerBuilder,
    ) -> None:
        self._retriever = retriever
        self._reranker = reranker
        self._timeout = timeout
        self._reader = reader
        self._answer_builder = answer_builder

    async def find_answer(self, context: RoutingContext) -> RouteAnswer | None:
        # A reply whose opening passed the claim check is not about something that the model doesn't know.
        checker = context.reply.checker if context.reply else None
        has_partial_reply = (
            not context.asks_one_fact and checker and checker.has_text and not checker.is_opening_withheld
        )
        if context.state.on_unsure != "lookup" or has_partial_reply or context.has_attempt("lookup"):
            return None
        passages = await self._search_passages(context)
        return None if passages is None else await self._answer_from_passages(context, passages)

    async def _search_passages(self, context: RoutingContext) -> list[RankedPassage] | None:
        """Return the passages for the question, or None after recording that the search failed."""
        query = context.question.conversation.retrieval_query
        try:
            async with asyncio.timeout(self._timeout):
                return await find_relevant_passages(self._retriever, self._reranker, query)
        except (RemoteError, TimeoutError) as error:
            context.record_failure("lookup", str(error) or f"The lookup timed out after {self._timeout:g} s")
            return None

    async def _answer_from_passages(
        self, context: RoutingContext, ranked_passages: Sequence[RankedPassage]
    ) -> RouteAnswer | None:
        conversation = context.question.normalized_conversation
        subject_names = self._retriever.find_subject_names(conversation.retrieval_query)
        passages = [
            passage.source
            for passage in ranked_passages
            if passage.relevance >= _MIN_RELEVANCE
            and conversation.is_passage_relevant(passage.source, not self._reader.has_probe, subject_names)
        ]
        policy = _CHAT_POLICY if context.state.is_chat else _SHORT_ANSWER_POLICY
        read_result = await self._reader.read_passages(passages, conversation.question, conversation.history, policy)
        answer = None
        cause = read_result.describe_missing_answer() if ranked_passages else "Nothing was found"
        if await self._has_conflicting_homonym(read_result, passages, conversation):
            cause = "Several subjects have this name, and their passages give different answers"
        elif policy.is_usable(read_result):
            answer = await self._answer_builder.build_answer(context, read_result)
        context.attempts.append(read_result.to_attempt("lookup", None if answer else cause))
        return answer

    async def _has_conflicting_homonym(
        self, read_result: PassageReadResult, passages: Sequence[Source], conversation: Conversation
    ) -> bool:
        """Among subjects with the same name, the ranking is no more than a guess, so their answers must agree."""
        if not (read_result.answer and read_result.source):
            return False
        homonym_passages = find_homonym_passages(read_result.source, passages, conversation.retrieval_query)
        homonym_result = await self._reader.read_passages(
            homonym_passages, conversation.question, conversation.history, ReadingPolicy()
        )
        read_result.computed_token_count += homonym_result.computed_token_count
        first, second = read_result.answer, homonym_result.answer
        if not second:  # The probe may find that a passage answers, and still doubt the model's wording.
            return self._reader.has_probe and homonym_result.source is not None
        return not (contains_answer(first, second) or contains_answer(second, first))


class DocumentsRoute(LookupRoute):
    """Searches a local corpus for a chat before the model may answer from memory."""

    async def find_answer(self, context: RoutingContext) -> RouteAnswer | None:
        if not context.state.is_chat or context.state.on_unsure != "lookup" or not context.asks_for_information:
            return None
        passages = await self._search_passages(context)
        names_subject = bool(self._retriever.find_subject_names(context.question.conversation.retrieval_query))
        relevance = passages[0].relevance if passages else 0
        if not (names_subject or relevance >= _CLEAR_RELEVANCE or context.is_stopped):
            return None
        answer = None if passages is None else await self._answer_from_passages(context, passages)
        is_same_topic = bool(self._reranker) and relevance >= _SAME_TOPIC_RELEVANCE and not context.asks_one_fact
        if not answer and (names_subject or is_same_topic):
            context.mark_subject_unknown()  # The model's memory of what the documents are about would be a guess.
        return answer
