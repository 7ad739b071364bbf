"""Scheduling and failure handling in `EngineCore`, driven one step at a time."""

import math
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from foreknow import Gate
from foreknow.backends.pytorch.engine_core import EngineCore
from foreknow.backends.pytorch.model_runner import ModelRunner
from foreknow.backends.pytorch.sampler import Sampler
from foreknow.core.features import ActivationSite, FeatureSpec
from foreknow.core.prompt import PromptConfig
from foreknow.core.request import EngineRequest, SamplingParams
from foreknow.errors import ModelError
from foreknow.models.checkpoint import Checkpoint
from foreknow.prompts.builder import PromptBuilder
from tests.support.fake_backend import load_tokenizer
from tests.support.models import tiny_models
from tests.support.servers import wait_until

EARLY_EXIT_SPEC = FeatureSpec((ActivationSite("prompt_end", 2),), uses_first_token=False)
QUESTION_ONLY_SPEC = FeatureSpec(
    (ActivationSite("question_end", 2), ActivationSite("question_mean", 1)), uses_first_token=False
)
FIRST_TOKEN_SPEC = FeatureSpec((ActivationSite("prompt_end", 2),), uses_first_token=True)
BUILDER = PromptBuilder(load_tokenizer(), PromptConfig(), 1000)
SCORE_AND_ABSTENTION = pytest.mark.parametrize(
    "fields", [{}, {"max_tokens": 5, "scorer": lambda features: [0], "min_score": 1}], ids=["score", "abstention"]
)


class EngineDriver:
    """Steps an `EngineCore`, and keeps each request's final output or failure."""

    def __init__(self, model_runner, *requests, max_cache_tokens=10_000):
        self.core = EngineCore(model_runner, max_cache_tokens)
        self._results = {}
        for request in requests:
            self.core.add_request(request)

    def run_steps(self, count=1):
        for _ in range(count):
            self._results |= {result.request_id: result for result in self.core.run_step()}

    def run_to_end(self):
        for _ in range(2000):
            if not self.core.has_unfinished_requests:
                return self
            self.run_steps()
        pytest.fail("the requests never finished")

    def get_result(self, request):
        return self._results.get(request.request_id)

    def get_token_ids(self, request):
        return [completion.token_ids for completion in self.get_result(request).completions]


def load_model_runner(directory, ignore_eos=True):
    model_runner = ModelRunner(Checkpoint(directory), "cpu", "fp32")
    model_runner.create_kv_cache(BUILDER.prefix_token_ids)
    if ignore_eos:
        model_runner.eos_token_ids = set()
    return model_runner


def build_request(question="Who?", feature_spec=FIRST_TOKEN_SPEC, max_tokens=0, completion_count=1, **fields):
    """The first completion is greedy, and the others are seeded samples."""
    params = tuple(SamplingParams(float(seed > 0), seed) for seed in range(completion_count if max_tokens else 0))
    prompt = BUILDER.encode_question(question)
    return EngineRequest(prompt, feature_spec, max_tokens=max_tokens, **{"sampling_params": params} | fields)


def count_used_slots(model_runner):
    return model_runner.runner.kv_cache_pool.used_slot_count


@pytest.fixture(scope="module")
def model_runner(model_directory):
    return load_model_runner(model_directory())


@pytest.fixture
def token_counts_by_layer(model_runner):
    counts = Counter()
    hooks = [
        block.register_forward_pre_hook(lambda _, args, layer=layer: counts.update({layer: args[0].shape[1]}))
        for layer, block in enumerate(model_runner.model.model.layers, 1)
    ]
    yield counts
    for hook in hooks:
        hook.remove()


@SCORE_AND_ABSTENTION
def test_prefill_skips_the_prefix_and_exits_at_the_deepest_site(model_runner, token_counts_by_layer, fields):
    request = build_request(feature_spec=EARLY_EXIT_SPEC, **fields)
    EngineDriver(model_runner, request).run_to_end()
    suffix_length = len(request.prompt.token_ids) - len(BUILDER.prefix_token_ids)
    assert suffix_length < 20
    assert token_counts_by_layer == {1: suffix_length, 2: suffix_length}


