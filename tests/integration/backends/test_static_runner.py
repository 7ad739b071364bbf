"""The static runner against transformers' uncached pass. Without `--device cuda`, its CUDA graphs are emulated."""

import random
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from foreknow.backends.pytorch.model_runner import ModelRunner
from foreknow.backends.pytorch.runners import selection
from foreknow.backends.pytorch.runners.base import Segment
from foreknow.backends.pytorch.runners.packed import PackedRunner
from foreknow.backends.pytorch.runners.static import attention, batch, graphs
from foreknow.backends.pytorch.runners.static.projections import merge_projections
from foreknow.backends.pytorch.runners.static.runner import StaticRunner
from foreknow.core.features import ActivationSite, FeatureSpec
from foreknow.models.checkpoint import Checkpoint
from foreknow.models.device import get_default_cache_mb
from tests.support.models import tiny_models
from tests.support.models.static_runner import emulate_cuda_graphs, select_static_runner_on_cpu
from tests.support.models.tiny_tokenizer import VOCAB_SIZE

FEATURE_SPEC = FeatureSpec((ActivationSite("prompt_end", 1),), uses_first_token=False)


@pytest.fixture
def load_model_runner(device):
    def load_runner(directory, dtype="fp32"):
        model_runner = ModelRunner(Checkpoint(directory), device, dtype)
        if device == "cpu" and isinstance(model_runner.runner, StaticRunner):
            model_runner.runner.graph_cache = graphs.GraphCache(model_runner._hooks, model_runner.device)
        return model_runner

    with ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(select_static_runner_on_cpu())
            stack.enter_context(emulate_cuda_graphs())
        yield load_runner


def draw_token_ids(generator, token_count):
    return generator.choices(range(4, VOCAB_SIZE), k=token_count)


def run_prompt(model_runner, token_ids, should_continue=True):
    kv_cache = model_runner.runner.create_cache()
    segment = Segment(kv_cache, token_ids, needs_logits=True, pooling_spans=[range(len(token_ids))])
    output = model_runner.forward([segment], FEATURE_SPEC, lambda hidden_states: should_continue)
    model_runner.runner.release_cache(kv_cache)
    return output


@pytest.mark.parametrize("architecture", ["gemma4_unified", "gpt2", "ouro"])
def test_mixed_steps_match_transformers(architecture, load_model_runner, model_directory, monkeypatch):
    monkeypatch.setattr(batch, "_MAX_GATHERED_KEY_COUNT", 384)  # three segments, padded to four
    model_runner = load_model_runner(model_directory(architecture))
    reference_model = Checkpoint(model_directory(architecture)).load_model(model_runner.device, torch.float32)
    runner, generator = model_runner.runner, random.Random(0)
    # The 126 tokens grow into the next key bucket. From 129 keys on, Gemma's sliding layers skip the first ones.
    steps = [(1, 7, 20, 33, 126, 140), *[(1, 1, 1, 1, 1, 1)] * 5, *[(1, 1, 1, 9, 1, 40)] * 3]
    sequences = [draw_token_ids(generator, sum(token_counts)) for token_counts in zip(*steps, strict=True)]
    expected_logits = [
        reference_model(torch.tensor([token_ids], device=model_runner.device), use_cache=False).logits[0]
        for token_ids in sequences
    ]
    kv_caches = [runner.create_cache() for _ in sequences]
    initial_replay_count = runner.graph_cache.replay_count
    for token_counts in steps:
        segments = [
            Segment(kv_cache, token_ids[len(kv_cache.slots) :][:token_count], needs_logits=True)
            for kv_cache, token_ids, token_count in zip(kv_caches, sequences, token_counts, strict=True)
        ]
        actual = model_runner.forward(segments).logits
        expected = [logits[len(cache.slots) - 1] for logits, cache in zip(expected_logits, kv_caches, strict=True)]
        torch.testing.assert_close(actual, torch.stack(expected), atol=2e-3, rtol=0)
    assert runner.graph_cache.replay_count - initial_replay_count >= 3


