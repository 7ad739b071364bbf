"""Conversion of an extracted answer to an answer stream."""

import asyncio

from foreknow.prompts.tokenizer import Tokenizer
from foreknow.protocol.generation import AnswerStream, GenerationEnd, GenerationOptions, TextDelta
from foreknow.protocol.schemas import Usage
from foreknow.text.stop_strings import truncate_at_stop


async def stream_extracted_answer(
    answer: str, options: GenerationOptions, prompt_token_count: int, tokenizer: Tokenizer
) -> AnswerStream:
    """Yield an answer that was read from a passage, cut to the caller's `stop` and `max_tokens`."""
    answer = truncate_at_stop(answer, options.stop)
    token_ids = await asyncio.to_thread(tokenizer.encode_answer, answer)
    kept_ids = token_ids[: options.max_tokens]
    is_truncated = len(kept_ids) < len(token_ids)
    yield TextDelta(tokenizer.decode_answer(kept_ids) if is_truncated else answer)
    usage = Usage(prompt_tokens=prompt_token_count, completion_tokens=len(kept_ids))
    yield GenerationEnd("length" if is_truncated else "stop", usage)
