"""Extraction of an answer from passages, which the model reads one at a time, and checks of answers against them."""

import asyncio
import math
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace

from foreknow.backends.batch import generate_final_output
from foreknow.config import DEFAULT_MAX_TOKENS
from foreknow.core.backend import InferenceBackend
from foreknow.core.messages import Turn
from foreknow.core.outputs import EngineOutput
from foreknow.core.request import EngineRequest, SamplingParams
from foreknow.errors import PromptTooLongError
from foreknow.prompts.passage_prompts import (
    encode_checked_text,
    encode_passage_question,
    format_passage_question,
    parse_yes_no,
)
from foreknow.protocol.schemas import Attempt, AttemptOutcome, AttemptRoute, Source
from foreknow.retrieval.evidence import extract_supported_answer
from foreknow.service.requests.probe_registry import ProbeRegistry

MAX_PASSAGES = 3
# A passage that merely shares a question's words reads as "yes", so that answer needs a higher score for the passage.
_MIN_YES_SUPPORT = 0.9
# Below the threshold of `is_supported`, because the passage was accepted and has the answer's names and numbers.
_MIN_ANSWER_SCORE = 0.25


@dataclass(frozen=True, kw_only=True)
class ReadingPolicy:
    """How the `grounded` probe's score for a passage is used.

    Attributes:
        threshold_scale: Multiplies the probe's threshold, below which no answer is decoded.
        usable_support: From this score, a passage is usable even if it gives no short answer.
        final_support: From this score, a usable passage ends the reading. Below it, a later one may score higher.
    """

    threshold_scale: float = 1
    usable_support: float = math.inf
    final_support: float = 0

    def is_usable(self, reading: PassageReadResult) -> bool:
        return bool(reading.answer) or (reading.source is not None and (reading.support or 0) >= self.usable_support)


@dataclass
class PassageReadResult:
    """The outcome of reading passages.

    Attributes:
        answer: The short answer, or "" if no passage supports one.
        answer_score: The `grounded` probe's probability for `answer`; 1 if it has no output for it.
        is_yes_no: Whether the model replied with "yes" or "no" alone.
        is_truncated: Whether `answer` is only the start of an answer that is not short.
        source: The passage that supports `answer`. Without an answer, the best that the model was allowed to read.
        request: The request that read `source`.
        support: The `grounded` probe's score for `source`, or else its highest score.
        computed_token_count: All tokens that were prefilled or generated.
    """

    answer: str = ""
    answer_score: float = 1
    is_yes_no: bool = False
    is_truncated: bool = False
    source: Source | None = None
    request: EngineRequest | None = None
    support: float | None = None
    computed_token_count: int = 0

    @property
    def prompt_token_count(self) -> int:
        return len(self.request.prompt.token_ids) if self.request else 0

    def to_attempt(self, route: AttemptRoute, cause: str | None) -> Attempt:
        """Describe the reading to the caller. `cause` says why it gave no answer, and is None if it gave one."""
        outcome: AttemptOutcome = "no_answer" if cause else "answered"
        return Attempt(
            route=route, outcome=outcome, cause=cause, support=self.support, tokens=self.computed_token_count
        )

    def describe_missing_answer(self) -> str:
        """Return why some retrieved passages gave no answer."""
        if self.computed_token_count:
            return "No passage holds the answer"
        return "No passage is about the question's subject"


