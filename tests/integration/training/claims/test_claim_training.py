"""Tests of training, evaluating and calibrating a `claim` probe on a tiny random model.

A random model writes no sentences, so most replies are stored beforehand, as those of a bundled probe are.
"""

import asyncio
import random
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from foreknow.claims.checker import ClaimChecker, ClaimPolicy
from foreknow.claims.features import list_token_layers
from foreknow.core.prompt import PromptConfig
from foreknow.errors import TooFewRowsError
from foreknow.models.checkpoint import Checkpoint
from foreknow.probe.file import load_probes
from foreknow_training.claims.dataset import build_claim_dataset
from foreknow_training.claims.generation import Generation, ReplyStore
from foreknow_training.claims.probe.withholding import WithholdingSimulator
from foreknow_training.claims.prompts import read_prompts
from foreknow_training.datasets.keys import compute_digest
from foreknow_training.extraction import engines
from foreknow_training.extraction.extractor import ActivationExtractor
from foreknow_training.workflows.evaluate import EvaluationOptions, calibrate_probes, evaluate_probes
from foreknow_training.workflows.train import TrainingOptions, train_probes
from tests.support.models.tiny_models import TOKEN_CONFIG
from tests.support.training_runs import make_name, patch_for_fast_training, read_report, write_rows

SAMPLED_REPLY_COUNT = 2


def create_extractor(model, output_directory):
    return ActivationExtractor(Checkpoint(model), PromptConfig(), output_directory, "cpu", "fp32")


def prepare_run(model, output_directory, subject_count, seed):
    """Write a table of facts and the replies about its subjects, whose true years are 1811. Return the table's path."""
    rng = random.Random(seed)
    rows = [
        {"subject": make_name(rng, "BCD"), "relation": "year sold", "answer": "1811", "set": "ab"[index % 2]}
        | {"held_out": index % 5 < 2}
        for index in range(subject_count)
    ]
    output_directory.mkdir()
    data_path = write_rows(output_directory.with_suffix(".jsonl"), rows)
    extractor = create_extractor(model, output_directory)
    lines = []
    for prompt in read_prompts(data_path)[SAMPLED_REPLY_COUNT:]:
        text = f"Sold in {rng.choice([1811, 1977])}, sold {prompt.subject}."
        token_ids = [*extractor.checkpoint.tokenizer.encode_answer(text), TOKEN_CONFIG["eos_token_id"]]
        setup = compute_digest(extractor.model_and_prompt)
        lines.append(Generation(question=prompt.key, setup=setup, text=text, token_ids=token_ids).model_dump_json())
    (output_directory / "generations.jsonl").write_text("\n".join(lines) + "\n")
    return data_path


@pytest.fixture(scope="module")
def options(model_directory, tmp_path_factory):
    """The options of a finished training run."""
    output_directory = tmp_path_factory.mktemp("claims") / "out"
    data = [prepare_run(model_directory(), output_directory, 80, seed=0)]
    options = TrainingOptions(model=model_directory(), kind="claim", data=data, out=output_directory, dtype="fp32")
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_for_fast_training(monkeypatch)
        train_probes(options)
    return options


def test_training_writes_a_probe_with_both_outputs_and_its_report(options):
    (probe,) = load_probes(options.out)
    metrics = probe.header.held_out
    assert probe.header.span_kinds == ("date",)
    assert metrics["claims"]["subsets"]["real subjects"]["auroc"]["value"] > 0.9
    assert metrics["claims"]["subsets"]["real subjects"]["left_out_auroc"]["value"] > 0.9
    assert metrics["claims"]["policies"]["drop the sentence"]["false_claims_withheld"]["value"] > 0.8
    assert metrics["extra_outputs"]["is_claim"]["auroc"]["value"] > 0.9
    assert {check["result"] for check in read_report(options.out)["probes"]["claim"]["audit"]} <= {"passed", "warning"}
    assert "Withholding at the default threshold" in (options.out / "report.html").read_text()
    assert len((options.out / "generations.jsonl").read_text().splitlines()) == len(read_prompts(options.data[0]))


def test_simulated_withholding_matches_the_service(options):
    (probe,) = load_probes(options.out)
    with closing(create_extractor(options.model, options.out)) as extractor:
        dataset = build_claim_dataset(read_prompts(options.data[0]), extractor, None, options.out)
        store = ReplyStore(extractor, options.out)
    rows = np.arange(len(dataset))
    scores = WithholdingSimulator(dataset).compute_segment_scores(
        dataset.compute_scores(probe, rows), dataset.select_exempt_rows(probe, rows)
    )
    threshold = probe.header.calibration.threshold
    layer_indices = [store.layers.index(layer) for layer in list_token_layers(probe.header.sites)]
    is_withheld = []
    for reply in dataset.replies:
        tokens = store.load_tokens(reply.prompt)
        checker = ClaimChecker(ClaimPolicy(probe, threshold, withholds_text=True), reply.prompt.messages)
        tokens = [replace(token, hidden_states=token.hidden_states[layer_indices]) for token in tokens]
        asyncio.run(checker.add_output(reply.text, tokens, True))
        is_withheld.append(checker.withheld_claim_count > 0)
    assert set(is_withheld) == {True, False}
    assert (np.array(is_withheld)[dataset.reply_indices] == (scores.whole_reply < threshold)).all()


@pytest.mark.usefixtures("fast_training")
def test_refit_from_generations_samples_nothing_and_then_needs_no_model(options, tmp_path, monkeypatch):
    shutil.copy(options.out / "generations.jsonl", tmp_path)
    monkeypatch.setattr("foreknow_training.workflows.quantization_check._is_int8_supported", lambda device: False)
    requests = []
    run_requests = ActivationExtractor.run_requests

    def record_requests(extractor, pending_requests, *arguments):
        requests.extend(pending_requests)
        return run_requests(extractor, pending_requests, *arguments)

    monkeypatch.setattr(ActivationExtractor, "run_requests", record_requests)
    (refitted,) = train_probes(replace(options, out=tmp_path, sample=0))
    assert requests
    assert all(request.sampling_params[0].forced_token_ids for request in requests)
    (probe,) = load_probes(options.out)
    assert refitted.calibration_scores == pytest.approx(probe.calibration_scores, abs=0.01)

    monkeypatch.setattr(engines, "create_engine", lambda *_: pytest.fail("The model was loaded"))
    with pytest.raises(TooFewRowsError, match="--judge"):
        train_probes(replace(options, out=tmp_path, limit=60))


@pytest.mark.usefixtures("fast_training")
def test_evaluation_and_calibration_keep_the_second_output(options, tmp_path):
    data = [prepare_run(options.model, tmp_path / "new", 30, seed=1)]
    (probe,) = load_probes(options.out)
    new_options = EvaluationOptions(probe=[options.out], data=data, out=tmp_path / "new", dtype="fp32", sample=0)
    (evaluated,) = evaluate_probes(new_options)
    assert evaluated.header.held_out["claims"]["subsets"]["real subjects"]["auroc"]["value"] > 0.9
    (calibrated,) = calibrate_probes(new_options)
    assert calibrated.header.calibration.slope != probe.header.calibration.slope
    assert calibrated.header.output_thresholds == probe.header.output_thresholds
    policy = calibrated.header.held_out["claims"]["policies"]["drop the sentence"]
    assert policy["false_claims_withheld"]["value"] > 0.8
    assert policy["true_sentences_returned"]["value"] > 0.7
