"""`GateService`: the one implementation of scoring and answering, under `Gate`, the HTTP server and the CLI."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any, Self

import numpy as np

from foreknow.backends.batch import IndexedOutput, generate_final_outputs, get_saturating_concurrency, run_batch
from foreknow.backends.openai_upstream import UpstreamBackend
from foreknow.backends.upstream_check import check_upstream_model
from foreknow.config import Limits
from foreknow.core.backend import InferenceBackend
from foreknow.core.features import FloatArray
from foreknow.core.request import EngineRequest
from foreknow.errors import InvalidRequestError
from foreknow.event_loop import EventLoopThread
from foreknow.probe.probe import Probe
from foreknow.protocol.feedback import CHAT_COMPLETION_ID_PREFIX, FeedbackRequest, FeedbackResult
from foreknow.service.connections import Connections
from foreknow.service.decision_log.reply_id import parse_reply_id
from foreknow.service.events import EventStream
from foreknow.service.input_processor import InputProcessor
from foreknow.service.requests.generate_state import GenerateRequestState
from foreknow.service.requests.probe_registry import ProbeRegistry
from foreknow.service.requests.queue_limiter import QueueLimiter
from foreknow.service.requests.score_state import ScoringState
from foreknow.service.routing.context import Route
from foreknow.service.routing.passage_answers import PassageAnswerBuilder
from foreknow.service.routing.passage_reader import PassageReader
from foreknow.service.routing.router import Router
from foreknow.service.routing.routes.escalation import EscalationRoute
from foreknow.service.routing.routes.lookup import DocumentsRoute, LookupRoute
from foreknow.service.routing.routes.memory import MemoryRoute, RemainderRoute
from foreknow.service.routing.routes.messages import MessagesRoute


class GateService:
    """Scores and answers on any `InferenceBackend`. `startup.load_service` creates one for a checkpoint.

    A request takes two calls: a method of `input_processor` validates and tokenizes it, which is CPU-bound, and a
    method of this class runs the resulting state. The asynchronous methods run on any event loop; their caller
    reserves the request in `queue_limiter` first, which the server does before it reads the body.

    Args:
        model_name: Reported in results.
        registry: The loaded probes.
        connections: The retriever, remote models and decision log. `close` closes them.
        limits: The limits on requests.
        create_backend: Loads the model. It is called after the remote servers are checked, since it is slow.
        warms_up: Whether to prefill every probe's shared prefix now, instead of in the first request that reads it.

    Raises:
        RemoteError: A remote server rejects its key, or the upstream server runs another model.
    """

    def __init__(
        self,
        model_name: str,
        registry: ProbeRegistry,
        connections: Connections,
        limits: Limits,
        create_backend: Callable[[], InferenceBackend],
        warms_up: bool = True,
    ) -> None:
        self.model_name = model_name
        self.registry = registry
        self.connections = connections
        self.queue_limiter = QueueLimiter(limits.max_queue)
        with ExitStack() as stack:
            stack.callback(connections.close)
            self.event_loop = stack.enter_context(closing(EventLoopThread()))
            stack.callback(lambda: self.event_loop.run_until_complete(connections.aclose()))
            self.event_loop.run_until_complete(connections.check_connections(registry.tokenizer.control_tokens))
            local_backend = stack.enter_context(closing(create_backend()))
            self.limits = replace(limits, cache_mb=local_backend.model_info.cache_mb)
            self.input_processor = InputProcessor(
                model_name,
                registry,
                local_backend.model_info.sites,
                limits,
                connections.resolve_route,
                generates_locally=not connections.upstream,
            )
            if warms_up:
                list(run_batch(local_backend, self.input_processor.build_warmup_requests(), self.event_loop))
            self.backend = stack.enter_context(closing(self._connect_upstream(local_backend)))
            self._router = Router(self.backend, self._build_routes(), connections.log)
            self._exit_stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Fail the running requests with `NotReadyError`, and release the model and the connections."""
        self._exit_stack.close()

    def generate_events(self, state: GenerateRequestState) -> EventStream:
        """Yield the decision, the answer's text, and the result. Closing the generator aborts the work."""
        return self._router.generate_events(state)

    async def score_batch[Result](self, states: Sequence[ScoringState[Result]]) -> list[Result]:
        """Score all of `states` at once, and return their results in order. One failure aborts the rest."""
        outputs = await generate_final_outputs(self.backend, [state.engine_request for state in states])
        return [state.build_result(output) for state, output in zip(states, outputs, strict=True)]

    def iterate_scores[Result](self, states: Iterable[ScoringState[Result]]) -> Iterator[Result]:
        """Score any number of `states` from synchronous code, in bounded memory, and yield their results in order."""
        running_states: dict[int, ScoringState[Result]] = {}

        def iterate_requests() -> Iterator[EngineRequest]:
            for index, state in enumerate(states):
                running_states[index] = state
                yield state.engine_request

        buffered_results: dict[int, Result] = {}
        next_index = 0
        for index, output in self._run_requests(iterate_requests()):
            buffered_results[index] = running_states.pop(index).build_result(output)
            while next_index in buffered_results:
                yield buffered_results.pop(next_index)
                next_index += 1

    def extract_features(self, texts: Sequence[str], probe_name: str | None) -> FloatArray:
        """Return the input of a probe of any kind for each of `texts`, with shape [texts, features]. Blocks."""
        outputs = sorted(self._run_requests(self.input_processor.process_feature_request(texts, probe_name)))
        return np.array([output.features.to_vector() for _, output in outputs if output.features])

    def record_feedback(self, request: FeedbackRequest) -> FeedbackResult:
        """Store a mark beside the decision log. The reply may be in any replica's log, so none is searched. Blocks.

        Raises:
            InvalidRequestError: There is no log, or the ID is malformed.
            StorageError: The mark can't be written.
        """
        if not self.connections.log:
            raise InvalidRequestError("Feedback requires --log (`log=` in Python), because marks refer to its rows")
        reply_id = request.id.removeprefix(CHAT_COMPLETION_ID_PREFIX)
        parse_reply_id(reply_id)
        self.connections.log.append_mark(reply_id, request.correct, request.answers)
        return FeedbackResult(id=reply_id, correct=request.correct)

    def get_info(self) -> dict[str, Any]:
        """Return the body of `/info`: the model, the probes with their held-out metrics, the routes and the limits."""
        default_probe = self.registry.default_probe
        return {
            "model": self.model_name,
            "device": self.backend.model_info.device,
            "dtype": self.backend.model_info.dtype,
            "default_probe": default_probe.name if default_probe else None,
            "probes": {
                name: {
                    "kind": probe.header.kind,
                    "threshold": self.get_default_threshold(probe),
                    **probe.header.model_dump(include={"measures", "calibration", "error_bounds", "held_out"}),
                }
                for name, probe in self.registry.probes.items()
            },
            "routes": self.connections.get_route_info(),
            "limits": vars(self.limits).copy(),
        }

    def get_default_threshold(self, probe: Probe) -> float | None:
        """Return the threshold of `probe` for a request that sets none, or None if it has no usable one."""
        with suppress(InvalidRequestError):  # Only the default probe has to guarantee the service's `max_error`.
            return self.registry.resolve_threshold(probe).threshold
        return None

    def _run_requests(self, requests: Iterable[EngineRequest]) -> Iterator[IndexedOutput]:
        """Run `requests` with just enough concurrency to fill the batches, counted in `queue_limiter`."""
        concurrency = min(get_saturating_concurrency(self.backend), self.limits.max_questions)
        requests = iter(requests)
        first_requests = list(islice(requests, concurrency))
        with self.queue_limiter.reserve_questions(len(first_requests)):
            yield from run_batch(self.backend, chain(first_requests, requests), self.event_loop, concurrency)

    def _connect_upstream(self, local_backend: InferenceBackend) -> InferenceBackend:
        """Return `local_backend`, or with `--upstream` a verified backend that generates there."""
        if not self.connections.upstream:
            return local_backend
        backend = UpstreamBackend(local_backend, self.connections.upstream)
        if self.registry.default_probe:
            builder = self.registry.get_prompt_builder(self.registry.default_probe)
            self.event_loop.run_until_complete(check_upstream_model(local_backend, backend, builder, self.model_name))
        return backend

    def _build_routes(self) -> list[Route]:
        """Return the configured routes, in the order in which they are tried."""
        connections, tokenizer = self.connections, self.registry.tokenizer
        reader = PassageReader(self.backend, self.registry)
        messages_route = MessagesRoute(self.backend, reader, tokenizer)
        routes: list[Route] = [messages_route, MemoryRoute(self.backend)]
        if (retriever := connections.retriever) is not None:
            answer_builder = PassageAnswerBuilder(self.backend, self.registry, reader)
            arguments = retriever, connections.reranker, connections.routes.lookup_seconds, reader, answer_builder
            routes.append(LookupRoute(*arguments))
            if retriever.is_local:
                # `DocumentsRoute` may gate a request that was open, which the caller's messages can then answer.
                routes[1:1] = DocumentsRoute(*arguments), messages_route
        if connections.fallback:
            routes.append(EscalationRoute(connections.fallback))
        return [*routes, RemainderRoute()]
