"""Each audit check, on data constructed to trigger it."""

import random

import pytest

from foreknow.errors import AuditError
from foreknow_training.workflows.train import train_probes
from tests.support.training_runs import read_report


def read_check_results(options):
    """Return the result of each check of the report's first probe, by check name."""
    probe = next(iter(read_report(options.out)["probes"].values()))
    return {check["name"]: check["result"] for check in probe["audit"]}


def train_expecting_audit_error(options, expected_message):
    """Assert that training writes a report but no probe, and return the names of the failed checks."""
    with pytest.raises(AuditError, match=expected_message):
        train_probes(options)
    assert "The audit failed" in (options.out / "report.html").read_text()
    assert not list(options.out.glob("*.safetensors"))
    return {name for name, result in read_check_results(options).items() if result == "failed"}


def generate_statement_rows(true_template, false_template):
    """Generate alternating true and false statements, each from a template and a random name."""
    rows = []
    for index in range(200):
        name = "".join(random.Random(index).choices("bcdfgklmnprstv", k=8))
        is_true = index % 2 == 0
        template = true_template if is_true else false_template
        rows.append({"statement": template.format(name), "label": is_true, "held_out": index % 10 >= 6})
    return rows


@pytest.mark.parametrize(
    ("true_template", "false_template"),
    [("It is {}, of course", "{}"), ("{}", "It is {}, of course")],
    ids=["true_is_longer", "false_is_longer"],
)
def test_audit_fails_when_length_predicts_the_label(make_options, true_template, false_template):
    options = make_options(generate_statement_rows(true_template, false_template), kind="truth")
    assert train_expecting_audit_error(options, "Length alone reaches AUROC 1.00") == {"length"}


def test_audit_only_warns_when_words_predict_the_label(make_options):
    options = make_options(generate_statement_rows("{} is Peru", "{} is Wall"), kind="truth")
    (probe,) = train_probes(options)
    assert (probe.name, probe.header.kind, probe.header.error_bounds) == ("truth", "truth", None)
    assert [name for name, result in read_check_results(options).items() if result != "passed"] == ["words", "layer 0"]
    assert "may only distinguish question types" in " ".join(read_report(options.out)["probes"]["truth"]["verdict"])


def test_subject_leakage_fails_the_leakage_and_shuffled_label_checks(make_options):
    names = ["".join(random.Random(index).choices("BCDFGKLMNPRSTV", k=6)) for index in range(60)]
    rows = [
        {"question": f"{name * 5} {copy_index}?", "correct": index % 2, "subject": name, "held_out": copy_index >= 3}
        for index, name in enumerate(names)
        for copy_index in range(5)
    ]
    expected_message = "120 held-out rows share a subject with a training row, for example rows.jsonl, line 4"
    failed_checks = train_expecting_audit_error(make_options(rows), expected_message)
    assert failed_checks == {"subjects across the split", "shuffled labels"}


def test_audit_fails_when_a_test_question_duplicates_a_training_question(make_options, example_rows):
    rows = [row | {"held_out": index >= 60} for index, row in enumerate(example_rows[:100])]
    duplicate = rows[0] | {"question": rows[0]["question"].lower(), "subject": "another name", "held_out": True}
    options = make_options([*rows, duplicate])
    failed_checks = train_expecting_audit_error(options, "1 held-out rows duplicate a training row")
    assert failed_checks == {"duplicates across the split"}
