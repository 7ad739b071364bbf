"""`Gate`: the synchronous Python API."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing
from os import PathLike
from typing import Any, Self, Unpack, overload

from foreknow.config import DEFAULT_RERANKER, DType, Limits, Routes, ServiceConfig
from foreknow.core.features import FloatArray
from foreknow.probe.probe import Probe
from foreknow.protocol.feedback import FeedbackRequest
from foreknow.protocol.generation import TextDelta
from foreknow.protocol.schemas import (
    GenerateOptions,
    GenerateRequest,
    GenerateResult,
    ScoreOptions,
    ScoreRequest,
    ScoreResult,
    StreamEvent,
    VerifyOptions,
    VerifyRequest,
    VerifyResult,
)
from foreknow.service.events import DecisionEvent, EventStream, ResultEvent, ServiceEvent, collect_result
from foreknow.service.gate_service import GateService
from foreknow.service.requests.generate_state import GenerateRequestState

type PathArgument = str | PathLike[str]


class Gate:
    """Holds a model and its probes in this process. Thread-safe; calls from several threads share batches.

    Args:
        model: A Hugging Face Hub name or a directory. The default is the probes' model.
        probe: Probe files, directories, `hf://` URIs or bundled names. The default is the model's bundled probes.
        threshold: The default lowest score that is answered.
        max_error: In place of `threshold`: the default highest error rate of the answers.
        claim_threshold: The default lowest score of a claim that is returned.
        device: A torch device, or "auto".
        dtype: The numeric type, or "auto".
        draft_model: A small model for speculative decoding in int8, or "auto" or "none". It never changes a reply.
        reranker: The cross-encoder that ranks the passages of `lookup`, or "none".
        limits: The limits on requests.
        trust_remote_code: Whether to run the Python files that come with the model.
        **routes: The routing options of `foreknow serve`, such as `lookup`, `fallback` and `log`.

    Raises:
        ForeknowError: A setting is invalid, or the model or a probe can't be loaded.
    """

    def __init__(
        self,
        model: PathArgument | None = None,
        probe: PathArgument | Sequence[PathArgument] | None = None,
        *,
        threshold: float | None = None,
        max_error: float | None = None,
        claim_threshold: float | None = None,
        device: str = "auto",
        dtype: DType = "auto",
        draft_model: PathArgument = "auto",
        reranker: PathArgument = DEFAULT_RERANKER,
        limits: Limits | None = None,
        trust_remote_code: bool = False,
        **routes: Any,
    ) -> None:
        from foreknow.service.startup import load_service  # imports the PyTorch backend

        config = ServiceConfig(
            model=str(model) if model else None,
            probe_paths=[probe] if isinstance(probe, str | PathLike) else probe or (),
            threshold=threshold,
            max_error=max_error,
            claim_threshold=claim_threshold,
            device=device,
            dtype=dtype,
            draft_model=str(draft_model),
            reranker=str(reranker),
            trust_remote_code=trust_remote_code,
            limits=limits or Limits(),
            routes=Routes(**routes),
        )
        self.service = load_service(config)

    @classmethod
    def from_service(cls, service: GateService) -> Self:
        """Wrap an existing `service`, which may have any backend. Closing the gate closes it."""
        gate = cls.__new__(cls)
        gate.service = service
        return gate

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def model(self) -> str:
        """The model's name."""
        return self.service.model_name

    @property
    def probes(self) -> Mapping[str, Probe]:
        """The loaded probes, by name."""
        return self.service.registry.probes

    def close(self) -> None:
        """Release the model. Calls that are still running raise an error."""
        self.service.close()

    @overload
    def score(self, question: str, **options: Unpack[ScoreOptions]) -> ScoreResult: ...

    @overload
    def score(self, question: list[str], **options: Unpack[ScoreOptions]) -> list[ScoreResult]: ...

    def score(self, question: str | list[str], **options: Unpack[ScoreOptions]) -> ScoreResult | list[ScoreResult]:
        """Estimate whether the model would answer a question, or each of a list, correctly. Generates no token."""
        states = self.service.input_processor.process_score_request(ScoreRequest.from_arguments(question, **options))
        results = list(self.service.iterate_scores(states))
        return results[0] if isinstance(question, str) else results

    def generate(self, question: str, **options: Unpack[GenerateOptions]) -> GenerateResult:
        """Answer if the score reaches the threshold; otherwise try the configured routes, or abstain."""
        request = GenerateRequest.from_non_streaming_arguments(question, **options)
        events = self._generate_events(self.service.input_processor.process_generate_request(request))
        return self.service.event_loop.run_until_complete(collect_result(events))

    def stream(self, question: str, **options: Unpack[GenerateOptions]) -> Iterator[StreamEvent]:
        """As `generate`, but yield a `Decision`, then the answer as strings, then a `GenerateResult`."""
        request = GenerateRequest.from_arguments(question, **options, stream=True)
        events = self._generate_events(self.service.input_processor.process_generate_request(request))
        return (_unwrap_event(event) for event in self.service.event_loop.iterate_blocking(events))

    @overload
    def verify(self, statement: str, **options: Unpack[VerifyOptions]) -> VerifyResult: ...

    @overload
    def verify(self, statement: list[str], **options: Unpack[VerifyOptions]) -> list[VerifyResult]: ...

    def verify(self, statement: str | list[str], **options: Unpack[VerifyOptions]) -> VerifyResult | list[VerifyResult]:
        """Estimate whether the model represents a statement, or each of a list, as true. Generates no token."""
        states = self.service.input_processor.process_verify_request(VerifyRequest.from_arguments(statement, **options))
        results = list(self.service.iterate_scores(states))
        return results[0] if isinstance(statement, str) else results

    def send_feedback(self, id: str, correct: bool, answers: Sequence[str] | None = None) -> None:
        """Mark the logged reply `id` as correct or not, optionally with the correct `answers`. Requires `log`."""
        self.service.record_feedback(FeedbackRequest.from_mark(id, correct, answers))

    def features(self, questions: Sequence[str], *, probe: str | None = None) -> FloatArray:
        """Return the input of `probe`, or of its exported pipeline, with shape [questions, features]."""
        request = ScoreRequest.from_dict({"questions": list(questions)})
        return self.service.extract_features(request.questions or (), probe)

    def info(self) -> dict[str, Any]:
        """Return the model, the probes with their held-out metrics, the routes and the limits."""
        return self.service.get_info()

    async def _generate_events(self, state: GenerateRequestState) -> EventStream:
        with self.service.queue_limiter.reserve_questions(1):
            async with aclosing(self.service.generate_events(state)) as events:
                while not isinstance(event := await anext(events), ResultEvent):
                    if not isinstance(event, TextDelta) or event.text:
                        yield event
        yield event  # The reservation ends first, since a caller may keep the iterator after reading the result.


def _unwrap_event(event: ServiceEvent) -> StreamEvent:
    match event:
        case DecisionEvent(decision):
            return decision
        case TextDelta(text):
            return text
        case ResultEvent(result):
            return result