class PassageReader:
    """Reads passages with `backend`. A `grounded` probe in `registry` rejects a passage before any token is decoded.

    Attributes:
        can_check_text: Whether that probe also has the output that `is_text_supported` needs.
    """

    def __init__(self, backend: InferenceBackend, registry: ProbeRegistry) -> None:
        self._backend = backend
        self._registry = registry
        self._probe = probe = registry.grounded_probe
        self._min_score = registry.resolve_threshold(probe).min_score if probe else 0.0
        self.can_check_text = bool(probe and "is_supported" in probe.extra_output_names)

    @property
    def has_probe(self) -> bool:
        return self._probe is not None

    async def read_passages(
        self, passages: Sequence[Source], question: str, history: Sequence[Turn], policy: ReadingPolicy
    ) -> PassageReadResult:
        """Read `passages` in order, and return the usable reading with the highest score. The first wins a tie.

        Args:
            passages: Chunks, by decreasing relevance; only the first `MAX_PASSAGES` are read.
            question: What the model is asked.
            history: The earlier turns that `question` depends on.
        """
        result, min_score = PassageReadResult(), policy.threshold_scale * self._min_score
        for passage in passages[:MAX_PASSAGES]:
            try:
                request = await asyncio.to_thread(self._build_request, passage, question, history, min_score)
            except PromptTooLongError:
                continue
            output = await generate_final_output(self._backend, request)
            reading = PassageReadResult(
                source=passage if output.completions else None,
                request=request,
                support=output.score if self._probe else None,
                computed_token_count=request.prompt.suffix_length,
            )
            if output.completions:
                await self._extract_answer(reading, passage, question, output)
            token_count = result.computed_token_count + reading.computed_token_count
            result = max(result, reading, key=lambda item: (policy.is_usable(item), item.support or 0))
            result.computed_token_count = token_count
            if policy.is_usable(result) and (result.support is None or result.support >= policy.final_support):
                break
        return result

    async def is_text_supported(self, read_result: PassageReadResult, text: str) -> bool:
        """Return whether `read_result.source` supports `text` as a reply to the question, or as a part of one."""
        assert self._probe
        return await self._score_text(read_result, text) >= self._probe.get_output_threshold("is_supported")

    async def _score_text(self, read_result: PassageReadResult, text: str) -> float:
        probe, read_request = self._probe, read_result.request
        assert probe and read_request
        prompt = await asyncio.to_thread(encode_checked_text, self._registry.tokenizer, read_request.prompt, text)
        if not prompt.question_span or len(prompt.token_ids) > self._registry.max_model_length:
            return 0
        request = EngineRequest(
            prompt,
            probe.feature_spec,
            probe.compute_scores,
            cache_read_keys=read_request.cache_write_keys,
            is_follow_up=True,
        )
        output = await generate_final_output(self._backend, request)
        read_result.computed_token_count += len(prompt.question_span)
        return probe.get_output_score("is_supported", output.scores)

    async def _extract_answer(
        self, reading: PassageReadResult, passage: Source, question: str, output: EngineOutput
    ) -> None:
        """Set `reading.answer` to the answer in `output`, if `passage` supports it."""
        (completion,) = output.completions
        reading.computed_token_count += completion.token_count
        if parse_yes_no(completion.text) is not None:
            reading.is_yes_no = len(completion.text.split()) == 1
            self._judge_yes_no(reading, output.scores)
            return
        reading.is_truncated = not completion.is_complete
        answer = extract_supported_answer(passage, question, completion.text, not self.can_check_text)
        if answer and self.can_check_text:
            reading.answer_score = await self._score_text(reading, answer)
        if reading.answer_score >= _MIN_ANSWER_SCORE:
            reading.answer = answer

    def _judge_yes_no(self, reading: PassageReadResult, scores: Sequence[float]) -> None:
        """Set `reading.answer` to the probe's choice, unless it is unsure. A small model often ignores a negation."""
        probe = self._probe
        if probe and "is_yes" in probe.extra_output_names:
            probability = probe.get_output_score("is_yes", scores)
            if probability >= 0.5 and scores[0] < _MIN_YES_SUPPORT:
                reading.source = None
                return
            reading.answer_score = max(probability, 1 - probability)
            if reading.answer_score >= probe.get_output_threshold("is_yes"):
                reading.answer = "Yes" if probability >= 0.5 else "No"

    def _build_request(
        self, passage: Source, question: str, history: Sequence[Turn], min_score: float
    ) -> EngineRequest:
        builder = self._registry.passage_prompt_builder
        request = EngineRequest(
            encode_passage_question(builder, passage, question, history),
            sampling_params=(SamplingParams(),),
            max_tokens=DEFAULT_MAX_TOKENS,
            messages=tuple(builder.build_messages(format_passage_question(passage, question), history)),
            # No other caller knows this key, so the checks reuse the passage's KV cache without a timing channel.
            cache_write_keys=(uuid.uuid4().hex,) if self.can_check_text else (),
            is_follow_up=True,
        )
        if not (probe := self._probe):
            return request
        return replace(request, feature_spec=probe.feature_spec, scorer=probe.compute_scores, min_score=min_score)