@SCORE_AND_ABSTENTION
def test_question_only_probe_skips_the_rest_of_the_template(model_runner, token_counts_by_layer, fields):
    request = build_request(feature_spec=QUESTION_ONLY_SPEC, **fields)
    EngineDriver(model_runner, request).run_to_end()
    assert token_counts_by_layer == dict.fromkeys([1, 2], len(request.prompt.question_span))


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2", "gemma4_unified"])
def test_forward_pass_has_no_device_sync_between_blocks(model_directory, architecture):
    calls = []

    class CallRecorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            calls.append(function.__name__)
            return function(*arguments, **keywords or {})

    model_runner = load_model_runner(model_directory(architecture))
    all_sites = FeatureSpec(model_runner.sites, uses_first_token=True)
    driver = EngineDriver(model_runner, build_request(feature_spec=all_sites, max_tokens=3), build_request("Why?"))
    with CallRecorder():
        driver.run_steps()
    attention_indices = [index for index, name in enumerate(calls) if name == "scaled_dot_product_attention"]
    sync_calls = {"item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
    assert sync_calls & set(calls)
    assert not sync_calls & set(calls[attention_indices[0] : attention_indices[-1]])


@pytest.mark.parametrize("feature_spec", [EARLY_EXIT_SPEC, QUESTION_ONLY_SPEC])
def test_decoding_reuses_the_scoring_prefill(model_runner, token_counts_by_layer, feature_spec):
    request = build_request(feature_spec=feature_spec, max_tokens=5)
    EngineDriver(model_runner, request).run_to_end()
    assert token_counts_by_layer == dict.fromkeys([1, 2, 3, 4], request.prompt.suffix_length + 4)


@pytest.mark.parametrize("feature_spec", [EARLY_EXIT_SPEC, FIRST_TOKEN_SPEC])
@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_score_runs_while_completions_fill_the_cache(model_directory, architecture, feature_spec):
    generations = [build_request(max_tokens=100) for _ in range(3)]
    driver = EngineDriver(load_model_runner(model_directory(architecture)), *generations, max_cache_tokens=100)
    driver.run_steps(3)
    driver.core.add_request(score_request := build_request(feature_spec=feature_spec))
    driver.run_steps()
    assert driver.get_result(score_request).features
    assert not any(map(driver.get_result, generations))
    driver.run_to_end()
    assert [len(driver.get_token_ids(request)[0]) for request in generations] == [100] * 3


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_long_prompt_that_fills_the_cache_neither_blocks_nor_starves(model_directory, architecture):
    long_request, short_request = build_request("z" * 800, max_tokens=6), build_request(max_tokens=2)
    driver = EngineDriver(load_model_runner(model_directory(architecture)), long_request, max_cache_tokens=100)
    driver.run_steps()
    driver.core.add_request(short_request)
    while not driver.get_result(short_request):
        driver.run_steps()
    assert not driver.get_result(long_request) and driver.core.get_stats().prompt_token_count < 800
    for _ in range(40):
        driver.core.add_request(build_request())
        driver.run_steps()
    assert driver.get_result(long_request).completions


def test_sequences_join_and_leave_the_batch_between_steps(model_runner):
    driver = EngineDriver(model_runner, build_request(max_tokens=20))
    driver.run_steps()
    driver.core.add_request(short_request := build_request("Where?", max_tokens=3))
    driver.run_steps(3)
    assert driver.get_result(short_request).completions
    assert driver.run_to_end().core.get_stats().step_count == 20


def test_decoding_progresses_under_a_stream_of_early_exit_scores(model_runner):
    driver = EngineDriver(model_runner, generation := build_request(max_tokens=5))
    for _ in range(10):
        driver.core.add_request(build_request(feature_spec=EARLY_EXIT_SPEC))
        driver.run_steps()
    assert driver.get_result(generation).completions
    driver.run_to_end()


@given(
    st.lists(
        st.tuples(
            st.integers(1, 90),
            st.sampled_from([FIRST_TOKEN_SPEC, EARLY_EXIT_SPEC, QUESTION_ONLY_SPEC]),
            st.integers(0, 6),
            st.integers(1, 3),
            st.booleans(),
        ),
        max_size=8,
    )
)
def test_any_request_mix_matches_solo_runs_and_frees_its_cache(model_runner, cases):
    initial_slot_count = count_used_slots(model_runner)
    driver, kept_requests = EngineDriver(model_runner, max_cache_tokens=300), []
    for word_count, feature_spec, max_tokens, completion_count, should_abort in cases:
        request = build_request("why " * word_count, feature_spec, max_tokens, completion_count)
        driver.core.add_request(request)
        driver.run_steps()
        if should_abort:
            driver.core.abort_request(request.request_id)
        else:
            kept_requests.append(request)
    driver.run_to_end()
    for request in kept_requests:
        solo_driver = EngineDriver(model_runner, request).run_to_end()
        assert driver.get_token_ids(request) == solo_driver.get_token_ids(request)
        actual, expected = (each.get_result(request).features.hidden_states for each in (driver, solo_driver))
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert count_used_slots(model_runner) == initial_slot_count


def test_aborted_request_stops_at_the_next_step(model_runner):
    driver = EngineDriver(model_runner, request := build_request(max_tokens=500))
    driver.run_steps()
    driver.core.abort_request(request.request_id)
    driver.run_steps()
    assert not driver.core.has_unfinished_requests and not driver.get_result(request)
    assert driver.core.get_stats().generated_token_count == 1


def test_failed_forward_pass_fails_only_its_batch(model_runner):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    initial_slot_count = count_used_slots(model_runner)
    failing_request, later_request = build_request(max_tokens=9, completion_count=3), build_request(max_tokens=2)
    driver = EngineDriver(model_runner, failing_request)
    driver.run_steps()
    with model_runner.model.model.layers[2].register_forward_hook(raise_out_of_memory):
        driver.run_steps()
    driver.core.add_request(later_request)
    driver.run_to_end()
    assert isinstance(driver.get_result(failing_request).error, ModelError)
    assert len(driver.get_token_ids(later_request)[0]) == 2
    assert count_used_slots(model_runner) == initial_slot_count


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"scorer": lambda features: 1 / 0}, "scoring: ZeroDivisionError"),
        ({"candidate_token_ids": (10**6,)}, "scoring: IndexError"),
        ({"sampling_params": (SamplingParams(), SamplingParams(1, top_p=None))}, "sampling: TypeError"),
        ({"stop": (None,)}, "scoring: TypeError"),
        ({"stop": (b"bytes",)}, "decoding: TypeError"),
        ({"sampling_params": (SamplingParams(forced_token_ids=(5, -1)),)}, "outside the vocabulary"),
        ({"prompt": replace(BUILDER.encode_question("Who?"), prefix_token_ids=(), token_ids=[10**6])}, "vocabulary"),
        ({"prompt": replace(BUILDER.encode_question("Who?"), token_ids=BUILDER.prefix_token_ids)}, "no tokens"),
        ({"max_tokens": 1000}, "the model has 1024"),
        ({"feature_spec": FeatureSpec((ActivationSite("prompt_end", 9),), True)}, "layer 9"),
        ({"feature_spec": FeatureSpec((ActivationSite("subject_end", 1),), True)}, "validation: KeyError"),
    ],
)
def test_request_error_spares_the_rest_of_its_batch(model_runner, fields, expected_message):
    initial_slot_count = count_used_slots(model_runner)
    decoding_request, prefill_request = build_request(max_tokens=6), build_request(max_tokens=6)
    driver = EngineDriver(model_runner, decoding_request)
    driver.run_steps()
    driver.core.add_request(failing_request := replace(build_request(max_tokens=6), **fields))
    driver.core.add_request(prefill_request)
    driver.run_to_end()
    assert expected_message in str(driver.get_result(failing_request).error)
    expected_ids = EngineDriver(model_runner, decoding_request).run_to_end().get_token_ids(decoding_request)
    assert driver.get_token_ids(decoding_request) == driver.get_token_ids(prefill_request) == expected_ids
    assert count_used_slots(model_runner) == initial_slot_count


