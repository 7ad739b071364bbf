"""Fitting, model selection and evaluation of probes on a tiny model."""

import html
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from foreknow import Gate
from foreknow.core.features import ActivationSite, FeatureSpec
from foreknow.errors import DataError, InvalidRequestError
from foreknow.models.quantization import supports_int8
from foreknow.probe.probe import AGREEMENT_CAVEAT
from foreknow_training.estimators.linear_probe import fit_site
from foreknow_training.evaluation.evaluator import BASELINE_COSTS
from foreknow_training.kinds import TRAINING_KINDS
from foreknow_training.model_selection.cross_validation import CrossValidationSplits
from foreknow_training.workflows.stages.fitting import fit_and_evaluate
from foreknow_training.workflows.train import train_probes
from tests.support.training_runs import build_graded_dataset, make_probe_config, read_report


def add_held_out_column(rows):
    """Assign 40% of `rows` to the test set."""
    return [row | {"held_out": index % 10 >= 6} for index, row in enumerate(rows)]


def replace_labels(dataset, labels):
    return replace(dataset, labels=labels, soft_labels=labels.astype(float))


def fit_probes_with_metrics(dataset, options):
    """Return (probe, test metrics) for `knows` and for `knows-fast`."""
    config, train_test_splits = make_probe_config(options), dataset.make_train_test_splits()
    fitted_probes, all_predictions, evaluator = fit_and_evaluate(dataset, config, train_test_splits, {})
    return [
        (fitted.probe, evaluator.compute_metrics(predictions))
        for fitted, predictions in zip(fitted_probes, all_predictions, strict=True)
    ]


