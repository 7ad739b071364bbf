"""Tests the playground in Chromium."""

import json
from contextlib import closing

import pytest
from playwright.sync_api import expect

from foreknow.retrieval.corpus import CorpusRetriever
from tests.support.fake_backend import FakeBackend, create_fake_gate, make_fake_probe
from tests.support.mock_servers import build_chat_handler, run_mock_server
from tests.support.servers import get_metric_value, run_server_thread, wait_until

QUESTION = "What is the capital of France?"
HTML_PAYLOAD = "<img src=x onerror=\"document.title='run'\">"
DECISION = {
    "score": 0.25,
    "verdict": "doesnt_know",
    "threshold": 0.5,
    "probe": "knows",
    "model": "tiny",
    "in_scope": True,
    "reason": None,
    "signals": {},
    "action": "escalated",
    "sources": [],
    "attempts": [],
}
MOBILE_CONTEXT = {"viewport": {"width": 360, "height": 560}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    log_path = tmp_path_factory.mktemp("playground") / "log.jsonl"
    backend = FakeBackend(answer="Lyon", scores={"knows": 0.62, "fact": 0.37})
    # A second probe of the kind `knows`, which has a different score because it reads that of `fact`.
    probes = ["knows", make_fake_probe("fact", name="early").replace_header(kind="knows")]
    with (
        run_mock_server(build_chat_handler("Paris, ", "of course")) as fallback,
        create_fake_gate(backend, probes, fallback=fallback.url, threshold=0.99876, log=log_path) as gate,
        run_server_thread(gate) as client,
    ):
        client.log_path = log_path
        yield client


def submit_question(page, question=QUESTION):
    page.get_by_label("Question").fill(question)
    page.get_by_label("Question").press("Enter")


def expect_route(page, *steps):
    expect(page.locator("#route strong")).to_have_text(list(steps))
    expect(page.locator("#result")).not_to_have_attribute("aria-busy", "true")


def resubmit_question(page):
    page.get_by_role("button", name="Resubmit").click()


def request_ungated_answer(page):
    page.get_by_role("button", name="Show the ungated answer").click()


def wait_for_scroll_end(page):
    """Wait until the scroll position has been constant for 15 animation frames."""
    page.evaluate(
        """async () => {
            for (let stableFrames = 0, position = scrollY; stableFrames < 15; position = scrollY) {
                await new Promise(requestAnimationFrame);
                stableFrames = scrollY === position ? stableFrames + 1 : 0;
            }
        }"""
    )


def drag_on_slider(page, dx, dy):
    """Touch the slider near its low end, and drag by (dx, dy) through the browser's input pipeline."""
    page.get_by_label("Threshold", exact=True).evaluate("slider => slider.scrollIntoView({block: 'center'})")
    wait_for_scroll_end(page)
    box, cdp_session = page.get_by_label("Threshold", exact=True).bounding_box(), page.context.new_cdp_session(page)
    scroll_start = page.evaluate("scrollY")
    for step, event_type in enumerate(["touchStart", *["touchMove"] * 5]):
        point = {"x": box["x"] + 8 + dx * step / 5, "y": box["y"] + box["height"] / 2 + dy * step / 5}
        cdp_session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [point]})
    if dy:
        page.wait_for_function("start => scrollY !== start", arg=scroll_start)
    cdp_session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    wait_for_scroll_end(page)  # Inertial scrolling would move the slider away from under the next touch.


def build_event_stream(*events):
    """Build the `Route.fulfill` arguments for a stream of (event name, data) pairs."""
    body = "".join(f"event: {name}\ndata: {json.dumps(data)}\n\n" for name, data in events)
    return {"content_type": "text/event-stream", "body": body}


def build_answer_stream(text, **overrides):
    """Build a complete event stream that answers `text`, with `overrides` applied to `DECISION`."""
    decision = DECISION | overrides
    return build_event_stream(("decision", decision), ("text", {"text": text}), ("result", decision))


def mock_generate_response(page, response):
    """Make `/generate` return `response`, for results that the server's configuration cannot produce."""
    page.unroute("**/generate")
    page.route("**/generate", lambda route: route.fulfill(**response))


