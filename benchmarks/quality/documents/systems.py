"""The systems that answer the questions: foreknow, and plain retrieval-augmented generation."""

from benchmarks.quality.documents.questions import DocumentQuestion
from benchmarks.quality.lookup_service import generate_chat_reply, generate_ungated_text
from benchmarks.quality.reply_cache import Reply
from foreknow.core.messages import Message
from foreknow.protocol.schemas import Source
from foreknow.service.gate_service import GateService

_FOREKNOW_MAX_TOKENS = 160
_BASELINE_MAX_TOKENS = 100
_BASELINE_INSTRUCTION = "Answer the question briefly from the passages above."
_ABSTAINING_BASELINE_INSTRUCTION = (
    'Answer the question from the passages above. If they do not contain the answer, say only "I don\'t know."'
)


def generate_foreknow_reply(service: GateService, question: DocumentQuestion, product_name: str) -> Reply:
    """Send `question` as a chat to `service`, which searches the question's documentation set."""
    messages = _build_messages(question, product_name, question.text)
    return Reply.from_result(generate_chat_reply(service, messages, _FOREKNOW_MAX_TOKENS))


def generate_baseline_reply(
    service: GateService, passages: list[Source], question: DocumentQuestion, product_name: str, may_abstain: bool
) -> Reply:
    """Answer from `passages` with no gate or check. All of them are the reply's sources."""
    paragraphs = [f"Passage {number} ({passage.title}):\n{passage.text}" for number, passage in enumerate(passages, 1)]
    instruction = _ABSTAINING_BASELINE_INSTRUCTION if may_abstain else _BASELINE_INSTRUCTION
    user_text = "\n\n".join([*paragraphs, instruction, f"Question: {question.text}"])
    prompt_builder = service.registry.get_prompt_builder(service.registry.probes["knows"])
    prompt = prompt_builder.encode_messages(_build_messages(question, product_name, user_text))
    return Reply(answer=generate_ungated_text(service, prompt, _BASELINE_MAX_TOKENS), sources=passages)


def _build_messages(question: DocumentQuestion, product_name: str, user_text: str) -> list[Message]:
    system_message = Message("system", f"You are the support assistant for {product_name}.")
    return [*([system_message] if question.has_system_prompt else []), Message("user", user_text)]