def build_synthetic_dataset(options, monkeypatch, compute_signal):
    """Build a dataset whose hidden states are Gaussian noise plus `compute_signal(site, dataset)` in every dimension.

    It has two relations and two sets, each with balanced labels.
    """
    dataset = build_graded_dataset(options)
    indices = np.arange(len(dataset))
    dataset = replace(
        replace_labels(dataset, indices % 2 == 0),
        store_indices=indices,
        relations=(indices // 2 % 2).astype(str),
        set_names=(indices // 4 % 2).astype(str),
    )

    def generate_noise(seed, feature_count):
        return np.random.default_rng(seed).normal(size=(len(indices), feature_count))

    def read_features(feature_spec, record_indices):
        blocks = [
            generate_noise(dataset.store.sites.index(site), 32) + compute_signal(site, dataset)[:, None]
            for site in feature_spec.sites
        ]
        if feature_spec.uses_first_token:
            blocks.append(generate_noise(99, 41))
        return np.hstack(blocks)[record_indices].astype(np.float32)

    monkeypatch.setattr(dataset.store, "read_features", read_features)
    return dataset


def fit_fast_probe(dataset, options):
    _, fast_probe = TRAINING_KINDS["knows"].fit_probes(
        CrossValidationSplits(dataset, np.arange(len(dataset))), make_probe_config(options), None
    )
    return fast_probe


def get_deepest_layer(fitted_probe):
    return max(site.layer for site in fitted_probe.probe.header.sites)


def test_default_run_reports_all_metrics_and_baselines(trained_directory):
    report = read_report(trained_directory)
    run_metadata = report["runs"]["knows"]
    assert sum(run_metadata["labels"].values()) == 1000
    assert set(run_metadata["added"]) == {"unknowable", "lower_case", "search_box", "reworded"}
    assert list(run_metadata["layer_map"]) == ["subject_end", "prompt_end", "answer_start", "answer_end"]
    layer_aurocs = [layer["auroc"] for layer in run_metadata["layer_map"]["prompt_end"]["layers"]]
    assert len(layer_aurocs) == 5
    assert layer_aurocs[0] < 0.6  # all prompts end in the same token, so its embedding is uninformative
    assert max(layer_aurocs) > 0.8
    for probe_report in report["probes"].values():
        metrics = probe_report["held_out"]
        assert metrics["method"] == "split"
        assert metrics["auroc"]["low"] > 0.85
        assert set(metrics["baselines"]) == set(BASELINE_COSTS) - {"recognition", "statement_log_probability"}
        assert metrics["baselines"]["p_true"]["rows"] == 60
        assert metrics["baselines"]["semantic_entropy"]["extra_tokens"] == pytest.approx(30, abs=1)
        invented_row_count = metrics["unanswerable"]["invented subjects"]["rows"]
        assert metrics["rows"] + invented_row_count == probe_report["error_bounds"]["subjects"]
        assert set(metrics["sets"]) == {"one", "two"}
        assert len(probe_report["relations"]) == 4
        assert metrics["wordings"]["never_trained_on"]["rows"] > 0
        assert "failed" not in {check["result"] for check in probe_report["audit"]}
        assert str(trained_directory.parent) not in json.dumps(probe_report["made_by"])


def test_small_run_cross_fits_a_servable_probe_without_error_bounds(make_options, example_rows):
    options = make_options(example_rows[:100])
    train_probes(options)
    metrics = read_report(options.out)["probes"]["knows"]["held_out"]
    assert (metrics["method"], metrics["rows"]) == ("cross-fitting", 100)
    assert metrics["auroc"]["value"] > 0.9
    with Gate(probe=options.out) as gate:
        for probe_name in ("knows", "knows-fast"):
            results = gate.score([row["question"] for row in example_rows[900:1000]], probe=probe_name)
            assert np.mean(np.array([result.verdict for result in results]) == ["knows", "doesnt_know"] * 50) > 0.85
        assert gate.probes["knows-fast"].feature_spec.is_question_only
        with pytest.raises(InvalidRequestError, match="foreknow calibrate"):
            gate.score("Who?", max_error=0.9)


def test_sample_rows_is_unbiased_for_questions_without_a_subject(make_options, example_rows):
    rows = [
        row | {"correct": True, "subject": index if index % 2 else None} for index, row in enumerate(example_rows[:600])
    ]
    dataset = build_graded_dataset(make_options(rows))
    for mask in (dataset.held_out_mask, ~dataset.held_out_mask):
        assert np.mean(dataset.sample_rows(np.flatnonzero(mask), 60) % 2) == pytest.approx(0.5, abs=0.17)


def test_recipe_plain_saves_the_linear_baseline_as_the_probe(make_options, example_rows):
    probe, _ = train_probes(make_options(add_held_out_column(example_rows[:100]), recipe="plain"))
    assert [site.token for site in probe.header.sites] == ["prompt_end"]
    assert len(probe.layers) == 1
    assert probe.header.held_out["rows"] == 40
    assert probe.header.held_out["auroc"] == probe.header.held_out["baselines"]["plain_recipe"]["auroc"]


def test_linear_probe_matches_scikit_learn_on_unambiguous_rows(make_options, example_rows):
    row_indices, site = np.arange(200), ActivationSite("prompt_end", 2)
    unambiguous_mask = row_indices % 5 > 0
    dataset = replace(build_graded_dataset(make_options(example_rows[:200])), unambiguous_mask=unambiguous_mask)
    features = dataset.load_features(FeatureSpec((site,), uses_first_token=False), row_indices)
    reference = make_pipeline(StandardScaler(), LogisticRegression(alpha=10))
    reference.fit(features[unambiguous_mask], dataset.labels[unambiguous_mask])
    logits = fit_site(CrossValidationSplits(dataset, row_indices), site).logits[-1]
    np.testing.assert_allclose(logits, reference.decision_function(features), atol=0.05)


def test_agreement_labels_need_no_reference_answers_and_are_declared_by_the_probe(make_options, example_rows):
    rows_without_answers = [{"question": row["question"]} for row in example_rows[:100]]
    options = make_options(add_held_out_column(rows_without_answers + example_rows[100:200]))
    with pytest.raises(DataError, match=r"line 1: no 'answer'.*--label-by agreement"):
        train_probes(options)

    options = replace(options, label_by="agreement")
    # A random model's samples never agree. Make them identical for the "Who" questions and some incorrect answers.
    cache_entries = build_graded_dataset(options).answers
    with (options.out / "answers.jsonl").open("a") as file:
        for entry in cache_entries[::2] + cache_entries[7::10]:
            file.write(entry.model_copy(update={"answers": entry.answers[:1] * 6}).model_dump_json() + "\n")
    probe, _ = train_probes(options)
    comparison = probe.header.held_out["against_grades"]
    assert comparison["rows"] == 40
    assert 0 < comparison["steady_but_wrong"]["value"] < 0.5 < comparison["labels_match"]["value"] < 1
    assert AGREEMENT_CAVEAT in html.unescape((options.out / "report.html").read_text())
    with Gate(probe=options.out) as gate:
        assert gate.score("Who?").measures == "agreement"
        with pytest.raises(InvalidRequestError, match="samples agree"):
            gate.score("Who?", max_error=0.9)


@pytest.mark.parametrize("first_informative_layer", [1, 2])
def test_knows_fast_selects_the_first_informative_layer(
    make_options, example_rows, monkeypatch, first_informative_layer
):
    def compute_signal(site, dataset):
        return dataset.labels if site.layer >= first_informative_layer else np.zeros(len(dataset))

    options = make_options(example_rows[:200])
    dataset = build_synthetic_dataset(options, monkeypatch, compute_signal)
    assert get_deepest_layer(fit_fast_probe(dataset, options)) == first_informative_layer


def test_knows_fast_keeps_half_the_depth_when_only_pooled_auroc_is_defined(make_options, example_rows, monkeypatch):
    options = make_options(example_rows[:200])
    dataset = build_synthetic_dataset(options, monkeypatch, lambda site, dataset: dataset.labels)
    dataset = replace(dataset, set_names=np.full(200, "one"), relations=np.full(200, ""))
    assert get_deepest_layer(fit_fast_probe(dataset, options)) == 2


def test_knows_fast_skips_a_layer_that_does_not_generalize_across_sets(make_options, example_rows, monkeypatch):
    def compute_signal(site, dataset):
        if site.layer > 1:
            return dataset.labels
        # At layer 1, each set encodes its labels at a different token position.
        informative_set = "1" if site.token == "question_end" else "0"
        return 2 * dataset.labels * (dataset.set_names == informative_set)

    options = make_options(example_rows[:200])
    fast_probe = fit_fast_probe(build_synthetic_dataset(options, monkeypatch, compute_signal), options)
    first_result = fast_probe.search_results[0]
    assert first_result.auroc > 0.99
    assert first_result.left_out_sets_auroc < 0.7
    assert get_deepest_layer(fast_probe) == 2


def test_left_out_set_is_scored_by_a_fit_without_its_labels(make_options, example_rows):
    options = make_options(add_held_out_column(example_rows[:300]))
    second_set_mask = np.arange(300) >= 220
    dataset = replace(build_graded_dataset(options), set_names=second_set_mask.astype(str))
    assert all(metrics.left_out_sets_auroc.low > 0.8 for _, metrics in fit_probes_with_metrics(dataset, options))

    # With the second set's labels inverted, a fit on either set ranks the other in reverse.
    (_, metrics), _ = fit_probes_with_metrics(replace_labels(dataset, dataset.labels ^ second_set_mask), options)
    assert metrics.left_out_sets_auroc.high < 0.5  # The entropy member, which the inversion hardly affects, adds noise.
    assert metrics.baselines["question_text"].left_out_sets_auroc.high < 0.2


def test_labels_of_test_rows_and_unseen_wordings_do_not_affect_the_probe(make_options, example_rows):
    options = make_options(add_held_out_column(example_rows[:200]))
    dataset = replace(build_graded_dataset(options), unseen_wording_mask=np.arange(200) % 7 == 0)
    withheld_mask = dataset.held_out_mask | dataset.unseen_wording_mask
    inverted_dataset = replace(
        dataset, labels=dataset.labels ^ withheld_mask, soft_labels=dataset.soft_labels + withheld_mask
    )
    results = fit_probes_with_metrics(dataset, options)
    inverted_results = fit_probes_with_metrics(inverted_dataset, options)
    for (probe, metrics), (inverted_probe, inverted_metrics) in zip(results, inverted_results, strict=True):
        assert inverted_probe.header == probe.header
        np.testing.assert_equal(inverted_probe.layers, probe.layers)
        assert metrics.auroc.value == pytest.approx(1 - inverted_metrics.auroc.value, abs=1e-3)


def test_grouped_folds_prevent_label_leakage_between_rows_of_a_subject(make_options, example_rows):
    subjects = [row["subject"] for row in example_rows[:60]]
    rows = [
        {"question": f"{subject * 4} {copy_index}?", "answer": "x", "subject": subject}
        for subject in subjects
        for copy_index in range(4)
    ]
    grouped_dataset = replace_labels(build_graded_dataset(make_options(rows)), np.arange(240) // 4 % 2 == 0)

    def compute_out_of_fold_auroc(dataset):
        splits = CrossValidationSplits(dataset, np.arange(240))
        return splits.evaluate_logits(fit_site(splits, ActivationSite("question_mean", 1)).logits).auroc

    assert compute_out_of_fold_auroc(grouped_dataset) < 0.55
    # Positive control: with a distinct subject for each row, the same labels leak.
    assert compute_out_of_fold_auroc(replace(grouped_dataset, subject_hashes=np.arange(240))) > 0.65


@pytest.mark.skipif(not supports_int8(torch.device("cpu")), reason="requires an x86 CPU with AVX2")
def test_int8_training_runs_the_int8_check_and_caches_answers_by_dtype(make_options, example_rows):
    options = make_options(add_held_out_column(example_rows[:100]), device="cpu")
    for probe in train_probes(replace(options, dtype="int8")):
        assert probe.header.numeric_mode == "int8"
        assert 30 < probe.header.int8.rows <= 60
        assert 0 < probe.header.int8.mean_shift < 0.2
    build_graded_dataset(options)
    assert len((options.out / "answers.jsonl").read_bytes().splitlines()) == 200


def test_training_requires_30_rows_per_class_and_reports_the_shortfall(make_options, example_rows):
    positive_rows, negative_rows = [row for row in example_rows if row["answer"] != "nowhere"], example_rows[1::2]
    minimal_rows = positive_rows[:30] + negative_rows[:80]
    with pytest.raises(DataError, match=r"'right' has 20 of 100 rows; the minimum is 30\. Add about 50 more rows"):
        train_probes(make_options(positive_rows[:20] + negative_rows[:80]))
    with pytest.raises(DataError, match="'right' has 0 of 80 rows"):
        train_probes(make_options(negative_rows[:80]))
    with pytest.raises(DataError, match="'wrong' has 10 of 70 rows"):
        train_probes(make_options(positive_rows[:60] + negative_rows[:10]))
    with pytest.raises(DataError, match="'right' has 1 subjects"):
        train_probes(make_options([row | {"subject": "art"} for row in positive_rows[:30]] + negative_rows[:80]))
    # A random model's sampled answers are all incorrect, so every correct greedy answer is graded `best_guess`.
    with pytest.raises(DataError, match=r"'right' has \d+ of 110 rows with --fit-on clear"):
        train_probes(make_options(minimal_rows, fit_on="clear"))
    with pytest.raises(DataError, match="The 'held_out' column must leave 10 subjects"):
        train_probes(make_options([row | {"held_out": False} for row in minimal_rows]))
    assert not list(make_options([]).out.glob("*.safetensors"))
    assert train_probes(make_options(minimal_rows))[0].header.held_out["rows"] == 110
