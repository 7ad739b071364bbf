"""`--upstream`: a local backend scores, and an OpenAI-compatible server with the same model generates."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from foreknow.backends.batch import generate_final_output
from foreknow.backends.task_runner import TaskRunner
from foreknow.core.backend import BackendCapabilities, EngineStats, InferenceBackend
from foreknow.core.outputs import CompletionOutput, EngineOutput
from foreknow.core.request import EngineRequest
from foreknow.errors import ModelError, RemoteError, UpstreamBadRequestError, UpstreamRateLimitError
from foreknow.protocol.generation import GenerationOptions, TextDelta
from foreknow.remote.chat import RemoteChatModel
from foreknow.remote.errors import RemoteStatusError

# Overrides the server's defaults, so that it samples as the local backend does. vLLM and llama.cpp each ignore the
# other's parameter names.
NEUTRAL_SAMPLING_OPTIONS = {
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
    "repeat_penalty": 1,
    "chat_template_kwargs": {"enable_thinking": False},
}
_CONTEXT_LIMIT_PATTERN = re.compile(r"context[ _](?:length|size|window)", re.IGNORECASE)


class UpstreamModel(RemoteChatModel):
    """The upstream server. It replaces local decoding, so it must sample as requested or fail, and its 400 and 429
    responses reach the caller."""

    protected_parameters = ("temperature", "top_p", "seed")
    drop_invalid_values = False

    def convert_status_error(self, error: RemoteStatusError) -> RemoteError:
        if error.remote_status == 429:
            rate_limit_error = UpstreamRateLimitError(str(error))
            rate_limit_error.retry_after = error.retry_after
            return rate_limit_error
        if not error.is_bad_request:
            return error
        if _CONTEXT_LIMIT_PATTERN.search(error.body.text):
            return UpstreamBadRequestError(f"{error}: the prompt and max_tokens exceed its context length", error.param)
        return UpstreamBadRequestError(f"{error}: it rejected {error.param or 'the request'}", error.param)


class UpstreamBackend:
    """Scores on `local_backend`, which it closes, and generates on `upstream`. See `InferenceBackend`.

    The counters and the queue are those of the local backend.
    """

    capabilities = BackendCapabilities(token_level_decoding=False)

    def __init__(self, local_backend: InferenceBackend, upstream: RemoteChatModel) -> None:
        self.model_info = local_backend.model_info
        self._local_backend = local_backend
        self._upstream = upstream
        self._task_runner = TaskRunner()

    def generate_outputs(self, request: EngineRequest) -> AsyncGenerator[EngineOutput]:
        return self._task_runner.run_request(request.request_id, lambda: self._score_and_generate(request))

    def abort_request(self, request_id: str) -> None:
        self._task_runner.abort_request(request_id)
        self._local_backend.abort_request(request_id)

    def reserve_request(self, request: EngineRequest) -> None:
        if _needs_local_pass(request):
            self._local_backend.reserve_request(request)

    def estimate_wait(self, token_count: int = 0) -> float:
        return self._local_backend.estimate_wait(token_count)

    def get_stats(self) -> EngineStats:
        return replace(self._local_backend.get_stats(), active_request_count=self._task_runner.request_count)

    def close(self) -> None:
        self._task_runner.close()
        self._local_backend.close()

    async def _score_and_generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput]:
        if len(request.sampling_params) > 1 or any(params.forced_token_ids for params in request.sampling_params):
            raise ModelError("The upstream backend generates one completion, without forced_token_ids")
        if request.token_layers:
            raise ModelError("The upstream backend has no hidden states to output for token_layers")
        output = EngineOutput(request_id=request.request_id, prompt_token_count=len(request.prompt.token_ids))
        if _needs_local_pass(request):
            output = await generate_final_output(self._local_backend, replace(request, sampling_params=()))
        if not request.sampling_params or not request.passes_gate(output.scores):
            yield output
            return
        texts = []
        answer = self._upstream.generate_answer(request.messages, _build_generation_options(request))
        async with aclosing(answer):
            async for event in answer:
                if isinstance(event, TextDelta):
                    texts.append(event.text)
                    if request.stream:
                        yield replace(output, text_delta=event.text, is_finished=False, features=None)
                    continue
                completion = CompletionOutput(
                    text="".join(texts),
                    finish_reason=event.finish_reason,
                    is_complete=event.is_complete,
                    token_count=event.usage.completion_tokens,
                )
                yield replace(
                    output,
                    prompt_token_count=event.usage.prompt_tokens,
                    text_delta="" if request.stream else completion.text,
                    completions=(completion,),
                )


def _needs_local_pass(request: EngineRequest) -> bool:
    return request.scorer is not None or not request.sampling_params


def _build_generation_options(request: EngineRequest) -> GenerationOptions:
    (params,) = request.sampling_params
    return GenerationOptions(
        max_tokens=request.max_tokens,
        temperature=params.temperature,
        top_p=params.top_p,
        seed=params.seed,
        stop=request.stop,
        stream=request.stream,
        store=request.store,
        safety_identifier=request.safety_identifier,
    )
