"""The route on which a chat is answered from text in the caller's own messages."""

from foreknow.core.backend import InferenceBackend
from foreknow.core.request import EngineRequest
from foreknow.prompts.tokenizer import Tokenizer
from foreknow.protocol.schemas import Source
from foreknow.retrieval.evidence import contains_answer, has_unsupported_literals, mentions_entities
from foreknow.service.output_processor import stream_extracted_answer
from foreknow.service.requests.conversation import Conversation
from foreknow.service.routing.context import RouteAnswer, RoutingContext
from foreknow.service.routing.passage_reader import PassageReader, PassageReadResult, ReadingPolicy
from foreknow.text.passages import compute_relevance_scores, split_into_chunks
from foreknow.text.words import extract_entities

# The `grounded` probe reads one chunk. A reply that sees all messages is correct more often.
_READING_POLICY = ReadingPolicy(threshold_scale=0.3)


class MessagesRoute:
    """Returns the model's own reply if a passage of the messages supports it, or else the answer read from one."""

    def __init__(self, backend: InferenceBackend, reader: PassageReader, tokenizer: Tokenizer) -> None:
        self._backend = backend
        self._reader = reader
        self._tokenizer = tokenizer

    async def find_answer(self, context: RoutingContext) -> RouteAnswer | None:
        if not (context.state.is_chat and context.is_gated) or context.has_attempt("messages"):
            return None
        conversation = context.question.normalized_conversation
        if not (passages := _rank_passages(conversation, require_overlap=context.is_known)):
            return None
        read_result = await self._reader.read_passages(passages, conversation.extracted_question, (), _READING_POLICY)
        answer = await self._build_answer(context, read_result)
        cause = None if answer else read_result.describe_missing_answer()
        context.attempts.append(read_result.to_attempt("messages", cause))
        return answer

    async def _build_answer(self, context: RoutingContext, read_result: PassageReadResult) -> RouteAnswer | None:
        if not (source := read_result.source):
            return None
        request = context.state.reply_request
        reply = await context.start_reply(self._backend)
        await reply.read_until()
        is_fact_withheld = reply.checker and reply.checker.is_first_claim_withheld
        if not is_fact_withheld and await self._is_reply_supported(reply.buffered_text, request, read_result):
            return RouteAnswer("answered", reply.stream_events(), source, is_model_reply=True)
        if not read_result.answer or read_result.is_truncated:
            return None
        prompt_token_count = len(request.prompt.token_ids)
        stream = stream_extracted_answer(read_result.answer, context.state.options, prompt_token_count, self._tokenizer)
        return RouteAnswer("answered", stream, source)

    async def _is_reply_supported(self, reply: str, request: EngineRequest, read_result: PassageReadResult) -> bool:
        if has_unsupported_literals(reply, (message.content for message in request.messages)):
            return False
        if read_result.answer and not contains_answer(reply, read_result.answer):
            return False
        if not self._reader.can_check_text:
            return bool(read_result.answer)
        return await self._reader.is_text_supported(read_result, reply)


def _rank_passages(conversation: Conversation, require_overlap: bool) -> list[Source]:
    """Return the chunks of the caller's documents by decreasing relevance; none unless they name the subject.

    With `require_overlap`, chunks that share no term with the query are left out.
    """
    chunks = [chunk for document in conversation.documents for chunk in split_into_chunks(document)]
    texts = [chunk.text for chunk in chunks]
    if not chunks:
        return []
    entities = extract_entities(conversation.extracted_question)
    if not mentions_entities(Source(text="\n".join(texts)), entities, require_all=False):
        return []
    scores = compute_relevance_scores(conversation.retrieval_query, texts)
    # Of two chunks with equal scores, the later one goes first, since it may correct the earlier one.
    indices = sorted(range(len(chunks)), key=lambda index: (scores[index], index), reverse=True)
    return [chunks[index] for index in indices if scores[index] or not require_overlap]
