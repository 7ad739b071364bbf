"""Regression tests for failure modes common in LLM servers. Those specific to one component are in its own tests."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import joblib
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from foreknow import Gate
from foreknow.backends.batch import run_batch
from foreknow.core.features import ActivationSite, FeatureSpec
from foreknow.core.request import EngineRequest, SamplingParams
from foreknow.errors import ProbeError


def encode_question(gate, question):
    return gate.service.registry.get_prompt_builder(gate.probes["knows"]).encode_question(question)


def run_requests(gate, requests):
    """Run `requests` concurrently, and return their final outputs in order."""
    return [output for _, output in sorted(run_batch(gate.service.backend, requests, gate.service.event_loop))]


def test_empty_completion_does_not_affect_its_batch(gate):
    prompt = encode_question(gate, "Who?")

    def generate_texts(*batch_params):
        requests = [EngineRequest(prompt, sampling_params=(params,), max_tokens=6) for params in batch_params]
        return [output.completions[0].text for output in run_requests(gate, requests)]

    greedy = SamplingParams(temperature=0.0, seed=0)
    immediate_eos = replace(greedy, forced_token_ids=(min(gate.service.backend.model_runner.eos_token_ids),))
    [expected_text] = generate_texts(greedy)
    assert expected_text
    assert generate_texts(greedy, immediate_eos, greedy) == [expected_text, "", expected_text]


def test_last_layer_hidden_state_is_captured_before_final_norm(gate, model_directory):
    reference_model = AutoModelForCausalLM.from_pretrained(model_directory())
    prompt = encode_question(gate, "Who?")
    last_layer = ActivationSite("prompt_end", reference_model.config.num_hidden_layers)
    [output] = run_requests(gate, [EngineRequest(prompt, FeatureSpec((last_layer,), uses_first_token=False))])
    captured_state = torch.tensor(output.features.hidden_states[0])
    with torch.no_grad():
        reference_output = reference_model(torch.tensor([prompt.token_ids]), output_hidden_states=True)
        normalized_state = reference_output.hidden_states[-1][0, -1]
        np.testing.assert_allclose(reference_model.model.norm(captured_state), normalized_state, atol=1e-3)
    assert not np.allclose(captured_state, normalized_state, atol=0.1)


def test_tokenizer_and_hooks_are_thread_safe(gate):
    questions = [f"Who won <|im_end|> race {index}? " * (1 + index % 5) for index in range(200)]
    with ThreadPoolExecutor(16) as executor:
        concurrent_scores = [result.score for result in executor.map(gate.score, questions)]
    assert concurrent_scores == pytest.approx([result.score for result in gate.score(questions)], abs=1e-3)


@pytest.mark.parametrize("file_name", ["knows.joblib", "knows.safetensors"])
def test_probe_loading_never_unpickles(model_directory, tmp_path, file_name):
    marker_path = tmp_path / "unpickled"

    class PicklePayload:
        def __reduce__(self):
            return marker_path.touch, ()

    joblib.dump(PicklePayload(), tmp_path / file_name)
    with pytest.raises(ProbeError):
        Gate(model_directory(), tmp_path / file_name)
    assert not marker_path.exists()
