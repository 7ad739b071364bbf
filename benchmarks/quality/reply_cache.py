"""Resumable storage of a benchmark's raw replies, so that they can be graded again without the model."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Self

import xxhash
from pydantic import BaseModel

from foreknow import GenerateResult
from foreknow.core.backend import InferenceBackend
from foreknow.progress import track_progress
from foreknow.protocol.schemas import Source
from foreknow_training.extraction.jsonl_cache import CacheEntry, JsonlCache

_CONCURRENCY = 4


class Reply(BaseModel):
    """What a system replied. `answer` is None after an abstention, and `result` is None for a baseline."""

    answer: str | None
    sources: list[Source] = []
    result: GenerateResult | None = None

    @classmethod
    def from_result(cls, result: GenerateResult) -> Self:
        return cls(answer=result.answer, sources=result.sources, result=result)


class StoredReply(CacheEntry, Reply):
    """One line of a `ReplyCache`.

    Attributes:
        computed_tokens: The tokens that the backend prefilled or generated since the previous line. Requests overlap,
            so only the mean over a run is meaningful.
    """

    question_text: str
    computed_tokens: int


class ReplyCache:
    """The replies of one `model` under one `variant` of a benchmark, in a JSONL file in `output_directory`."""

    def __init__(self, output_directory: Path, model: str, variant: str) -> None:
        output_directory.mkdir(parents=True, exist_ok=True)
        self.path = output_directory / f"{Path(model).name}.{variant}.jsonl"
        self._variant = variant
        self._cache = JsonlCache(self.path, StoredReply, _hash_text(model))

    def __getitem__(self, question: str) -> StoredReply:
        return self._cache.entries[_hash_text(question)]

    def list_missing_questions(self, questions: Iterable[str]) -> list[str]:
        """Return the distinct `questions` that have no stored reply."""
        return [question for question in dict.fromkeys(questions) if _hash_text(question) not in self._cache.entries]

    def generate_replies(
        self, questions: Iterable[str], generate_reply: Callable[[str], Reply], backend: InferenceBackend
    ) -> None:
        """Call `generate_reply` concurrently on the missing `questions`, and store each reply as it arrives."""
        token_count = _count_computed_tokens(backend)
        executor = ThreadPoolExecutor(_CONCURRENCY)
        try:
            futures = {executor.submit(generate_reply, text): text for text in self.list_missing_questions(questions)}
            for future in track_progress(as_completed(futures), self._variant, len(futures)):
                previous_token_count, token_count = token_count, _count_computed_tokens(backend)
                self._cache.add_entry(
                    StoredReply(
                        question=_hash_text(futures[future]),
                        setup=self._cache.setup_hash,
                        question_text=futures[future],
                        computed_tokens=token_count - previous_token_count,
                        **dict(future.result()),
                    )
                )
        finally:
            executor.shutdown(cancel_futures=True)


def _count_computed_tokens(backend: InferenceBackend) -> int:
    stats = backend.get_stats()
    return stats.prompt_token_count + stats.generated_token_count


def _hash_text(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())