@pytest.mark.parametrize(("feature_spec", "block_index"), [(EARLY_EXIT_SPEC, 0), (FIRST_TOKEN_SPEC, 3)])
def test_non_finite_activation_is_an_error_and_never_a_score(model_runner, feature_spec, block_index):
    request = build_request(feature_spec=feature_spec)
    with model_runner.model.model.layers[block_index].mlp.register_forward_hook(lambda *args: args[-1] * math.inf):
        failure = EngineDriver(model_runner, request).run_to_end().get_result(request)
    later_output = EngineDriver(model_runner, request).run_to_end().get_result(request)
    assert "not finite" in str(failure.error)
    assert np.isfinite(later_output.features.hidden_states).all()


def test_every_eos_token_stops_a_completion_and_generation_config_penalties_are_ignored(model_runner, tmp_path):
    requests = [build_request(question, max_tokens=4) for question in ("Who?", "What is the capital of France?")]
    driver = EngineDriver(model_runner, *requests).run_to_end()
    (first_ids,), (second_ids,) = map(driver.get_token_ids, requests)
    eos_token_id = next(token_id for token_id in second_ids if token_id not in first_ids)

    def edit_generation_config(model):
        model.generation_config.eos_token_id = [3, eos_token_id]
        model.generation_config.repetition_penalty = 50.0

    directory = tiny_models.save_model(tmp_path, edit_model=edit_generation_config)
    driver = EngineDriver(load_model_runner(directory, ignore_eos=False), *requests).run_to_end()
    completions = [driver.get_result(request).completions[0] for request in requests]
    assert [(completion.token_ids, completion.finish_reason, completion.is_complete) for completion in completions] == [
        (first_ids, "length", False),
        (second_ids[: second_ids.index(eos_token_id) + 1], "stop", True),
    ]