def test_unsure_question_shows_score_route_and_ungated_answer(page):
    page.get_by_role("button", name=QUESTION).click()
    expect_route(page, "Gate", "Fallback model", "Escalated")
    assert page.inner_text("#score") == "0.62"
    assert page.inner_text("#verdict") == "Does not know"
    assert page.inner_text("#answer") == "Paris, of course"
    assert "Paris, of course" in page.get_by_role("status").text_content()
    request_ungated_answer(page)
    expect(page.locator("#ungated-text")).to_have_text("Lyon")
    # The slider's step must not round the server's threshold.
    assert page.inner_text("#threshold-value") == "0.9988"
    assert [(body["threshold"], body["on_unsure"]) for body in page.request_bodies] == [(None, None), (None, "answer")]

    on_unsure_select = page.get_by_label("When unsure")
    option_values = [option.get_attribute("value") for option in on_unsure_select.locator("option").all()]
    assert option_values == ["escalate", "abstain", "answer"]
    on_unsure_select.select_option("abstain")
    resubmit_question(page)
    expect_route(page, "Gate", "Abstained")
    assert page.inner_text("#answer") == "I don't know."
    on_unsure_select.select_option("answer")
    resubmit_question(page)
    expect_route(page, "Gate", "Answered")
    assert "Ungated answer" in page.inner_text("#answer-note")

    page.get_by_label("Probe").select_option("early")
    resubmit_question(page)
    expect(page.locator("#score")).to_have_text("0.37")


def test_question_logs_one_decision_and_controls_send_no_request(page, server):
    def count_decisions():
        return len(server.log_path.read_text().splitlines()), get_metric_value(server, "foreknow_decisions_total")

    row_count, decision_count = count_decisions()
    page.get_by_label("When unsure").select_option("abstain")
    submit_question(page)
    expect_route(page, "Gate", "Abstained")
    assert count_decisions() == (row_count + 1, decision_count + 1)
    assert json.loads(server.log_path.read_text().splitlines()[-1])["action"] == "abstained"

    page.get_by_label("When unsure").select_option("escalate")
    page.get_by_label("Threshold", exact=True).click(position={"x": 2, "y": 20})
    assert (page.inner_text("#threshold-value"), page.inner_text("#verdict")) == ("0.00", "Does not know")
    assert page.inner_text("#threshold-hint") == "This result used 0.9988. Its score would meet the new threshold."
    resubmit_question(page)
    expect_route(page, "Gate", "Answered")
    expect(page.get_by_role("button", name="Show the ungated answer")).to_be_hidden()
    page.get_by_role("button", name="Reset").click()
    assert (page.inner_text("#threshold-value"), page.inner_text("#verdict")) == ("0.9988", "Knows")
    assert [body["threshold"] for body in page.request_bodies] == [None, 0]
    assert count_decisions() == (row_count + 2, decision_count + 2)


@pytest.mark.parametrize("page", [MOBILE_CONTEXT], indirect=True)
def test_mobile_slider_ignores_scrolling_and_answer_scrolls_into_view(page):
    mock_generate_response(page, build_answer_stream("", action="abstained", threshold=0.99876))
    submit_question(page)
    expect_route(page, "Gate", "Abstained")
    request_count = len(page.request_bodies)
    drag_on_slider(page, 12, 80)
    assert (page.inner_text("#threshold-value"), page.inner_text("#verdict")) == ("0.9988", "Does not know")
    drag_on_slider(page, 160, 0)
    assert 0.4 < float(page.inner_text("#threshold-value")) < 0.6
    page.get_by_label("Threshold", exact=True).tap(position={"x": 2, "y": 20})
    expect(page.locator("#threshold-value")).to_have_text("0.00")
    assert len(page.request_bodies) == request_count

    mock_generate_response(page, build_answer_stream("Paris"))
    page.get_by_role("button", name=QUESTION).tap()
    expect(page.locator("#answer")).to_have_text("Paris")
    expect(page.locator("#answer")).to_be_in_viewport(ratio=1)


