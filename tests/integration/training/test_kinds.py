"""Tests of training the recognition, fact, scope and truth probes. The rows have labels, so nothing is generated."""

import json
import random
import shutil
from dataclasses import replace
from itertools import compress

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from foreknow import Gate
from foreknow.errors import AuditError, DataError, ForeknowError
from foreknow.probe.file import load_probes
from foreknow_training.kinds import TRAINING_KINDS
from foreknow_training.metrics.bootstrap import Bootstrap
from foreknow_training.model_selection.cross_validation import CrossValidationSplits
from foreknow_training.model_selection.familiarity import KnowledgeCutoff
from foreknow_training.workflows.evaluate import EvaluationOptions, calibrate_probes, evaluate_probes
from foreknow_training.workflows.sklearn_interop import export_probe, load_pipeline
from foreknow_training.workflows.train import TrainingOptions, train_probes
from tests.support.training_runs import (
    build_graded_dataset,
    make_name,
    make_statement_rows,
    patch_for_fast_training,
    read_report,
    write_rows,
)


def make_question_rows(subject_count=120, seed=0):
    """Make four facts for each subject, two of them known, and the same questions about an invented subject.

    Real names consist of B, C and D, and invented names of X, Y and Z. A known fact's question ends in "yes". The
    `hint` column equals the label in 80% of the rows.
    """
    rng = random.Random(seed)
    rows = []
    for _ in range(subject_count):
        real_name, invented_name = make_name(rng, "BCD"), make_name(rng, "XYZ")
        for relation, is_known in zip("abcd", rng.sample([True, True, False, False], 4), strict=True):
            suffix = "yes" if is_known else "now"
            real_row = {
                "question": f"{relation} of {real_name} {suffix}?",
                "subject": real_name,
                "relation": relation,
                "correct": is_known,
                "date": "2020" if is_known else "2025",
                "hint": is_known if rng.random() < 0.8 else not is_known,
            }
            invented_row = {
                "question": f"{relation} of {invented_name} {suffix}?",
                "subject": invented_name,
                "relation": relation,
                "invented": True,
            }
            rows += [real_row, invented_row]
    return rows


def make_scope_rows(row_count=300):
    """Make alternating in-scope rows, which contain "when", and out-of-scope rows, which contain "poem"."""
    rng = random.Random(0)
    return [
        {
            "question": f"{make_name(rng, 'BCDXYZ')} {'poem poem' if index % 2 else 'when when'}",
            "in_scope": index % 2 == 0,
        }
        for index in range(row_count)
    ]


@pytest.fixture(scope="module")
def output_directory(model_directory, tmp_path_factory):
    """Train five kinds of probe into one output directory, and return it."""
    directory = tmp_path_factory.mktemp("kinds")
    inputs_by_kind = {
        "scope": (make_scope_rows(), {}),
        "recognition": (make_question_rows(), {}),
        "fact": (make_question_rows(), {"shortcut": ["Hint"], "cutoff": "2022-06"}),
        "knows": (make_question_rows(), {}),
        "truth": (make_statement_rows(), {"sample": 40}),
    }
    defaults = {"model": model_directory(), "out": directory / "out", "dtype": "fp32", "sample": 0, "as_given": True}
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_for_fast_training(monkeypatch)
        for kind, (rows, overrides) in inputs_by_kind.items():
            rows = [row | {"held_out": random.Random(row.get("subject", str(row))).random() < 0.3} for row in rows]
            data = [write_rows(directory / f"{kind}.jsonl", rows)]
            train_probes(TrainingOptions(data=data, kind=kind, **defaults | overrides))
    return directory / "out"


@pytest.fixture(scope="module")
def trained_gate(output_directory):
    with Gate(probe=output_directory, device="cpu", dtype="fp32") as gate:
        yield gate


def read_held_out_metrics(output_directory, probe_name):
    return read_report(output_directory)["probes"][probe_name]["held_out"]


def test_report_includes_every_kind_in_the_output_directory(output_directory):
    report = read_report(output_directory)
    assert list(report["probes"]) == ["knows", "knows-fast", "recognition", "fact", "truth", "scope"]
    assert {probe.name: probe.header.held_out for probe in load_probes(output_directory)} == {
        name: entry["held_out"] for name, entry in report["probes"].items()
    }
    assert (output_directory / "report.html").read_text().count("Largest errors") == 6


def test_report_json_contains_no_input_text(output_directory):
    assert "poem" not in json.dumps(read_report(output_directory))


def test_recognition_probe_detects_invented_names_independently_of_length(output_directory):
    metrics = read_held_out_metrics(output_directory, "recognition")
    assert metrics["auroc"]["value"] > 0.95
    assert metrics["shortcuts"]["name length"]["alone"]["value"] < 0.7
    assert metrics["groups"]["invented subjects"]["passed"]["value"] < 0.15


