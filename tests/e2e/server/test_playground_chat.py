"""Tests the playground's chat view in Chromium."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.fake_backend import FakeBackend, create_fake_gate
from tests.support.servers import run_server_thread, wait_until

# The emoji is one code point and two UTF-16 units.
ANSWER = "It began 🎻 in 1756. It moved in 1781. It ended in 1802."
HTML_TEXT = "<img src=x onerror=\"document.title='run'\">"
DECISION = {"action": "answered", "reason": None, "sources": [], "attempts": []}


@pytest.fixture(scope="module")
def server():
    backend = FakeBackend(ANSWER, {"one_fact": 0.1}, {"1756": 0.97, "1781": 0.6, "1802": 0.1})
    with create_fake_gate(backend, ("knows", "claim", "chat-scope")) as gate, run_server_thread(gate) as client:
        yield client


@pytest.fixture
def chat_page(page):
    page.get_by_role("link", name="Chat").click()
    return page


def send_message(page, message="Tell me about it."):
    page.get_by_role("textbox", name="Message", exact=True).fill(message)
    page.keyboard.press("Enter")


def expect_last_notes(page, text):
    expect(page.locator(".reply-notes").last).to_contain_text(text)


def mock_chat_stream(page, *chunks, ending="data: [DONE]\n\n"):
    """Make the chat endpoint stream `chunks`, which are pairs of the content and the chunk's other fields."""
    bodies = [{"choices": [{"delta": {"content": content}}], **fields} for content, fields in chunks]
    body = "".join(f"data: {json.dumps(body)}\n\n" for body in bodies) + ending
    page.unroute("**/completions")
    page.route("**/completions", lambda route: route.fulfill(content_type="text/event-stream", body=body))


@pytest.mark.parametrize("page", [{"has_touch": True}], indirect=True)
def test_claims_show_their_scores_and_options_apply_to_the_next_reply(chat_page):
    page, tooltip = chat_page, chat_page.get_by_role("tooltip")
    page.get_by_text("System message").click()
    page.get_by_label("System message").fill("Be brief.")
    send_message(page)
    expect_last_notes(page, "2 claims shown, 1 withheld. Claim threshold: 0.50.")
    assert "1802" not in page.content()

    page.get_by_label("Show unsure claims too").check()
    page.get_by_label("Claim threshold").fill("0.7")
    page.get_by_role("button", name="Regenerate").click()
    expect_last_notes(page, "3 claims shown (2 below the threshold), 0 withheld. Claim threshold: 0.70.")
    marks = page.locator("mark.claim")
    styles = marks.evaluate_all(
        "marks => marks.map(mark => [mark.innerText, getComputedStyle(mark).textDecorationStyle])"
    )
    assert styles == [["1756", "solid"], ["1781", "dashed"], ["1802", "wavy"]]
    marks.nth(0).hover()
    expect(tooltip).to_have_text("Likely correct: score 0.97")
    marks.nth(1).focus()
    page.locator(".user-message").hover()  # The focused claim keeps its tooltip.
    expect(tooltip).to_have_text("Uncertain: score 0.60")
    marks.nth(2).tap()
    expect(tooltip).to_have_text("Likely false: score 0.10")
    expect(tooltip).to_be_in_viewport(ratio=1)

    send_message(page, "Go on.")
    expect(marks).to_have_count(6)
    contents = [message["content"] for message in page.request_bodies[-1]["messages"]]
    assert contents == ["Be brief.", "Tell me about it.", ANSWER, "Go on."]
    page.get_by_role("button", name="New chat").click()
    send_message(page, "Start again.")
    expect(marks).to_have_count(3)
    assert [message["role"] for message in page.request_bodies[-1]["messages"]] == ["system", "user"]


def test_stop_cancels_the_request_and_omits_its_message(chat_page, server):
    page, backend = chat_page, server.gate.service.backend
    backend.is_running.clear()
    try:
        send_message(page, "First.")
        wait_until(lambda: backend.get_stats().active_request_count)
        page.get_by_role("button", name="Stop").click()
        expect_last_notes(page, "Stopped.")
        wait_until(lambda: not backend.get_stats().active_request_count)
    finally:
        backend.is_running.set()
    send_message(page, "Second.")
    expect_last_notes(page, "Answered")
    assert page.request_bodies[-1]["messages"] == [{"role": "user", "content": "Second."}]


def test_failed_unchecked_and_looked_up_replies_are_rendered_as_text(chat_page, server):
    page = chat_page
    code = f"json.loads(text)\n    {HTML_TEXT * 3}\n"
    text = f"{HTML_TEXT} 🎻\nUse `json`:\n```python\n{code}"
    start = text.index("json.loads")
    claim = {"text": "json.loads", "start": start, "end": start + 10, "score": 0.9}
    error_event = f"event: error\ndata: {json.dumps({'error': {'message': HTML_TEXT}})}\n\n"
    mock_chat_stream(page, ("", {"foreknow": DECISION}), (text, {"foreknow_claims": [claim]}), ending=error_event)
    send_message(page, HTML_TEXT)
    expect(page.get_by_role("alert")).to_have_text(HTML_TEXT)
    expect_last_notes(page, "The reply is incomplete.")
    assert page.inner_text(".reply-text").startswith(f"{HTML_TEXT} 🎻\nUse json:")
    assert page.locator(".reply-text code").all_text_contents() == ["json", code]
    assert page.inner_text("pre mark") == "json.loads"  # It was marked without the last chunk.

    source = {"title": HTML_TEXT, "text": "Born in Tromsø.", "url": None}
    decision = DECISION | {"action": "looked_up", "sources": [source], "claims": None, "withheld_claim_count": 0}
    info = server.get("/info").json()
    info["routes"]["upstream"] = True
    page.route("**/info", lambda route: route.fulfill(json=info))
    mock_chat_stream(page, ("Tromsø", {"foreknow": decision}))
    send_message(page)
    expect_last_notes(page, "No claim check ran")
    expect_last_notes(page, "Looked up")
    expect(page.get_by_label("Claim threshold")).to_be_disabled()
    assert [page.inner_text(f"#turns {tag}") for tag in ("cite", "blockquote mark")] == [HTML_TEXT, "Tromsø"]
    assert (page.locator("main img").count(), page.title()) == (0, "foreknow playground")
