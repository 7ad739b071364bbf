"""Invariants of the PyTorch backend on every architecture, with transformers as the reference."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from foreknow import Gate
from foreknow.backends.batch import run_batch
from foreknow.backends.pytorch.backend import PyTorchBackend
from foreknow.backends.pytorch.runners.kv_cache import PagedRunner
from foreknow.backends.pytorch.runners.static.runner import StaticRunner
from foreknow.core.features import ActivationSite, FeatureSpec
from foreknow.core.prompt import PromptConfig
from foreknow.core.request import EngineRequest, SamplingParams
from foreknow.datafiles.questions import Question
from foreknow.event_loop import EventLoopThread
from foreknow.models.checkpoint import Checkpoint
from foreknow.models.ouro import OuroForCausalLM
from foreknow.models.quantization import supports_int8
from foreknow.prompts.builder import PromptBuilder
from foreknow_training.extraction.extractor import ActivationExtractor
from foreknow_training.grading.grader import Grader
from foreknow_training.model_selection.probe_dataset import ProbeDataset
from tests.support.models import tiny_models

# The long question needs two prefill steps, and every prompt exceeds Gemma's sliding window.
QUESTIONS = ["Who?", "What is the capital of France?", "why " * 110 + "not?", "한국의 수도는? 🙂", "Where is Peru?"]


@pytest.fixture(scope="module", params=[*tiny_models.PACKED_ARCHITECTURES, *tiny_models.SEQUENTIAL_ARCHITECTURES])
def architecture(request):
    return request.param


@pytest.fixture(scope="module")
def gate(architecture, probe_directory, device):
    with Gate(probe=probe_directory(architecture), device=device, dtype="fp32") as gate:
        yield gate


@pytest.fixture(scope="module")
def reference_model(architecture, model_directory):
    model_class = OuroForCausalLM if architecture == "ouro" else AutoModelForCausalLM
    return model_class.from_pretrained(model_directory(architecture))


def encode_question(gate, question):
    return PromptBuilder(gate.service.backend.model_runner.tokenizer, PromptConfig(), 1000).encode_question(question)


def run_requests(backend, requests):
    """Return the outputs in request order."""
    with closing(EventLoopThread()) as event_loop:
        return [output for _, output in sorted(run_batch(backend, requests, event_loop))]


def test_select_runner_prefers_paged_runner_where_supported(architecture, gate, device):
    runner = gate.service.backend.model_runner.runner
    assert isinstance(runner, PagedRunner) == (architecture in tiny_models.PACKED_ARCHITECTURES)
    assert isinstance(runner, StaticRunner) == (isinstance(runner, PagedRunner) and device != "cpu")


def test_load_model_disables_hub_kernels(gate):
    assert not gate.service.backend.model_runner.model.use_kernels


@pytest.mark.parametrize("probe", ["knows", "early"])
def test_scoring_and_abstaining_generate_no_tokens(gate, probe):
    initial_stats = gate.service.backend.get_stats()
    gate.score("Who?", probe=probe)
    result = gate.generate("Who?", threshold=1, probe=probe)
    assert (result.action, result.answer, result.usage.completion_tokens) == ("abstained", None, 0)
    stats = gate.service.backend.get_stats()
    assert stats.step_count == initial_stats.step_count + 2
    assert stats.generated_token_count == initial_stats.generated_token_count


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 0.001), ("bf16", 0.02), ("int8", 0.02)])
def test_scores_match_across_training_batching_and_generation(
    architecture, probe_directory, device, tmp_path, dtype, tolerance
):
    is_quantizable = supports_int8(torch.device(device)) and architecture in tiny_models.QUANTIZABLE_ARCHITECTURES
    if dtype == "int8" and not is_quantizable:
        pytest.skip("int8 is not supported on this device or architecture")
    with (
        Gate(probe=probe_directory(architecture, int8=True), device=device, dtype=dtype) as gate,
        ThreadPoolExecutor(8) as executor,
    ):
        questions = [Question(text, correct=True) for text in QUESTIONS]
        with closing(ActivationExtractor(Checkpoint(gate.model), PromptConfig(), tmp_path, device, dtype)) as extractor:
            extraction = extractor.extract_questions(questions)
        dataset = ProbeDataset.from_grades(extraction, Grader().grade_answers(extraction, {}))
        for name, probe in gate.probes.items():
            unbatched_scores = [gate.score(question, probe=name).score for question in QUESTIONS]
            assert np.ptp(unbatched_scores) > tolerance
            training_scores = dataset.compute_scores(probe, np.arange(len(questions))).tolist()
            generation_futures = [
                executor.submit(gate.generate, question, probe=name, on_unsure="answer", max_tokens=3)
                for question in QUESTIONS
            ]
            batched_scores = [result.score for result in gate.score(QUESTIONS, probe=name)]
            generation_scores = [future.result().score for future in generation_futures]
            for scores in (training_scores, batched_scores, generation_scores):
                assert scores == pytest.approx(unbatched_scores, abs=tolerance)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_bf16_features_on_cuda_are_batch_invariant(model_type, device, tmp_path):
    if not device.startswith("cuda"):
        pytest.skip("requires --device cuda")
    # Large enough that cuBLAS and torch's reductions select their kernels by row count.
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "moe_intermediate_size": 768, "head_dim": 128}
    directory = tiny_models.save_model(tmp_path, model_type, initializer_range=0.02, **sizes)
    sites = (ActivationSite("question_mean", 4), ActivationSite("prompt_end", 4))
    feature_spec = FeatureSpec(sites, uses_first_token=True)
    with closing(PyTorchBackend(Checkpoint(directory), device, "bf16")) as backend:
        builder = PromptBuilder(backend.model_runner.tokenizer, PromptConfig(), 1000)
        questions = [*QUESTIONS, *(f"Who is {7**power}?" for power in range(40))]
        prompts = [builder.encode_question(question) for question in questions]

        def compute_features(batch, sampling_params=()):
            requests = [
                EngineRequest(prompt, feature_spec, sampling_params=sampling_params, max_tokens=4) for prompt in batch
            ]
            return [output.features.to_vector() for output in run_requests(backend, requests)]

        expected = [compute_features([prompt])[0] for prompt in prompts]
        # The tolerance covers pooling in fp32. One differently rounded bf16 value is off by 0.4%.
        for batch_size, sampling_params in ((2, ()), (len(prompts), ()), (len(prompts), (SamplingParams(),))):
            actual = compute_features(prompts[:batch_size], sampling_params)
            np.testing.assert_allclose(actual, expected[:batch_size], rtol=1e-4, atol=1e-4)


def test_greedy_decoding_matches_transformers(gate, reference_model):
    prompts = [encode_question(gate, question) for question in QUESTIONS]
    eos_token_ids = sorted(gate.service.backend.model_runner.eos_token_ids)
    expected = [
        reference_model.generate(
            torch.tensor([prompt.token_ids]), max_new_tokens=12, do_sample=False, eos_token_id=eos_token_ids
        )[0, len(prompt.token_ids) :].tolist()
        for prompt in prompts
    ]
    # The sampled sequences fork the KV cache that they share with the greedy sequence.
    sampling_params = (SamplingParams(1.0, seed=1), SamplingParams(), SamplingParams(1.0, seed=2))
    for probe_name in ("knows", "early"):
        feature_spec = gate.probes[probe_name].feature_spec
        requests = [
            EngineRequest(prompt, feature_spec, sampling_params=sampling_params, max_tokens=12) for prompt in prompts
        ]
        outputs = run_requests(gate.service.backend, requests)
        assert [list(output.completions[1].token_ids) for output in outputs] == expected, probe_name


def test_sampled_logprobs_match_transformers(gate, reference_model):
    prompt = encode_question(gate, "Who?")
    sampling_params = tuple(SamplingParams(1.0, seed) for seed in range(4))
    request = EngineRequest(prompt, gate.probes["knows"].feature_spec, sampling_params=sampling_params, max_tokens=6)
    (output,) = run_requests(gate.service.backend, [request])
    assert len({completion.token_ids for completion in output.completions}) > 1
    for completion in output.completions:
        input_ids = torch.tensor([[*prompt.token_ids, *completion.token_ids]])
        logits = reference_model(input_ids).logits[0, len(prompt.token_ids) - 1 : -1]
        expected = logits.log_softmax(-1)[range(completion.token_count), list(completion.token_ids)].sum().item()
        assert completion.cumulative_logprob == pytest.approx(expected, abs=1e-3)


def test_token_states_match_transformers(architecture, gate, reference_model):
    if architecture == "ouro":
        pytest.skip("Ouro returns no hidden states")
    prompts = [encode_question(gate, question) for question in QUESTIONS[:2]]
    requests = [
        EngineRequest(prompt, sampling_params=(SamplingParams(),), max_tokens=4, token_layers=((1, 0),))
        for prompt in prompts
    ]
    for prompt, output in zip(prompts, run_requests(gate.service.backend, requests), strict=True):
        input_ids = torch.tensor([[*prompt.token_ids, *output.completions[0].token_ids[:-1]]])
        hidden_states = reference_model(input_ids, output_hidden_states=True).hidden_states
        expected = hidden_states[0 if architecture == "mamba" else 1][0, len(prompt.token_ids) - 1 :].detach()
        np.testing.assert_allclose([token.hidden_states[0] for token in output.tokens], expected, atol=1e-4)


def test_probe_features_match_transformers(architecture, gate, reference_model):
    prompts = [encode_question(gate, question) for question in QUESTIONS]
    sites = tuple(ActivationSite(position, 1) for position in ("prompt_end", "question_mean", "question_end"))
    requests = [EngineRequest(prompt, FeatureSpec(sites, uses_first_token=True)) for prompt in prompts]
    for prompt, output in zip(prompts, run_requests(gate.service.backend, requests), strict=True):
        reference_output = reference_model(torch.tensor([prompt.token_ids]), output_hidden_states=True)
        if architecture != "ouro":  # Ouro returns no hidden states; test_looped.py checks them.
            # Mamba's hidden states omit the embeddings.
            states = reference_output.hidden_states[0 if architecture == "mamba" else 1][0].detach().numpy()
            expected_states = [states[-1], states[prompt.question_span].mean(0), states[prompt.question_span[-1]]]
            np.testing.assert_allclose(output.features.hidden_states, expected_states, atol=1e-4)
        logits = reference_output.logits[0, -1].detach()
        entropy = torch.distributions.Categorical(logits=logits).entropy()
        top_probabilities = logits.softmax(-1).topk(32).values
        logit_features = [
            entropy,
            (entropy + 0.01).log(),
            top_probabilities[0],
            top_probabilities[0].log(),
            (top_probabilities[0] / top_probabilities[1]).log(),
            top_probabilities[4].log(),
            top_probabilities[31].log(),
            top_probabilities[:5].sum(),
            logits.logsumexp(-1),
        ]
        embedding = reference_model.get_input_embeddings()(logits.argmax()[None])[0].detach()
        np.testing.assert_allclose(output.features.first_token_features, [*logit_features, *embedding], atol=1e-3)
