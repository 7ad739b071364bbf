"""The contract of `InferenceBackend`. To test a new backend, add a context manager to `BACKEND_FACTORIES`."""

import asyncio
import math
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, contextmanager
from dataclasses import FrozenInstanceError, replace
from functools import partial

import numpy as np
import pytest

from foreknow.backends.batch import generate_final_output, run_batch
from foreknow.backends.openai_upstream import UpstreamBackend, UpstreamModel
from foreknow.backends.pytorch.backend import PyTorchBackend
from foreknow.backends.pytorch.runners.static.runner import StaticRunner
from foreknow.core.features import ActivationSite, FeatureSpec
from foreknow.core.prompt import PromptConfig
from foreknow.core.request import EngineRequest, SamplingParams
from foreknow.errors import ModelError, NotReadyError, RequestAbortedError
from foreknow.event_loop import EventLoopThread
from foreknow.models.checkpoint import Checkpoint
from foreknow.prompts.builder import PromptBuilder
from foreknow.remote.endpoint import Endpoint
from foreknow.text.stop_strings import truncate_at_stop
from tests.support.fake_backend import FakeBackend, load_tokenizer
from tests.support.mock_servers import build_chat_handler, build_chunk, run_mock_server
from tests.support.models.static_runner import select_static_runner_on_cpu

# Every backend below uses this tokenizer, and generates until `max_tokens`.
BUILDER = PromptBuilder(load_tokenizer(), PromptConfig(), 1000)
WORDS = [f" word{index}" for index in range(900)]
EARLY_EXIT_SPEC = FeatureSpec((ActivationSite("prompt_end", 1), ActivationSite("question_mean", 2)), False)
FIRST_TOKEN_SPEC = replace(EARLY_EXIT_SPEC, uses_first_token=True)


@contextmanager
def open_fake_backend(model_directory):
    with closing(FakeBackend(answer="".join(WORDS))) as backend:
        yield backend, backend


@contextmanager
def open_pytorch_backend(architecture, model_directory):
    with closing(PyTorchBackend(Checkpoint(model_directory(architecture)), "cpu", "fp32", cache_mb=64)) as backend:
        backend.model_runner.eos_token_ids = set()
        yield backend, backend.engine_core.throughput


@contextmanager
def open_static_backend(model_directory):
    with select_static_runner_on_cpu(), open_pytorch_backend("llama", model_directory) as (backend, throughput):
        assert isinstance(backend.model_runner.runner, StaticRunner)
        yield backend, throughput


