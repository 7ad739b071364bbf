"""Speculative decoding changes the number of steps, and nothing that a caller receives."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from foreknow import Gate
from foreknow.backends.pytorch.engine_core import EngineCore
from foreknow.backends.pytorch.model_runner import ModelRunner
from foreknow.backends.pytorch.speculation import draft_model, draft_selection
from foreknow.backends.pytorch.speculation.prompt_lookup import find_continuation
from foreknow.core.prompt import EncodedPrompt
from foreknow.core.request import EngineRequest, SamplingParams
from foreknow.errors import InvalidRequestError, ModelError
from foreknow.models.checkpoint import Checkpoint
from foreknow.models.quantization import supports_int8
from foreknow.probe.file import save_probe
from tests.support.models.tiny_models import FUSED_SIZES, make_random_probe, save_model

pytestmark = pytest.mark.skipif(not supports_int8(torch.device("cpu")), reason="requires an x86 CPU with AVX2")


def sharpen_logits(model):
    model.lm_head.weight.mul_(12)


def perturb_weights(model):
    sharpen_logits(model)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.005)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return Checkpoint(save_model(tmp_path_factory.mktemp("target"), edit_model=sharpen_logits, **FUSED_SIZES))


@pytest.fixture(scope="module")
def draft_directory(tmp_path_factory):
    """A model that often agrees with `target`."""
    return save_model(tmp_path_factory.mktemp("draft"), edit_model=perturb_weights, **FUSED_SIZES)


@pytest.fixture(scope="module")
def models(target, draft_directory):
    model_runner = ModelRunner(target, "cpu", "int8")
    return model_runner, draft_model.DraftModel(Checkpoint(draft_directory), model_runner)


@pytest.fixture(scope="module")
def probe_path(target, tmp_path_factory):
    directory = tmp_path_factory.mktemp("probes")
    save_probe(make_random_probe(target.name, supports_int8=True, hidden_size=FUSED_SIZES["hidden_size"]), directory)
    return directory


def build_request(token_ids, max_tokens, temperature=0.0, **fields):
    prompt = EncodedPrompt(token_ids, (), range(len(token_ids)))
    fields |= {"sampling_params": (SamplingParams(temperature, seed=1),), "token_layers": ((2, 0), (4, 0))}
    return EngineRequest(prompt, max_tokens=max_tokens, stream=True, **fields)


def run_requests(model_runner, draft, requests, speculates=True):
    """Return what each request's caller receives, and the number of steps."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(model_runner.runner, "memory_bound_row_count", 6 if speculates else 1)
        core, outputs = EngineCore(model_runner, 10_000, draft), defaultdict(list)
        for request in requests:
            core.add_request(request)
        while core.has_unfinished_requests:
            for output in core.run_step():
                outputs[output.request_id].append(output)
    results = {
        request_id: (
            "".join(output.text_delta for output in stream),
            [(each.text_end, each.logprob, each.hidden_states.tolist()) for output in stream for each in output.tokens],
            stream[-1].completions[0].token_ids,
            stream[-1].completions[0].finish_reason,
        )
        for request_id, stream in outputs.items()
    }
    return results, core.get_stats().step_count


def assert_caches_are_released(model_runner, draft):
    assert model_runner.runner.kv_cache_pool.used_slot_count == draft._runner.kv_cache_pool.used_slot_count == 0


@settings(max_examples=12)
@given(
    requests=st.lists(
        st.builds(
            build_request,
            st.lists(st.integers(40, 48), min_size=1, max_size=20),
            st.integers(1, 30),
            st.sampled_from([0.0, 1.0]),
            stop=st.sampled_from([(), ("e", "a")]),
        ),
        min_size=1,
        max_size=3,
    ),
    uses_draft_model=st.booleans(),
)
def test_speculation_does_not_change_the_outputs(models, requests, uses_draft_model):
    model_runner, draft = models
    expected, _ = run_requests(model_runner, None, requests, speculates=False)
    assert run_requests(model_runner, draft if uses_draft_model else None, requests)[0] == expected
    assert_caches_are_released(model_runner, draft)


