"""Tests the playground's right and wrong buttons in Chromium."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.fake_backend import FakeBackend, create_fake_gate
from tests.support.servers import run_server_thread


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("feedback")
    backend = FakeBackend(scores=lambda question: {"knows": 0.1 if "Why" in question else 0.9})
    with create_fake_gate(backend, log=directory / "log.jsonl") as gate, run_server_thread(gate) as client:
        client.directory = directory
        yield client


def read_rows(server, file_name):
    return list(map(json.loads, (server.directory / file_name).read_text().splitlines()))


def submit_question(page, question, expected_answer):
    page.get_by_label("Question").fill(question)
    page.get_by_label("Question").press("Enter")
    expect(page.get_by_role("status")).to_contain_text(f"Answer: {expected_answer}")


def test_buttons_mark_the_displayed_answer(page, server):
    group = page.get_by_role("group", name="Mark this answer")

    def press_button(name):
        group.get_by_role("button", name=name).press("Space")
        expect(group.get_by_role("button", pressed=True)).to_have_text(name)
        expect(group).to_contain_text(f"Marked as {name.lower()}.")

    submit_question(page, "Who?", "Paris")
    for name in ("Right", "Right", "Wrong"):
        press_button(name)

    submit_question(page, "Why?", "I don't know.")
    expect(group).to_have_count(0)
    page.get_by_role("button", name="Show the ungated answer").click()
    page.route("**/feedback", lambda route: route.abort(), times=1)
    group.get_by_role("button", name="Wrong").click()
    expect(group).to_contain_text("Not saved. Cannot connect")
    expect(group.get_by_role("button", pressed=True)).to_have_count(0)
    assert ["ERR_FAILED" in error for error in page.errors] == [True]
    page.errors.clear()
    press_button("Wrong")

    page.get_by_role("link", name="Chat").click()
    page.get_by_role("button", name="Tell me about Mozart.").click()
    press_button("Right")

    answer_id, _, ungated_id, chat_id = (row["id"] for row in read_rows(server, "log.jsonl"))
    marks = [(row["id"], row["correct"]) for row in read_rows(server, "log.feedback.jsonl")]
    assert marks == [(answer_id, True), (answer_id, False), (ungated_id, False), (chat_id, True)]

    with create_fake_gate() as gate, run_server_thread(gate) as server_without_log:
        page.route("**/info", lambda route: route.fulfill(json=server_without_log.get("/info").json()))
        page.get_by_role("link", name="Question").click()
        submit_question(page, "Where?", "Paris")
        expect(group).to_have_count(0)