@contextmanager
def open_upstream_backend(model_directory):
    def stream_completion(call):
        full_text = "".join(WORDS[: call.body["max_tokens"]]).strip()
        text = truncate_at_stop(full_text, call.body.get("stop", ()))
        for start in range(0, len(text), 6):
            time.sleep(0.001)
            yield build_chunk(content=text[start : start + 6])
        yield build_chunk("length" if text == full_text else "stop")
        yield {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": len(text.split())}}
        yield "[DONE]"

    with run_mock_server(build_chat_handler("OK")) as server, open_fake_backend(model_directory) as (local_backend, _):
        upstream = UpstreamModel(Endpoint("upstream", server.url, 60), "model")
        asyncio.run(upstream.send_test_request())  # Replies are buffered until one shows that it has no reasoning.
        server.reply = stream_completion
        with closing(UpstreamBackend(local_backend, upstream)) as backend:
            yield backend, local_backend


# Each yields the backend, and the object whose `seconds_per_token` sets its throughput estimate.
BACKEND_FACTORIES = {
    "fake": open_fake_backend,
    "pytorch-packed": partial(open_pytorch_backend, "llama"),
    "pytorch-static": open_static_backend,
    "pytorch-sequential": partial(open_pytorch_backend, "bloom"),
    "upstream": open_upstream_backend,
}


@pytest.fixture(params=BACKEND_FACTORIES)
def backend_and_throughput(request, model_directory):
    with BACKEND_FACTORIES[request.param](model_directory) as pair:
        yield pair


@pytest.fixture
def backend(backend_and_throughput):
    return backend_and_throughput[0]


def compute_mean_score(features):
    return [1 / (1 + math.exp(-features.hidden_states.mean())), 0.25]


def build_request(question="Who?", feature_spec=FIRST_TOKEN_SPEC, max_tokens=0, **fields):
    defaults = {"scorer": compute_mean_score, "sampling_params": (SamplingParams(),) if max_tokens else ()}
    return EngineRequest(
        BUILDER.encode_question(question),
        feature_spec,
        max_tokens=max_tokens,
        messages=tuple(BUILDER.build_messages(question)),
        **defaults | fields,
    )


def collect_outputs(backend, request):
    async def collect_all():
        return [output async for output in backend.generate_outputs(request)]

    return asyncio.run(collect_all())


def test_request_is_immutable_unique_and_picklable():
    request = build_request(max_tokens=3)
    with pytest.raises(FrozenInstanceError):
        request.max_tokens = 4
    assert pickle.loads(pickle.dumps(request)) == request
    assert build_request().request_id != request.request_id == replace(request, max_tokens=4).request_id


@pytest.mark.parametrize("feature_spec", [EARLY_EXIT_SPEC, FIRST_TOKEN_SPEC])
def test_features_match_model_info_and_are_the_scorer_input(backend, feature_spec):
    (output,) = collect_outputs(backend, build_request(feature_spec=feature_spec, scorer=None))
    model_info, features = backend.model_info, output.features
    assert set(feature_spec.sites) <= set(model_info.sites)
    assert features.hidden_states.shape == (2, model_info.hidden_size)
    assert len(features.first_token_features) == model_info.first_token_feature_count * feature_spec.uses_first_token
    assert (output.scores, output.completions, output.is_finished) == ((), (), True)

    request = build_request(feature_spec=feature_spec)
    (output,) = collect_outputs(backend, request)
    assert output.scores == pytest.approx(compute_mean_score(features))
    assert (output.request_id, output.features) == (request.request_id, None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("feature_spec", [EARLY_EXIT_SPEC, FIRST_TOKEN_SPEC])
def test_gate_passes_at_min_score_and_generates_nothing_below(backend, feature_spec, stream):
    build_gated_request = partial(build_request, feature_spec=feature_spec, max_tokens=3, stream=stream)
    score = collect_outputs(backend, build_gated_request())[0].score
    outputs = collect_outputs(backend, build_gated_request(min_score=score))
    assert len(outputs[-1].completions) == 1
    assert {output.score for output in outputs} == {score}

    token_count = backend.get_stats().generated_token_count
    (output,) = collect_outputs(backend, build_gated_request(min_score=math.nextafter(score, 1)))
    assert (output.score, output.text_delta, output.completions, output.is_finished) == (score, "", (), True)
    assert backend.get_stats().generated_token_count == token_count


def test_streamed_deltas_add_up_to_the_unstreamed_text(backend):
    (unstreamed,) = collect_outputs(backend, build_request(max_tokens=30))
    (completion,) = unstreamed.completions
    assert (completion.finish_reason, completion.is_complete, completion.token_count) == ("length", False, 30)
    assert unstreamed.text_delta == completion.text != ""

    *partial_outputs, final_output = outputs = collect_outputs(backend, build_request(max_tokens=30, stream=True))
    assert len(partial_outputs) > 1
    assert all(output.text_delta and not output.is_finished for output in partial_outputs)
    assert "".join(output.text_delta for output in outputs) == completion.text
    assert (final_output.is_finished, final_output.completions) == (True, (completion,))


@pytest.mark.parametrize("stream", [False, True])
def test_stop_string_ends_the_completion_and_is_never_output(backend, stream):
    text = collect_outputs(backend, build_request(max_tokens=30))[-1].text_delta
    stop = text[len(text) // 2 :][:3]
    outputs = collect_outputs(backend, build_request(max_tokens=30, stop=(stop,), stream=stream))
    (completion,) = outputs[-1].completions
    assert "".join(output.text_delta for output in outputs) == completion.text == text.partition(stop)[0]
    assert (completion.finish_reason, completion.is_complete) == ("stop", False)
    assert completion.token_count < 30


@pytest.mark.parametrize("stream", [False, True])
def test_token_outputs_cover_the_text_or_are_refused(backend, stream):
    request = build_request(max_tokens=12, stream=stream, token_layers=((2, 0), (1, 0)))
    if not backend.capabilities.token_level_decoding:
        with pytest.raises(ModelError, match="token_layers"):
            collect_outputs(backend, request)
        return
    text, tokens = "", []
    for output in collect_outputs(backend, request):
        text, tokens = text + output.text_delta, [*tokens, *output.tokens]
        assert tokens[-1].text_end >= len(text.rstrip("\ufffd"))
    assert [token.hidden_states.shape for token in tokens] == [(2, backend.model_info.hidden_size)] * 12
    assert sum(token.logprob for token in tokens) == pytest.approx(output.completions[0].cumulative_logprob)


def test_token_level_decoding_works_or_is_refused(backend):
    params = SamplingParams(), SamplingParams(forced_token_ids=(50, 60)), SamplingParams(temperature=1, seed=7)
    build_sampled_request = partial(build_request, max_tokens=4, sampling_params=params, candidate_token_ids=(50, 60))
    if not backend.capabilities.token_level_decoding:
        with pytest.raises(ModelError, match="one completion"):
            collect_outputs(backend, build_sampled_request())
        return
    (output,) = collect_outputs(backend, build_sampled_request())
    assert [len(completion.token_ids) for completion in output.completions] == [4, 4, 4]
    assert output.completions[1].token_ids[:2] == (50, 60)
    assert all(completion.cumulative_logprob < 0 for completion in output.completions)
    assert len(output.candidate_logprobs) == 2
    assert collect_outputs(backend, build_sampled_request())[0].completions == output.completions


@pytest.mark.parametrize("feature_spec", [EARLY_EXIT_SPEC, FIRST_TOKEN_SPEC])
def test_scorer_error_fails_only_its_request(backend, feature_spec):
    def raise_error(features):
        raise ZeroDivisionError("private detail")

    async def run_together():
        requests = [
            build_request(feature_spec=feature_spec, max_tokens=3, scorer=scorer)
            for scorer in (compute_mean_score, raise_error, compute_mean_score)
        ]
        tasks = (generate_final_output(backend, request) for request in requests)
        return await asyncio.gather(*tasks, return_exceptions=True)

    first_output, error, last_output = asyncio.run(run_together())
    assert isinstance(error, ModelError) and "private detail" not in str(error)
    assert first_output.text_delta == last_output.text_delta != ""
    assert backend.get_stats().is_alive


def test_concurrent_threads_get_the_results_of_sequential_requests(backend):
    questions = [f"Who is number {index}?" + " why" * index for index in range(12)]
    expected = [collect_outputs(backend, build_request(question, max_tokens=3))[0] for question in questions]

    def run_in_thread(_):
        with closing(EventLoopThread()) as event_loop:
            requests = (build_request(question, max_tokens=3) for question in questions)
            return [output for _, output in sorted(run_batch(backend, requests, event_loop))]

    with ThreadPoolExecutor(3) as pool:
        for outputs in pool.map(run_in_thread, range(3)):
            assert [output.text_delta for output in outputs] == [output.text_delta for output in expected]
            np.testing.assert_allclose([output.score for output in outputs], [e.score for e in expected], atol=1e-4)


@pytest.mark.parametrize(
    ("interrupt", "expected_error"),
    [
        (lambda backend, request: backend.abort_request(request.request_id), RequestAbortedError),
        (lambda backend, request: backend.close(), NotReadyError),
    ],
    ids=["abort_request", "close"],
)
def test_interruption_raises_in_the_consumer(backend, interrupt, expected_error):
    async def consume_outputs():
        request = build_request(max_tokens=850, stream=True)
        async for _ in backend.generate_outputs(request):
            interrupt(backend, request)

    with pytest.raises(expected_error):
        asyncio.run(consume_outputs())
    assert backend.get_stats().active_request_count == 0


def test_closing_the_generator_aborts_the_request(backend):
    async def read_first_output():
        async with aclosing(backend.generate_outputs(build_request(max_tokens=850, stream=True))) as outputs:
            await anext(outputs)
            assert backend.get_stats().active_request_count == 1

    asyncio.run(read_first_output())
    assert backend.get_stats().active_request_count == 0
    collect_outputs(backend, build_request())  # The abort has taken effect once a later request has run.
    token_count = backend.get_stats().generated_token_count
    collect_outputs(backend, build_request())
    assert backend.get_stats().generated_token_count == token_count < 850


def test_duplicate_request_id_is_refused_and_spares_the_running_request(backend):
    async def start_twice():
        request = build_request(max_tokens=300, stream=True)
        outputs = backend.generate_outputs(request)
        await anext(outputs)
        with pytest.raises(ValueError, match=request.request_id):
            await generate_final_output(backend, request)
        return [output async for output in outputs][-1]

    assert asyncio.run(start_twice()).completions[0].token_count == 300


def test_reservation_counts_until_the_request_is_aborted_or_finished(backend_and_throughput):
    backend, throughput = backend_and_throughput
    requests = [build_request("z" * 150) for _ in range(3)]
    for request in requests * 2:
        backend.reserve_request(request)
    throughput.seconds_per_token = 2
    token_count = requests[0].prompt.suffix_length
    assert backend.estimate_wait() == 3 * 2 * token_count
    backend.abort_request(requests[0].request_id)
    backend.abort_request("unknown")
    assert backend.estimate_wait() == 2 * 2 * token_count
    for request in requests[1:]:
        collect_outputs(backend, request)
    assert backend.estimate_wait() == 0


def test_closed_backend_refuses_requests_and_keeps_its_stats(backend):
    collect_outputs(backend, build_request())
    backend.close()
    backend.close()
    with pytest.raises(NotReadyError):
        collect_outputs(backend, build_request())
    stats = backend.get_stats()
    assert not stats.is_alive and stats.prompt_token_count > 0
