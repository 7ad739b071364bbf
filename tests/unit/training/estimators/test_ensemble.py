"""The `knows` ensemble, its back-off, and calibration on left-out sets, on synthetic hidden states."""

import numpy as np
import pytest
from scipy.special import expit

from foreknow.core.features import LOGIT_FEATURE_NAMES, ActivationSite, FeatureSpec, ProbeFeatures
from foreknow.core.prompt import ModelFingerprint, PromptConfig
from foreknow.datafiles.questions import Question
from foreknow.probe.probe import ModelIdentity
from foreknow_training.estimators import mlp
from foreknow_training.estimators.calibration import find_default_threshold, find_threshold_across_sets
from foreknow_training.estimators.ensemble.estimator import Ensemble
from foreknow_training.estimators.ensemble.mixing import MixingWeights
from foreknow_training.estimators.fitting import balance_sets, build_training_targets
from foreknow_training.extraction.activation_store import ActivationStore, FeatureSizes
from foreknow_training.kinds import TRAINING_KINDS
from foreknow_training.model_selection.cross_validation import CrossValidationSplits
from foreknow_training.model_selection.probe_dataset import ProbeDataset

HIDDEN_SIZE = 24
FEATURE_SPEC = FeatureSpec((ActivationSite("prompt_end", 1), ActivationSite("question_end", 1)), uses_first_token=True)


def build_dataset(directory, set_sizes):
    """Each set is a cluster. Its labels depend on the entropy, and on a hidden dimension that only this set uses."""
    rng = np.random.default_rng(0)
    logit_count = len(LOGIT_FEATURE_NAMES)
    sizes = FeatureSizes(HIDDEN_SIZE, logit_count, HIDDEN_SIZE)
    store = ActivationStore(directory / "store", FEATURE_SPEC, sizes, FEATURE_SPEC.sites)
    questions, labels = [], []
    for set_index, set_size in enumerate(set_sizes):
        center = 3 * rng.normal(size=HIDDEN_SIZE)
        for _ in range(set_size):
            states, first_token = rng.normal(size=(2, HIDDEN_SIZE)), rng.normal(size=logit_count + HIDDEN_SIZE)
            log_entropy = first_token[LOGIT_FEATURE_NAMES.index("log_entropy")]
            labels.append(rng.random() < expit(2 * states[1, set_index] - 2 * log_entropy))
            states[0] += center
            store.add_record(f"{len(questions):016x}", ProbeFeatures(np.float32(states), np.float32(first_token)))
            questions.append(Question(f"q{len(questions)}", dataset_name=f"set {set_index}"))
    return ProbeDataset.from_labels(questions, labels, store, (f"{index:016x}" for index in range(len(labels))), "fp32")


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    dataset = build_dataset(tmp_path_factory.mktemp("ensemble"), [300, 150, 150, 150])
    return CrossValidationSplits(dataset, np.arange(len(dataset)))


@pytest.fixture(scope="module")
def ensemble(splits):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(mlp, "STEP_COUNT_RANGE", (60, 60))
        return Ensemble.fit(splits, FEATURE_SPEC, balance_sets(splits, build_training_targets(splits)))


@pytest.fixture(scope="module")
def fitted_probe(ensemble, splits):
    fingerprint = ModelFingerprint(weights="", tokenizer="", chat_template="")
    model = ModelIdentity(name="model", revision=None, fingerprint=fingerprint)
    config = TRAINING_KINDS["knows"].create_probe_config(model, PromptConfig())
    return ensemble.to_estimator().build_probe("knows", splits, config)


def test_probe_layers_compute_the_mixed_logits(ensemble, splits, fitted_probe):
    expected_logits = ensemble.to_estimator().logits
    assert ensemble.mixing_weights.backoff_rate > 0
    for split_index, probe in (-1, fitted_probe.probe), (5, fitted_probe.left_out_probes["set 0"]):
        actual_logits = splits.dataset.compute_logits(probe, splits.row_indices)
        np.testing.assert_allclose(actual_logits, expected_logits[split_index], atol=1e-3)


def test_left_out_sets_are_farther_than_held_out_folds(ensemble, splits):
    distances = ensemble.distance.distances
    assert np.median(splits.select_out_of_fold_logits(distances)) == pytest.approx(1)
    assert (splits.select_left_out_logits(distances) > 1.4).mean() > 0.95


def test_distant_rows_are_scored_mostly_by_entropy():
    member_logits = np.array([[3.0, 3.0, 3.0], [3.0, 3.0, 3.0], [-1.0, -1.0, -1.0]])
    weights = MixingWeights(linear_slope=0.5, network_slope=0.5, entropy_slope=0, backoff_rate=0.25)
    assert weights.compute_logits(member_logits, np.array([0.5, 2, 10])) == pytest.approx([2, 1.1, -0.7])


def test_calibration_rows_are_scored_without_their_set(splits, fitted_probe):
    for set_name, probe in fitted_probe.left_out_probes.items():
        set_mask = splits.set_names == set_name
        expected_scores = splits.dataset.compute_scores(probe, splits.row_indices[set_mask])
        np.testing.assert_allclose(fitted_probe.probe.calibration_scores[set_mask], expected_scores, atol=1e-3)
    assert len(fitted_probe.left_out_probes) == 4


def test_sets_have_equal_weight_unless_they_are_tiny(splits, tmp_path):
    assert [splits.set_weights[splits.set_names == f"set {index}"].sum() for index in range(4)] == pytest.approx(
        [187.5] * 4
    )
    tiny_splits = CrossValidationSplits(build_dataset(tmp_path, [97, 3]), np.arange(100))
    assert not tiny_splits.has_several_sets
    assert tiny_splits.set_weights[-3:].sum() == pytest.approx(tiny_splits.set_weights[:-3].sum() / 5)


def test_threshold_across_sets_is_not_lowered_by_easy_sets():
    # Each set has 20 rows at 0.6 and 20 at 0.9. In the two hard sets, those at 0.6 are all wrong.
    scores = np.tile(np.repeat([0.6, 0.9], 20), 5)
    set_names = np.repeat(["easy 1", "easy 2", "easy 3", "hard 1", "hard 2"], 40)
    labels = (scores > 0.6) | np.strings.startswith(set_names, "easy")
    assert find_default_threshold(scores, labels) == 0.5
    assert find_threshold_across_sets(scores, labels, set_names, 0.5) == 0.9
    assert find_threshold_across_sets(scores[:160], labels[:160], set_names[:160], 0.5) == 0.5
    assert find_threshold_across_sets(scores, ~labels, set_names, 0.5) is None


def test_small_dataset_never_trains_on_a_set_with_only_test_rows(tmp_path):
    dataset = build_dataset(tmp_path, [120, 120])
    assert len(dataset.make_train_test_splits()) == 5
    dataset.held_out_mask[120:] = True
    ((train_rows, _),) = dataset.make_train_test_splits()
    assert set(dataset.set_names[train_rows]) == {"set 0"}