def test_fact_probe_reports_control_metrics(output_directory):
    metrics = read_held_out_metrics(output_directory, "fact")
    assert metrics["pairs"]["auroc"]["value"] > 0.9
    assert metrics["pairs"]["beside"]["relation"]["probe_leads_by"]["low"] > 0
    assert {"recognition", "layer_0"} < metrics["pairs"]["beside"].keys()
    assert metrics["shortcuts"]["hint"]["alone"]["value"] == pytest.approx(0.8, abs=0.1)
    assert metrics["shortcuts"]["hint"]["held_fixed"]["value"] > 0.9
    (probe,) = load_probes(output_directory / "fact.safetensors")
    assert "--cutoff 2022-06 --shortcut Hint" in probe.header.made_by["command"]


def test_score_returns_auxiliary_signals_and_scope(trained_gate):
    missed_result, invented_result, poem_result = trained_gate.score(
        ["a of BDCDBCB now?", "a of XZYZXYX yes?", "BDXCZB poem poem"], threshold=1
    )
    assert missed_result.signals.recognition > 0.5 > invented_result.signals.recognition
    assert trained_gate.score("a of BDCDBCB yes?").signals.fact > 0.5 > missed_result.signals.fact
    assert (poem_result.in_scope, poem_result.reason) == (False, None)
    assert trained_gate.score("BDXCZB when when").in_scope is True


def test_truth_probe_abstains_on_invented_subjects_and_reports_negations_separately(output_directory, trained_gate):
    results = trained_gate.verify(
        ["BDCDBCB is yes yes.", "BDCDBCB is now now", "XZYZXYX is yes yes.", "XZYZXYX is now now."]
    )
    assert [result.verdict for result in results] == ["true", "false", "unsure", "unsure"]
    metrics = read_held_out_metrics(output_directory, "truth")
    negated_row_count = metrics["statements"]["negated"]["rows"]
    assert negated_row_count + metrics["statements"]["affirmative"]["rows"] == metrics["rows"]
    assert 0 < negated_row_count < metrics["rows"] / 2
    assert metrics["unanswerable"]["invented subjects"]["abstained"]["value"] > 0.8
    assert {"statement_log_probability", "p_true"} < metrics["baselines"].keys()
    assert "length" in metrics["shortcuts"]


def test_exported_truth_probe_matches_served_scores(trained_gate, tmp_path):
    export_probe(trained_gate.probes["truth"], tmp_path / "truth.joblib")
    texts = ["BDCDBCB is yes yes.", "XZYZXYX is now now."]
    scores = load_pipeline(tmp_path / "truth.joblib").predict_proba(trained_gate.features(texts, probe="truth"))[:, 1]
    assert scores == pytest.approx([result.score for result in trained_gate.verify(texts)], abs=1e-3)


@pytest.mark.parametrize("kind", ["recognition", "fact"])
def test_evaluate_and_calibrate_use_only_the_selected_kind(output_directory, tmp_path, kind, fast_training):
    data = [write_rows(tmp_path / "new.jsonl", make_question_rows(40, seed=1))]
    options = EvaluationOptions(
        probe=[output_directory], data=data, out=tmp_path / "out", kind=kind, dtype="fp32", sample=0
    )
    (evaluated_probe,) = evaluate_probes(options)
    assert evaluated_probe.name == kind
    assert evaluated_probe.header.held_out["auroc"]["value"] > 0.9

    calibrate_probes(options)
    saved_probes = load_probes(options.out)
    assert len({probe.name for probe in saved_probes}) == 6
    assert [probe.name for probe in saved_probes if "calibrated_on" in probe.header.made_by] == [kind]


def test_failed_audit_keeps_other_kinds_in_the_report(output_directory, make_options, tmp_path):
    shutil.copytree(output_directory, tmp_path / "out")
    rows = make_scope_rows(100)
    for row in rows:
        if row["in_scope"]:
            row["question"] += " and on" * 9
    with pytest.raises(AuditError, match="Length alone"):
        train_probes(make_options(rows, kind="scope"))
    assert read_report(tmp_path / "out")["probes"]["truth"] == read_report(output_directory)["probes"]["truth"]


