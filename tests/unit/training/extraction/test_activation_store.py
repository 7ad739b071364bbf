"""The activation store's size, precision and sharing of records."""

import numpy as np
import pytest

from foreknow.core.features import PROMPT_TOKEN_POSITIONS, ActivationSite, FeatureSpec, ProbeFeatures
from foreknow_training.extraction.activation_store import ActivationStore, FeatureSizes
from foreknow_training.kinds import TRAINING_KINDS

MODEL_SITES = [ActivationSite(token, layer) for token in PROMPT_TOKEN_POSITIONS for layer in range(37)]
SIZES = FeatureSizes(hidden_size=4096, statistic_count=9, embedding_size=4096)
KEY = "k" * 16


def open_store(directory, kind_name):
    plan = TRAINING_KINDS[kind_name].plan_extraction(generates_samples=False, loop=None, stores_all_layers=False)
    return ActivationStore(directory / "store", plan.select_features(MODEL_SITES), SIZES, MODEL_SITES)


def generate_features(feature_spec, seed=0):
    rng = np.random.default_rng(seed)
    first_token_count = feature_spec.uses_first_token * (SIZES.statistic_count + SIZES.embedding_size)
    hidden_states = rng.standard_normal((len(feature_spec.sites), SIZES.hidden_size), np.float32)
    return ProbeFeatures(hidden_states, rng.standard_normal(first_token_count, np.float32))


@pytest.mark.parametrize("kind_name", sorted(TRAINING_KINDS.keys() - {"claim"}))
def test_100000_rows_take_under_10_gb_at_hidden_size_4096(tmp_path, kind_name):
    store = open_store(tmp_path, kind_name)
    store.add_record(KEY, generate_features(store.feature_spec))
    (path,) = tmp_path.glob("*.bin")
    assert 100_000 * path.stat().st_size < 10**10


def test_values_beyond_the_fp16_range_keep_11_bits_and_statistics_are_exact(tmp_path):
    store = open_store(tmp_path, "knows")
    features = generate_features(store.feature_spec)
    features.hidden_states[0, 7] = -3e6  # a massive activation among values near 1
    features.hidden_states[1] *= 1e-20
    features.hidden_states[2] *= 1e30
    features.hidden_states[3] = 0
    store.add_record(KEY, features)
    reopened = open_store(tmp_path, "knows")
    (vector,) = reopened.read_features(store.feature_spec, reopened.get_record_indices([KEY]))
    states, first_token_features = np.split(vector, [features.hidden_states.size])
    for actual, expected in zip(states.reshape(features.hidden_states.shape), features.hidden_states, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2**-11, atol=2**-38 * np.abs(expected).max())
    np.testing.assert_array_equal(first_token_features[:9], features.first_token_features[:9])
    np.testing.assert_allclose(first_token_features, features.first_token_features, rtol=2**-11, atol=1e-9)


def test_a_store_reads_the_records_of_a_kind_that_stored_more_but_not_the_reverse(tmp_path):
    knows_store = open_store(tmp_path, "knows")
    knows_store.add_record(KEY, generate_features(knows_store.feature_spec))
    scope_store, other_key = open_store(tmp_path, "scope"), "o" * 16
    scope_features = generate_features(scope_store.feature_spec, seed=1)
    scope_store.add_record(other_key, scope_features)

    own, shared = scope_store.read_features(scope_store.feature_spec, scope_store.get_record_indices([other_key, KEY]))
    np.testing.assert_allclose(own, scope_features.to_vector(), rtol=2**-11, atol=1e-9)
    assert [shared.tolist()] == knows_store.read_features(scope_store.feature_spec, np.array([0])).tolist()
    assert other_key not in open_store(tmp_path, "knows")
    with pytest.raises(ValueError, match="does not include"):
        scope_store.read_features(FeatureSpec((), uses_first_token=True), np.array([0]))