def test_replay_equals_uncaptured_pass_across_early_exit_eviction_and_pool_growth(
    load_model_runner, model_directory, monkeypatch
):
    monkeypatch.setattr(graphs, "_MAX_CAPTURED_PASS_COUNT", 2)
    model_runner, reference_runner = (load_model_runner(model_directory("llama")) for _ in range(2))
    reference_runner.runner.graph_cache = None
    generator, graph_cache = random.Random(0), model_runner.runner.graph_cache
    initial_capacity = model_runner.runner.kv_cache_pool.capacity
    for index in range(24):
        if index == 12:  # Later prompts get slots that the earlier graphs' tensors don't have.
            model_runner.forward([Segment(model_runner.runner.create_cache(), [5] * 600) for _ in range(2)])
        token_ids, should_continue = draw_token_ids(generator, generator.randint(1, 64)), generator.random() < 0.5
        actual = run_prompt(model_runner, token_ids, should_continue)
        expected = run_prompt(reference_runner, token_ids)
        np.testing.assert_array_equal(actual.hidden_states, expected.hidden_states)
        assert torch.equal(actual.logits, expected.logits) if should_continue else actual.logits is None
    assert model_runner.runner.kv_cache_pool.capacity > initial_capacity
    assert graph_cache.is_enabled and graph_cache.replay_count >= 20


def test_model_that_cannot_be_captured_runs_without_graphs(load_model_runner, tmp_path, caplog):
    # Dynamic RoPE compares the largest position ID with its table's length in Python.
    rope_parameters = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    model_runner = load_model_runner(tiny_models.save_model(tmp_path, rope_parameters=rope_parameters))
    first_logits, *later_logits = (run_prompt(model_runner, [5, 6, 7]).logits for _ in range(3))
    assert all(torch.equal(logits, first_logits) for logits in later_logits)
    assert model_runner.runner.graph_cache.replay_count == 0
    assert caplog.text.count("Running without CUDA graphs") == 1
    assert torch.rand(1, device=model_runner.device).isfinite()  # The capture has released the random generator.


def test_static_runner_with_wrong_logits_falls_back_to_packed(load_model_runner, model_directory, monkeypatch, caplog):
    expected = run_prompt(load_model_runner(model_directory("llama")), [5, 6, 7])
    build_mask = attention.build_additive_mask
    monkeypatch.setattr(attention, "build_additive_mask", lambda distances, *args: build_mask(distances.abs(), *args))
    model_runner = load_model_runner(model_directory("llama"))
    assert type(model_runner.runner) is PackedRunner
    assert "packed runner: cached logits differ" in caplog.text
    torch.testing.assert_close(run_prompt(model_runner, [5, 6, 7]).logits, expected.logits, atol=1e-4, rtol=0)


def test_compiled_blocks_share_code_across_layers_and_token_counts(load_model_runner, model_directory, monkeypatch):
    traced_graphs = []

    def record_graph(graph_module, example_inputs):
        traced_graphs.append(graph_module)
        return graph_module

    reference_runner = load_model_runner(model_directory("llama"))
    compile_function = partial(torch.compile, backend=record_graph)
    monkeypatch.setattr(selection, "should_compile_blocks", lambda model: True)
    monkeypatch.setattr(torch, "compile", lambda function, options, **kwargs: compile_function(function, **kwargs))
    model_runner = load_model_runner(model_directory("llama"))
    for token_count in (3, 40, 200):
        token_ids = draw_token_ids(random.Random(token_count), token_count)
        actual, expected = (run_prompt(each, token_ids).logits for each in (model_runner, reference_runner))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert len(traced_graphs) == 1


def test_failed_compilation_falls_back_to_uncompiled_blocks(load_model_runner, model_directory, monkeypatch, caplog):
    def raise_compiler_error(*args, **kwargs):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(selection, "should_compile_blocks", lambda model: True)
    monkeypatch.setattr(torch, "compile", lambda function, **options: raise_compiler_error)
    model_runner = load_model_runner(model_directory("llama"))
    assert type(model_runner.runner) is StaticRunner
    assert "uncompiled decoder blocks: Failed to find C compiler" in caplog.text


def test_merged_projections_share_one_matmul_only_for_the_same_input():
    torch.manual_seed(0)
    block = nn.ModuleDict(
        {name: nn.Linear(4, size, bias=False) for name, size in (("q_proj", 6), ("k_proj", 2), ("v_proj", 2))}
    )
    weights = [layer.weight.clone() for layer in block.values()]
    merge_projections(block)
    shared_input, other_input = torch.randn(2, 3, 4)
    inputs = shared_input, other_input, shared_input
    outputs = [layer(layer_input) for layer, layer_input in zip(block.values(), inputs, strict=True)]
    torch.testing.assert_close(outputs, [each @ weight.T for each, weight in zip(inputs, weights, strict=True)])
    query_address, key_address, value_address = (output.untyped_storage().data_ptr() for output in outputs)
    assert query_address == value_address != key_address


def test_default_cache_budget_on_cuda_follows_free_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (50 * 2**30, 80 * 2**30))
    assert get_default_cache_mb(torch.device("cuda")) == 20 * 1024
    assert get_default_cache_mb(torch.device("cpu")) == 1024