def test_fact_labels_require_two_correct_facts_and_exclude_the_cutoff_gap(make_options):
    facts = [  # subject, relation, is_correct, date
        *[("Ann", relation, True, None) for relation in "ab"],
        ("Ann", "known", True, "2023-12-31"),
        ("Ann", "missed", False, "1 May 2025"),
        ("Ann", "in the gap", True, "2024-03-15"),
        ("Ann", "may be in the gap", False, "2024"),
        ("Ann", "guessed", True, "2025-05"),
        ("Ann", "forgotten", False, "2020"),
        ("Bob", "a", True, None),
        ("Bob", "b", False, None),
        ("Bob", "known", True, "2020"),
    ]
    rows = [
        {
            "question": f"{relation} of {subject}?",
            "subject": subject,
            "relation": relation,
            "correct": is_correct,
            "date": date,
        }
        for subject, relation, is_correct, date in facts
    ]
    graded_dataset = build_graded_dataset(make_options(rows), columns=["date"])

    def list_included_questions(dataset, cutoff=None):
        relabeled = TRAINING_KINDS["fact"].assign_labels(dataset, cutoff)
        return [question.text for question in compress(relabeled.questions, relabeled.original_mask)]

    cutoff = KnowledgeCutoff.from_text("2024-06", 90)
    assert list_included_questions(graded_dataset, cutoff) == ["known of Ann?", "missed of Ann?"]
    # Without a cutoff, Bob's dated fact also counts toward his familiarity.
    assert len(list_included_questions(graded_dataset)) == len(facts)
    # Paraphrases of one fact count once.
    paraphrases = [replace(question, relation="a", answers=("x",)) for question in graded_dataset.questions]
    assert list_included_questions(replace(graded_dataset, questions=paraphrases)) == []


def test_recognition_training_generates_invented_subjects_if_the_data_has_none(make_options):
    real_rows = [row for row in make_question_rows(40) if "correct" in row]
    options = make_options(real_rows, kind="recognition", recipe="plain")
    train_probes(options)
    assert read_report(options.out)["runs"]["recognition"]["labels"]["invented"] > 100


def test_pca_option_changes_the_linear_probe_weights(make_options):
    def train_weights(pca):
        probes = train_probes(make_options(make_statement_rows(40), kind="truth", recipe="plain", pca=pca))
        return probes[0].layers[0].weights

    assert np.abs(train_weights(pca=1) - train_weights(pca=None)).max() > 0.01


def test_leave_one_set_out_groups_a_set_with_its_negations(make_options):
    rows = [
        {
            "question": f"{topic}{index} {prefix}?",
            "subject": f"{topic}{index}",
            "set": prefix + topic,
            "correct": index % 2 == 0,
        }
        for topic in "abc"
        for prefix in ("", "neg_")
        for index in range(30)
    ]
    dataset = build_graded_dataset(make_options(rows))
    split_indices_by_set = CrossValidationSplits(dataset, np.arange(len(dataset))).left_out_splits
    assert split_indices_by_set == {"a": 5, "neg_a": 5, "b": 6, "neg_b": 6, "c": 7, "neg_c": 7}


@pytest.mark.parametrize(
    ("rows", "overrides", "expected_message"),
    [
        (make_question_rows(20), {"kind": "fact", "shortcut": ["nothing"]}, "no row has anything under 'nothing'"),
        (make_question_rows(20), {"kind": "fact", "cutoff": "2026"}, "No row has a 'date' over 90 days after 2026"),
        (make_question_rows(20), {"kind": "fact", "cutoff": "soon"}, "can't read 'soon' as a date"),
        (make_question_rows(20), {"cutoff": "2022"}, "--cutoff requires --kind fact"),
        (make_question_rows(20), {"read_pass": 2}, "runs its layers once"),
        (make_question_rows(80)[::8], {"kind": "fact"}, "those with two facts answered correctly"),
        ([*make_scope_rows(), {"question": "Hi"}], {"kind": "scope"}, "line 301: 'in_scope' is missing"),
    ],
)
def test_training_rejects_invalid_options_and_data(make_options, rows, overrides, expected_message):
    with pytest.raises((DataError, ForeknowError), match=expected_message):
        train_probes(make_options(rows, **overrides))


def test_audit_fails_if_length_predicts_the_label_within_pairs(make_options):
    rng = random.Random(0)
    prefixes = [make_name(rng, "BCD") + " and" * rng.randrange(30) for _ in range(60)]
    rows = [
        {"statement": f"{prefix} {answer}", "label": label, "subject": prefix}
        for prefix in prefixes
        for label, answer in ((True, "yes"), (False, "or so"))
    ]
    with pytest.raises(AuditError, match=r"Length alone reaches AUROC 1\.00"):
        train_probes(make_options(rows, kind="truth"))


def test_within_subject_auroc_weights_each_pair_equally():
    rng = np.random.default_rng(0)
    subjects = rng.integers(12, size=200)
    scores = rng.integers(9, size=200).astype(float)
    labels = rng.random(200) < 0.4
    subject_masks = [subjects == subject for subject in range(12)]
    pair_counts = [labels[mask].sum() * (~labels[mask]).sum() for mask in subject_masks]
    expected = np.average([roc_auc_score(labels[mask], scores[mask]) for mask in subject_masks], weights=pair_counts)
    samples = Bootstrap(subjects).compute_within_subject_auroc(scores, labels, np.ones(200, bool))
    assert samples[0] == pytest.approx(expected)
