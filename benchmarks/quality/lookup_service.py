"""Services that share one loaded model, so that a benchmark can search several corpora in one process."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Unpack

from foreknow import GenerateResult
from foreknow.backends.batch import generate_final_output
from foreknow.backends.reranker import CrossEncoderReranker
from foreknow.config import Routes, ServiceConfig
from foreknow.core.messages import Message
from foreknow.core.prompt import EncodedPrompt
from foreknow.core.request import EngineRequest, SamplingParams
from foreknow.protocol.chat_request import ChatRequest
from foreknow.protocol.schemas import GenerateOptions, GenerateRequest
from foreknow.retrieval.base import Retriever
from foreknow.service.connections import Connections
from foreknow.service.events import collect_result
from foreknow.service.gate_service import GateService
from foreknow.service.startup import load_service


class ServiceFactory:
    """Creates services with the default settings on one backend. `model` is loaded on first use."""

    def __init__(self, model: str) -> None:
        self._config = ServiceConfig(model=model)
        self._exit_stack = ExitStack()

    @cached_property
    def base_service(self) -> GateService:
        """The service without a retriever."""
        return self._exit_stack.enter_context(load_service(self._config))

    @cached_property
    def _reranker(self) -> CrossEncoderReranker:
        return CrossEncoderReranker(self._config.reranker)

    def create_lookup_service(self, retriever: Retriever) -> GateService:
        """Return a service that searches `retriever`. Do not close it, which would close the shared backend."""
        # `Connections` creates a retriever only from a path or a URL, so this one is assigned afterwards.
        connections = Connections(Routes())
        connections.routes = Routes(lookup="in-process retriever")
        connections.retriever, connections.reranker = retriever, self._reranker
        base = self.base_service
        service = GateService(base.model_name, base.registry, connections, base.limits, lambda: base.backend, False)
        return self._exit_stack.enter_context(service)

    def close(self) -> None:
        self._exit_stack.close()


def generate_answer(service: GateService, question: str, **options: Unpack[GenerateOptions]) -> GenerateResult:
    """Answer `question` as `/generate` does."""
    request = GenerateRequest.from_non_streaming_arguments(question, **options)
    events = service.generate_events(service.input_processor.process_generate_request(request))
    return service.event_loop.run_until_complete(collect_result(events))


def generate_chat_reply(service: GateService, messages: Sequence[Message], max_tokens: int) -> GenerateResult:
    """Reply to `messages` as `/v1/chat/completions` does."""
    chat_messages = [{"role": message.role, "content": message.content} for message in messages]
    request = ChatRequest.model_validate({"messages": chat_messages, "max_tokens": max_tokens})
    events = service.generate_events(service.input_processor.process_chat_request(request))
    return service.event_loop.run_until_complete(collect_result(events))


def generate_ungated_text(service: GateService, prompt: EncodedPrompt, max_tokens: int) -> str:
    """Return the model's greedy completion of `prompt`, without any probe or check."""
    request = EngineRequest(prompt, sampling_params=(SamplingParams(),), max_tokens=max_tokens)
    return service.event_loop.run_until_complete(generate_final_output(service.backend, request)).completions[0].text