def test_result_uses_response_values_and_options_follow_server_info(page, server):
    page.get_by_label("When unsure").select_option("escalate")
    page.get_by_label("Probe").select_option("early")
    info = server.get("/info").json()
    info["routes"] |= {"fallback": False, "lookup": "corpus"}
    del info["probes"]["early"]
    page.route("**/info", lambda route: route.fulfill(json=info))
    # The response differs from `/info` too, as it does during a rolling update.
    mock_generate_response(
        page,
        build_answer_stream(
            "Paris", action="answered", verdict="knows", threshold=0.2, measures="agreement", model="other"
        ),
    )
    submit_question(page)
    expect_route(page, "Gate", "Answered")
    texts = [page.inner_text(selector) for selector in ("#verdict", "#threshold-value", "#score-label", "#model-name")]
    assert texts == ["Knows", "0.20", "Probability that samples agree", "other"]
    assert [(body["probe"], body["on_unsure"]) for body in page.request_bodies] == [(None, None)]
    expect(page.get_by_label("When unsure")).to_have_value("lookup")
    expect(page.get_by_role("button", name="Resubmit")).to_be_hidden()


def test_result_cards_show_the_submitted_question(page):
    mock_generate_response(page, build_answer_stream("Paris"))
    submit_question(page)
    expect(page.locator("#answer")).to_have_text("Paris")
    page.get_by_label("Question").fill("Who directed Sint?")
    page.get_by_label("Threshold", exact=True).press("Home")
    for name in ("Answer", "Verdict"):
        assert QUESTION in page.get_by_role("region", name=name).inner_text()


def test_answer_is_highlighted_in_markdown_source(page, tmp_path):
    (tmp_path / "a.md").write_text("**Anna [Reedle](https://example.org)** has taught `C++` to 1,500 Annas since 2015.")
    with closing(CorpusRetriever(tmp_path)) as corpus:
        sources = [source.model_dump() for source in corpus.search_sync("Reedle", 1)]
    for answer, expected_highlights in [
        (" anna reedle.", ["Anna Reedle"]),
        ("C++", ["C++"]),
        ("About 1,500 (in 2015)", ["1,500", "2015"]),
        ("15 [(", []),
    ]:
        mock_generate_response(page, build_answer_stream(answer, action="looked_up", sources=sources))
        submit_question(page)
        expect(page.get_by_role("status")).to_contain_text(answer.strip())
        assert page.inner_text("#sources blockquote") == "Anna Reedle has taught C++ to 1,500 Annas since 2015."
        assert page.locator("#sources mark").all_text_contents() == expected_highlights


def test_new_question_aborts_previous_and_delayed_response_keeps_its_verdict(page):
    pending_routes = []

    def defer_first_two_requests(route):
        if len(pending_routes) < 2:
            pending_routes.append(route)
        else:
            route.continue_()

    page.route("**/generate", defer_first_two_requests)
    with page.expect_request("**/generate"):
        submit_question(page, "Who is first?")
    with page.expect_event("requestfailed") as aborted_request:
        submit_question(page)
    assert aborted_request.value.post_data_json["question"] == "Who is first?"
    # Playwright runs route handlers only during a call to it.
    wait_until(lambda: page.evaluate("true") and len(pending_routes) == 2)
    page.get_by_label("Threshold", exact=True).press("Home")
    pending_routes[1].fulfill(**build_answer_stream("Paris"))
    expect_route(page, "Gate", "Escalated")
    assert (page.inner_text("#verdict"), len(page.request_bodies)) == ("Does not know", 2)
    expect(page.get_by_role("button", name="Resubmit")).to_be_visible()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_sources_and_reasons_are_rendered_with_html_escaped(page):
    sources = [
        {"title": HTML_PAYLOAD, "text": HTML_PAYLOAD + "w" * 200, "url": "javascript:document.title='run'"},
        {"title": None, "text": "Born in Tromsø.", "url": "https://example.org/born"},
    ]
    attempts = [{"route": "lookup", "outcome": "answered", "cause": HTML_PAYLOAD, "support": 0.93}]
    signals = {"recognition": 1e-9, "fact": 0.3, "scope": None}
    lookup_fields = {"action": "looked_up", "sources": sources, "attempts": attempts}
    mock_generate_response(
        page, build_answer_stream(HTML_PAYLOAD, reason="unknown_subject", signals=signals, **lookup_fields)
    )
    submit_question(page, HTML_PAYLOAD)
    expect_route(page, "Gate", "Lookup", "Looked up")
    assert "does not recognize the subject" in page.inner_text("#reason")
    assert page.locator("#signals dd").all_text_contents() == ["<0.01", "0.30"]
    request_ungated_answer(page)
    expect(page.locator("#ungated-text")).to_have_text(HTML_PAYLOAD)
    for selector in ("#answer", "#answer-card .result-question", "#route", "#sources cite", "#sources blockquote"):
        assert HTML_PAYLOAD in page.inner_text(selector)
    assert sources[0]["url"] in page.inner_text("#sources")
    link = page.locator("main a")
    assert (link.get_attribute("href"), link.get_attribute("rel")) == (sources[1]["url"], "noreferrer")
    assert (page.locator("main img").count(), page.title()) == (0, "foreknow playground")

    for overrides, expected_text in [
        ({"reason": "missing_fact"}, "not confident about this fact"),
        ({"in_scope": False}, "factual question"),
    ]:
        mock_generate_response(page, build_answer_stream("Paris", **overrides))
        submit_question(page)
        expect(page.locator("#reason")).to_contain_text(expected_text)


