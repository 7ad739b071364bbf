"""The decision log, shadow mode, and loading a labeled log."""

import csv
import json
import stat
from contextlib import aclosing

import pytest

from foreknow.errors import DataError
from foreknow.protocol.schemas import GenerateRequest
from foreknow_training.workflows import data_sources
from tests.support.fake_backend import make_fake_probe
from tests.support.mock_servers import build_chat_handler, run_mock_server
from tests.support.training_runs import write_rows


def read_log_rows(log_path):
    return list(map(json.loads, log_path.read_text().splitlines()))


def test_log_records_each_decision_with_question_answer_and_probe(create_gate, run_chat, tmp_path):
    log_path = tmp_path / "logs/a.jsonl"
    with run_mock_server(build_chat_handler("Maas")) as fallback:
        gate = create_gate("knows", make_fake_probe(name="early"), log=log_path, fallback=fallback.url)
        local_result = gate.generate("Who?\nÉ", threshold=0, probe="early")
        gate.generate("Why?", threshold=1)
        gate.generate("How?", threshold=1, on_unsure="abstain")
        gate.generate("When?", threshold=1, on_unsure="answer")
        run_chat(gate, *((role, "Is it?") for role in ("user", "assistant", "user")), stream=True)
        rows = read_log_rows(log_path)
        assert stat.S_IMODE(log_path.stat().st_mode) == 0o600
        log_path.unlink()
        log_path.mkdir()
        assert gate.generate("Who?", threshold=0).answer == "Paris"
    expected = {
        "question": "Who?\nÉ",
        "answer": "Paris",
        "probe": "early",
        "score": local_result.score,
        "correct": None,
    }
    assert expected.items() <= rows[0].items()
    assert [(row["action"], row["from_memory"], len(row["history"])) for row in rows] == [
        ("answered", True, 0),
        ("escalated", False, 0),
        ("abstained", False, 0),
        ("answered", True, 0),
        ("answered", False, 1),
    ]
    # Without labels, each logged answer would be mistaken for the reference answer.
    with pytest.raises(DataError, match=r"No row .* is marked"):
        data_sources.load_dataset([write_rows(tmp_path / "b.jsonl", rows)])
    for label, expected_questions in ((True, ["Who?\nÉ"]), (False, ["Who?\nÉ", "How?", "When?"])):
        dataset = data_sources.load_dataset(
            [write_rows(tmp_path / "b.jsonl", [row | {"correct": label} for row in rows])]
        )
        assert [(question.text, question.correct, question.answers) for question in dataset.questions] == [
            (text, label, ()) for text in expected_questions
        ]


@pytest.mark.parametrize(
    ("history", "fields", "expected"),
    [
        ([], {}, True),
        ([("system", "You are Max, a cheerful guide. Keep your answers short.")], {}, True),
        ([("system", "You work at the front desk of a museum.")], {}, True),
        ([], {"temperature": 0.0001, "stop": ["Observation:"]}, True),
        ([("system", "The director of the Pellow Museum is Anna Reedle.")], {}, False),
        ([("system", "The director of the Pellow Museum is Tom Ash.")], {}, False),
        ([("developer", "Staff list. Our boss: Anna Reedle")], {}, False),
        ([("user", "I met Anna Reedle today."), ("assistant", "Nice.")], {}, False),
        ([("user", "Name a curator."), ("assistant", "Anna Reedle")], {}, False),
        ([], {"temperature": 0.7}, False),
        ([], {"max_tokens": 3}, False),
        ([], {"stop": ["Ree"]}, False),
    ],
)
def test_from_memory_requires_complete_greedy_answer_absent_from_messages(
    create_gate, backend, run_chat, tmp_path, history, fields, expected
):
    question = "Who is the director of the Pellow Museum?"
    backend.answer, backend.scores, log_path = "Anna Reedle", {"knows": 0.1}, tmp_path / "log.jsonl"
    gate = create_gate(log=log_path, shadow=True)
    assert run_chat(gate, *history, ("user", question), **fields).action == "answered"
    assert read_log_rows(log_path)[-1]["from_memory"] == expected
    if not history and "stop" not in fields:
        assert gate.generate(question, **fields).action == "answered"
        assert read_log_rows(log_path)[-1]["from_memory"] == expected


def test_answer_that_is_cut_short_is_logged_as_far_as_it_was_sent(create_gate, backend, tmp_path):
    backend.answer, log_path = "Anna Reedle", tmp_path / "log.jsonl"
    service = create_gate(log=log_path).service
    state = service.input_processor.process_generate_request(GenerateRequest(question="Who?", stream=True))

    async def read_first_text():
        async with aclosing(service.generate_events(state)) as events:
            await anext(events)
            return (await anext(events)).text

    text = service.event_loop.run_until_complete(read_first_text())
    (row,) = read_log_rows(log_path)
    assert (row["answer"], row["from_memory"]) == (text, False)
    assert text != backend.answer


def test_csv_log_escapes_formulas_and_round_trips(create_gate, tmp_path):
    log_path, questions = tmp_path / "a.csv", ['=cmd("x", 1)', "Who,\nand why?"]
    gate = create_gate(log=log_path, shadow=True)
    for question in questions:
        gate.generate(question)
    with log_path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert rows[0]["question"].startswith("'=")
    with log_path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(row | {"correct": "TRUE"} for row in rows)
    assert [question.text for question in data_sources.load_dataset([log_path]).questions] == questions


def test_labels_apply_only_to_logged_model(tmp_path):
    log_path, row = tmp_path / "a.jsonl", {"model": "org/Old", "from_memory": True, "correct": True, "answer": "Maas"}
    write_rows(log_path, [row | {"question": "Who?"}])
    assert data_sources.load_dataset([log_path], model="models/old/").questions[0].correct
    with pytest.raises(DataError, match="answers of org/Old, not of org/New"):
        data_sources.load_dataset([log_path], model="org/New")
    write_rows(log_path, [row | {"question": "Who?"}, row | {"question": "Why?", "answers": ["Because"]}])
    [question] = data_sources.load_dataset([log_path], model="org/New").questions
    assert (question.answers, question.correct) == (("Because",), None)
