"""Prompts for answering a question from a retrieved passage, shared by training and serving."""

import re
from collections.abc import Sequence
from dataclasses import replace

from foreknow.core.messages import Message, Turn, find_request_indices
from foreknow.core.prompt import EncodedPrompt, PromptConfig
from foreknow.prompts.builder import PromptBuilder, get_common_prefix_length
from foreknow.prompts.tokenizer import Tokenizer
from foreknow.protocol.schemas import Source

_YES_NO_ANSWER = re.compile(r"\W*(yes|no)(?:[,.!]|\s*$)", re.IGNORECASE)


def format_passage_question(passage: Source, question: str) -> str:
    """Format `passage` and `question` as one user message."""
    return f"{_format_passage(passage)}\n\nQuestion: {question}\nShort answer:"


def encode_passage_question(
    builder: PromptBuilder, passage: Source, question: str, history: Sequence[Turn] = ()
) -> EncodedPrompt:
    """Tokenize the prompt for a short answer. Its `question_span` starts after the passage."""
    prompt = builder.encode_question(format_passage_question(passage, question), history)
    other_prompt = builder.encode_question(format_passage_question(passage, "\u00a7"), history)
    span = prompt.question_span
    start = min(get_common_prefix_length(prompt.token_ids, other_prompt.token_ids), span.stop - 1)
    return replace(prompt, question_span=range(start, span.stop))


def encode_checked_text(tokenizer: Tokenizer, prompt: EncodedPrompt, text: str) -> EncodedPrompt:
    """Continue a result of `encode_passage_question` with the non-empty `text`, which becomes its `question_span`."""
    token_ids = [*prompt.token_ids, *tokenizer.encode_answer(text)]
    return replace(prompt, token_ids=token_ids, question_span=range(len(prompt.token_ids), len(token_ids)))


def parse_yes_no(answer: str) -> bool | None:
    """Return True if `answer` opens with the word "yes", False if with "no", and otherwise None."""
    match = _YES_NO_ANSWER.match(answer)
    return match[1].lower() == "yes" if match else None


def insert_passage(messages: Sequence[Message], passage: Source) -> tuple[Message, ...]:
    """Return a chat with `passage` in front of its request. The earlier messages stay cacheable."""
    index = find_request_indices(messages)[0]
    instruction = "Answer briefly, using only this passage. Copy any steps, commands or code exactly."
    content = f"{_format_passage(passage)}\n\n{instruction}\n\n{messages[index].content}"
    return (*messages[:index], replace(messages[index], content=content), *messages[index + 1 :])


def _format_passage(passage: Source) -> str:
    title = f" ({passage.title})" if passage.title else ""
    return f"Passage{title}: {passage.text}"


_FILM_PASSAGE = Source(
    title="Red Harbour", text="Red Harbour is a 1988 thriller written by Paul Imrie and directed by Ana Sorel."
)
_TABLE_PASSAGE = Source(
    title="Kelvo: Options",
    text="Option: --retries | Default: 3 | Meaning: Attempts for each upload\n"
    "Option: --delay | Default: 10 | Meaning: Seconds between attempts",
)
_COMMAND_PASSAGE = Source(
    title="Kelvo: Backups",
    text="Snapshots are never deleted automatically. To delete those older than a week, run:\n"
    "```\nkelvo prune --keep 7d\n```",
)
_ORDERS_PASSAGE = Source(text="Orders ship from our Leeds warehouse. Gift cards are the only items not refunded.")

PASSAGE_PROMPT = PromptConfig(
    system="Answer the question from the passage, in as few words as possible.",
    examples=(
        Turn(format_passage_question(_ORDERS_PASSAGE, "Can I get my money back for a gift card?"), "No"),
        Turn(format_passage_question(_COMMAND_PASSAGE, "How do I remove old snapshots?"), "kelvo prune --keep 7d"),
        Turn(format_passage_question(_FILM_PASSAGE, "Did Red Harbour come out before 1990?"), "Yes"),
        Turn(format_passage_question(_TABLE_PASSAGE, "How long does Kelvo wait before it retries?"), "10 seconds"),
        Turn(format_passage_question(_FILM_PASSAGE, "Who directed Red Harbour?"), "Ana Sorel"),
    ),
    as_question=False,
)
# Without a `grounded` probe, the model must be able to abstain. With this prompt, small models lose correct answers.
ABSTAINING_PASSAGE_PROMPT = PromptConfig(
    system=f"{PASSAGE_PROMPT.system} If the passage does not say, answer Unknown.",
    examples=(
        Turn(format_passage_question(_FILM_PASSAGE, "Who composed the music of Red Harbour?"), "Unknown"),
        *PASSAGE_PROMPT.examples,
    ),
    as_question=False,
)