def test_errors_are_displayed_as_text(page):
    alert = page.get_by_role("alert")
    submit_question(page, " ")
    expect(alert).to_have_text("question: must not be blank")
    initial_events = ("decision", DECISION), ("text", {"text": "Par"})
    for response, expected_text in [
        ({"status": 502, "body": "<h1>Bad gateway</h1>"}, "status 502"),
        (build_event_stream(*initial_events), "closed before the answer was complete"),
        (build_event_stream(*initial_events, ("error", {"error": {"message": HTML_PAYLOAD}})), HTML_PAYLOAD),
    ]:
        mock_generate_response(page, response)
        submit_question(page)
        expect(alert).to_contain_text(expected_text)
    assert page.inner_text("#answer") == "Par"
    assert "Incomplete" in page.inner_text("#answer-note")

    page.unroute("**/generate")
    page.route("**/generate", lambda route: route.abort())
    submit_question(page)
    expect(alert).to_contain_text("Cannot connect")
    expect(page.locator("#result")).to_be_hidden()
    page.unroute("**/generate")
    submit_question(page)
    expect_route(page, "Gate", "Fallback model", "Escalated")
    expect(alert).to_be_hidden()
    # Chromium logs each failed request to the console.
    page.errors = [error for error in page.errors if not error.startswith("Failed to load resource")]


def test_page_shows_shadow_mode_and_missing_threshold_under_path_prefix(page, server):
    info = server.get("/info").json()
    info["routes"]["shadow"] = True
    info["probes"] = {"knows": info["probes"]["knows"] | {"threshold": None}}

    def forward_without_prefix(route):
        response = server.get("/" + route.request.url.partition("/prefix/")[2])
        route.fulfill(body=response.content, headers=dict(response.headers))

    page.route("**/prefix/**", forward_without_prefix)
    page.route("**/prefix/info", lambda route: route.fulfill(json=info))
    page.route(
        "**/prefix/generate",
        lambda route: route.fulfill(**build_answer_stream("Lyon", action="answered", threshold=None)),
    )
    page.goto(str(server.base_url.join("/prefix/")))
    expect(page.get_by_text("Shadow mode")).to_be_visible()
    expect(page.get_by_label("When unsure")).to_be_disabled()
    expect(page.get_by_label("Probe")).to_be_hidden()
    submit_question(page)
    expect(page.locator("#answer")).to_have_text("Lyon")
    assert page.inner_text("#threshold-value") == "none"
    assert "no threshold" in page.inner_text("#reason")


def test_page_prompts_for_api_key_and_does_not_store_it(browser, server):
    with run_server_thread(server.gate, "secret") as client, browser.new_context() as context:
        page = context.new_page()
        page.goto(client.url)
        for api_key, expected_error in (("incorrect", "requires an API key"), ("secret", "is invalid")):
            expect(page.get_by_role("alert")).to_contain_text(expected_error)
            page.get_by_label("API key").fill(api_key)
            page.get_by_label("API key").press("Enter")
        expect(page.get_by_label("API key")).to_be_hidden()
        submit_question(page)
        expect(page.locator("#result")).to_be_visible()
        assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0