def test_accepted_drafts_save_steps_and_stop_at_any_eos_token(models, monkeypatch):
    model_runner, draft = models
    monkeypatch.setattr(model_runner, "eos_token_ids", set())
    monkeypatch.setattr(draft_model, "_MAX_CONTEXT_TOKENS", 50)
    monkeypatch.setattr(draft_model, "_MAX_UNREAD_TOKENS", 40)
    request = build_request([40, 41, 42], 60)
    expected, plain_step_count = run_requests(model_runner, None, [request], speculates=False)
    results, step_count = run_requests(model_runner, draft, [request])
    assert results == expected
    assert step_count < plain_step_count * 0.7
    token_ids = expected[request.request_id][2]
    for eos_token_id in token_ids[8:16]:
        monkeypatch.setattr(model_runner, "eos_token_ids", {eos_token_id})
        results, _ = run_requests(model_runner, draft, [request])
        assert results[request.request_id][2:] == (token_ids[: token_ids.index(eos_token_id) + 1], "stop")


def test_abort_releases_the_draft_cache(models, monkeypatch):
    model_runner, draft = models
    monkeypatch.setattr(model_runner, "eos_token_ids", set())
    core, request = EngineCore(model_runner, 10_000, draft), build_request([40, 41, 42], 200)
    core.add_request(request)
    while not draft._runner.kv_cache_pool.used_slot_count:
        assert core.has_unfinished_requests
        core.run_step()
    core.abort_request(request.request_id)
    core.run_step()
    assert_caches_are_released(model_runner, draft)


@pytest.mark.parametrize(
    ("token_ids", "expected"),
    [
        ([1], ([], 0)),
        ([1, 2, 3], ([], 0)),
        ([1, 2, 3, 4, 5, 9, 2, 8, 1, 2], ([3, 4, 5], 2)),  # the longest match
        ([2, 3, 3, 3, 2, 4, 5, 6, 2], ([4, 5, 6], 1)),  # the latest
        ([1, 2, 1, 2], ([1, 2, 1], 2)),  # a cycle
    ],
)
def test_find_continuation(token_ids, expected):
    assert find_continuation(token_ids, 3) == expected


def test_gate_generates_the_same_answer_with_a_draft_model(probe_path, draft_directory):
    answers, step_counts = [], []
    for name in ("none", draft_directory):
        with Gate(probe=probe_path, device="cpu", dtype="int8", draft_model=name) as gate:
            answers.append([gate.generate(f"Who is {index}?", on_unsure="answer").answer for index in range(4)])
            step_counts.append(gate.service.backend.get_stats().step_count)
    assert answers[0] == answers[1]
    assert np.diff(step_counts) < 0


def test_unusable_draft_model_is_reported(probe_path, draft_directory, model_directory, tmp_path):
    with pytest.raises(InvalidRequestError, match="requires dtype int8, and the model runs in fp32"):
        Gate(probe=probe_path, device="cpu", dtype="fp32", draft_model=draft_directory)
    with pytest.raises(ModelError, match="fused int8 runner"):
        Gate(probe=probe_path, device="cpu", dtype="int8", draft_model=model_directory("qwen3"))
    tokenizer_path = tmp_path / "tokenizer.json"
    save_model(tmp_path, **FUSED_SIZES)
    tokenizer_path.write_text(tokenizer_path.read_text().replace('"~"', '"~~"'))
    with pytest.raises(InvalidRequestError, match="another tokenizer"):
        Gate(probe=probe_path, device="cpu", dtype="int8", draft_model=tmp_path)


def test_default_draft_model_is_optional(target, draft_directory, tmp_path, monkeypatch, caplog):
    assert draft_selection.open_draft_checkpoint("auto", target, "int8") is None
    monkeypatch.setitem(draft_selection._DEFAULT_DRAFT_MODELS, target.name, draft_directory)
    assert draft_selection.open_draft_checkpoint("auto", target, "int8").name == draft_directory
    assert draft_selection.open_draft_checkpoint("auto", target, "bf16") is None
    monkeypatch.setitem(draft_selection._DEFAULT_DRAFT_MODELS, target.name, str(tmp_path / "missing"))
    assert draft_selection.open_draft_checkpoint("auto", target, "int8") is None
    assert "without the draft model" in caplog.text
