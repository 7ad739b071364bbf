"""Tests of `foreknow import` and `foreknow export`."""

import joblib
import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from transformers import AutoModelForCausalLM, AutoTokenizer

from foreknow import Gate
from foreknow.errors import ForeknowError
from foreknow.probe.file import load_probes
from tests.support.servers import invoke_cli

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

QUESTIONS = [f"who painted number {index}" if index % 2 else f"Which year {index}?" for index in range(24)]
LABELS = np.arange(24) % 2


@pytest.fixture(scope="module")
def hidden_states(model_directory):
    """Extract layer 2 at the last prompt token of each question with transformers only, as a user would."""
    tokenizer = AutoTokenizer.from_pretrained(model_directory())
    model = AutoModelForCausalLM.from_pretrained(model_directory())

    def extract_hidden_state(question):
        messages = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        return model(**inputs, output_hidden_states=True).hidden_states[2][0, -1]

    return torch.stack(list(map(extract_hidden_state, QUESTIONS))).detach().numpy()


@pytest.fixture
def import_pipeline(model_directory, tmp_path):
    """Return a function that saves a pipeline and imports it into `tmp_path / "out"`."""

    def run_import(pipeline, *arguments, layer_index=2):
        pipeline_path = tmp_path / "pipeline.joblib"
        joblib.dump(pipeline, pipeline_path)
        model_arguments = ("--model", model_directory(), "--layer", layer_index, "--dtype", "fp32")
        return invoke_cli("import", pipeline_path, *model_arguments, "--out", tmp_path / "out", *arguments)

    return run_import


@pytest.mark.parametrize(
    ("steps", "labels", "arguments", "positive_index"),
    [
        ((StandardScaler(), PCA(5), LogisticRegression(alpha=10)), LABELS, (), 1),
        ((StandardScaler(), MLPClassifier((8, 4), max_iter=30, random_state=0)), LABELS == 1, (), 1),
        ((LogisticRegression(),), np.array(["unknown", "known"])[LABELS], ("--positive", "known"), 0),
    ],
)
def test_import_preserves_pipeline_scores(
    import_pipeline, hidden_states, tmp_path, steps, labels, arguments, positive_index
):
    pipeline = make_pipeline(*steps).fit(hidden_states, labels)
    assert "not calibrated" in import_pipeline(pipeline, *arguments).stdout
    with Gate(probe=tmp_path / "out", dtype="fp32") as gate:
        results = gate.score(QUESTIONS)
    expected_scores = pipeline.predict_proba(hidden_states)[:, positive_index]
    assert [result.score for result in results] == pytest.approx(expected_scores, abs=1e-3)
    assert {result.verdict for result in results} == {"doesnt_know"}


@pytest.mark.parametrize(
    ("steps", "labels", "layer_index", "feature_count", "expected_message"),
    [
        ((RandomForestClassifier(2),), LABELS, 2, 32, "ends in a RandomForestClassifier"),
        ((Normalizer(), LogisticRegression()), LABELS, 2, 32, "these steps is nonlinear: normalizer"),
        ((MLPClassifier(2, activation="tanh", max_iter=1),), LABELS, 2, 32, "uses tanh"),
        ((LogisticRegression(),), np.array(["no", "yes"])[LABELS], 2, 32, "--positive"),
        ((LogisticRegression(),), LABELS, 2, 16, "takes 16 features"),
        ((LogisticRegression(),), LABELS, 5, 32, "layers 0 to 4"),
        ((LogisticRegression(),), LABELS, 4, 32, "before the final norm"),
    ],
)
def test_import_rejects_a_pipeline_whose_scores_it_cannot_reproduce(
    import_pipeline, hidden_states, steps, labels, layer_index, feature_count, expected_message
):
    pipeline = make_pipeline(*steps).fit(hidden_states[:, :feature_count], labels)
    with pytest.raises(ForeknowError, match=expected_message):
        import_pipeline(pipeline, layer_index=layer_index)


@pytest.mark.parametrize("is_linear", [True, False])
def test_export_preserves_scores_and_round_trips(trained_directory, probe_directory, tmp_path, is_linear):
    probe_path = (probe_directory() if is_linear else trained_directory) / "knows.safetensors"
    pipeline_path = tmp_path / "pipeline.joblib"
    invoke_cli("export", probe_path.parent, "--out", pipeline_path)
    pipeline = joblib.load(pipeline_path)
    with Gate(probe=probe_path, dtype="fp32") as gate:
        expected_scores = [result.score for result in gate.score(QUESTIONS)]
        features = gate.features(QUESTIONS)
    assert pipeline.predict_proba(features)[:, 1] == pytest.approx(expected_scores, abs=1e-4)
    assert b"foreknow." not in pipeline_path.read_bytes()  # The pickle must load without foreknow installed.

    invoke_cli("import", pipeline_path, "--out", tmp_path / "imported")
    assert (tmp_path / "imported" / probe_path.name).read_bytes() == probe_path.read_bytes()
    with pytest.raises(ForeknowError, match="already contains a probe"):
        invoke_cli("import", pipeline_path, "--out", tmp_path / "imported")

    # Refitting invalidates the calibration.
    joblib.dump(pipeline.fit(features, LABELS), pipeline_path)
    invoke_cli("import", pipeline_path, "--out", tmp_path / "refitted")
    (refitted_probe,) = load_probes(tmp_path / "refitted")
    assert (refitted_probe.header.error_bounds, refitted_probe.header.calibration.threshold) == (None, None)