def test_sampling_follows_the_temperature_scaled_distribution():
    sampler = Sampler(torch.tensor([[0.1, 0.0, 0.3, 0.6]]).log())
    counts = Counter(sampler.sample_token(0, 0.5, step / 4600) for step in range(4600))
    assert [counts[token_id] for token_id in range(4)] == pytest.approx([100, 0, 900, 3600], abs=1)
    assert sampler.sample_token(0, 0.0001, 0.0) == 3
    assert math.isfinite(sampler.entropies[0])


def test_long_completions_start_together_and_pause_when_the_cache_is_full(model_runner):
    requests = [build_request(max_tokens=300) for _ in range(4)]
    initial_slot_count, peak_slot_count = count_used_slots(model_runner), 0
    driver = EngineDriver(model_runner, *requests, max_cache_tokens=400)
    driver.run_steps(10)
    assert driver.core.get_stats().generated_token_count == 40
    while driver.core.has_unfinished_requests:
        driver.run_steps()
        peak_slot_count = max(peak_slot_count, count_used_slots(model_runner) - initial_slot_count)
    assert peak_slot_count <= 400 + 300
    assert len({driver.get_token_ids(request)[0] for request in requests}) == 1


def test_prefix_cache_changes_no_completion_and_stays_within_its_budget(model_runner):
    initial_slot_count, driver = count_used_slots(model_runner), EngineDriver(model_runner, max_cache_tokens=600)
    for word_count in (9, 9, 40, 2, 70, 40):
        uncached_request = build_request("why " * word_count, max_tokens=5)
        cached_request = build_request(
            "why " * word_count, max_tokens=5, cache_read_keys=("a",), cache_write_keys=("a",)
        )
        driver.core.add_request(cached_request)
        driver.run_to_end()
        expected_ids = EngineDriver(model_runner, uncached_request).run_to_end().get_token_ids(uncached_request)
        assert driver.get_token_ids(cached_request) == expected_ids
        assert 0 < count_used_slots(model_runner) - initial_slot_count <= 300


def test_estimated_wait_counts_requests_that_arrive_during_a_step(probe_directory):
    with Gate(probe=probe_directory()) as gate, ThreadPoolExecutor() as pool:
        backend, resume_step, question = gate.service.backend, threading.Event(), "z" * 100
        backend.model_runner.model.register_forward_pre_hook(lambda *_: resume_step.wait(60) and None)
        backend.engine_core.throughput.seconds_per_token = 2
        try:
            calls = [pool.submit(gate.score, question) for _ in range(3)]
            wait_until(lambda: backend.estimate_wait() == 3 * 2 * BUILDER.encode_question(question).suffix_length)
        finally:
            resume_step.set()
        assert all(call.result() for call in calls)
        wait_until(lambda: backend.estimate_wait() == 0)
