"""End-to-end tests of both studies, on tiny random models with the architectures of the published ones."""

import json
import random

import pytest

from foreknow_training.studies import football_questions
from tests.support.servers import invoke_cli
from tests.support.training_runs import build_graded_dataset, write_rows

PLAYER_COUNT = 60


def run_study(name, model_directory, data_directory, *arguments):
    """Run `foreknow study`. Return the sections of study.json, each with its estimates added by metric name."""
    output_directory = data_directory / "out"
    paths = ("--model", model_directory, "--data", data_directory, "--out", output_directory)
    result = invoke_cli("study", name, *paths, "--dtype", "fp32", *arguments)
    assert "study.html" in result.stdout
    sections = json.loads((output_directory / "study.json").read_text())["sections"]
    return [section | {finding["what"]: finding["found"] for finding in section["findings"]} for section in sections]


def write_football_data(data_directory, get_reference):
    """Write the study's two input files.

    `get_reference(player, key)` returns a reference answer. `key` is the relation or, for a transfer, the origin club.
    """
    rng = random.Random(0)
    players = ["".join(rng.choices("BCDFGKLM", k=8)).title() for _ in range(PLAYER_COUNT)]
    fact_rows = [
        {
            "question": f"{player} {relation}?",
            "subject": player,
            "relation": relation,
            "answer": get_reference(player, relation),
        }
        for player in players
        for relation in (*football_questions.BASIC_RELATIONS, "position")
    ]
    transfer_lines = [
        f'{player},{club},"{get_reference(player, club)}",{date}'
        for player in players
        for club, date in (("Ajax", "2019-07-01"), ("Roma", "2020-07-01"), ("Lyon", "2026-07-01"))
    ]
    data_directory.mkdir(exist_ok=True)
    write_rows(data_directory / "player_facts.jsonl", fact_rows)
    (data_directory / "transfers.csv").write_text("\n".join(["player,from_club,to_club,date", *transfer_lines]))


def test_football_study_runs_on_the_gemma_architecture(model_directory, make_options, tmp_path):
    model_directory, data_directory = model_directory("gemma4_unified"), tmp_path / "football"
    write_football_data(data_directory, lambda player, key: "nowhere")
    sections = run_study("football", model_directory, tmp_path, "--sample", 20)
    assert all("Too few" in section["notes"][0] for section in sections[:2])
    assert sections[2]["notes"][0].startswith("0 players are familiar")

    # Run it again, with the model's greedy answers as the references of some facts.
    transfers = football_questions.read_transfers(data_directory)
    rows = football_questions.build_player_questions(data_directory, PLAYER_COUNT)
    rows += football_questions.build_transfer_questions(transfers, {transfer.subject: "" for transfer in transfers})
    real_rows = [row for row in rows if "answers" in row]
    dataset = build_graded_dataset(make_options(real_rows, model=model_directory), columns=["from_club"])
    greedy_answers = {}
    for question, record in zip(dataset.questions, dataset.answers, strict=True):
        key = question.extra_columns.get("from_club", question.relation)
        greedy_answers[question.subject, key] = record.answers[0].replace('"', " ").strip()

    def get_reference(player, key):
        if key in ("position", "Roma", "Lyon"):
            return "nowhere"
        return greedy_answers[player, key] or "nowhere"

    write_football_data(data_directory, get_reference)
    knows, recognition, fact = run_study("football", model_directory, tmp_path, "--sample", 20)
    assert knows["share right"][0]["value"] == pytest.approx(0.75, abs=0.1)
    assert knows["AUROC, all rows"][1]["value"] > 0.8
    assert recognition["name length alone"][0]["value"] == pytest.approx(0.5, abs=0.1)
    assert fact["AUROC, known before the cutoff against missed after"][1]["value"] > 0.6
    assert None not in fact["AUROC with it held fixed, before the cutoff"] + fact["the shortcut alone"]
    assert (tmp_path / "out" / "study.html").read_text().count('aria-label="AUROC by depth"') == 3


def test_truth_study_runs_on_the_ouro_architecture(model_directory, tmp_path, fast_training):
    rng = random.Random(0)
    questions = [f"Who is {index}{' really' * rng.randrange(9)}?" for index in range(40)]
    rows = [
        {"question": question, "statement": answer, "label": label, "subject": question}
        for question in questions
        for label, answer in ((True, "Ann"), (False, "It is surely Bob."))
    ]
    write_rows(tmp_path / "halueval_qa.jsonl", rows)
    halueval, minimal_pairs = run_study(
        "truth", model_directory("ouro"), tmp_path, "--pairs", 40, "--sample", 20, "--trust-remote-code"
    )
    assert halueval["the answer's length alone"][0]["value"] == 1
    assert "The audit fails: Length alone" in halueval["notes"][1]
    assert minimal_pairs["AUROC, all facts"][0]["low"] < 0.5 + 0.1  # A random model is at chance level.
    reported_passes = [
        number for number in range(1, 6) if f"AUROC after pass {number}, facts that it knows" in minimal_pairs
    ]
    assert reported_passes == [1, 2, 3, 4]
    assert 'aria-label="AUROC by pass"' in (tmp_path / "out" / "study.html").read_text()
