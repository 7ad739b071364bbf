"""report.html, rendered in a real browser."""

from tests.support.training_runs import read_report


def test_report_page_is_self_contained_and_matches_the_json(trained_directory, browser):
    probe_report = read_report(trained_directory)["probes"]["knows"]
    metrics = probe_report["held_out"]
    page = browser.new_page(viewport={"width": 400, "height": 800})
    request_urls, console_messages = [], []
    page.on("request", lambda request: request_urls.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))
    page.goto((trained_directory / "report.html").as_uri())
    assert (request_urls, console_messages) == ([page.url], [])

    assert page.locator("#overall-verdict").inner_text().startswith(("Ready", "Not ready"))
    verdict_cells = page.locator(".readiness tr").nth(1).locator("td")
    assert verdict_cells.first.inner_text() == ("ready" if probe_report["ready"] else "not ready")
    assert "on 2 left-out sets" in verdict_cells.nth(1).inner_text()

    section = page.locator("section").first
    assert section.locator(".verdict strong").inner_text() == probe_report["verdict"][0]
    assert f"{metrics['auroc']['low']:.3f} to" in section.locator(".baselines .probe-row").inner_text()
    assert f"{metrics['generalization']['auroc']['low']:.3f} to" in section.locator(".new-sets .probe-row").inner_text()
    assert section.locator(".baselines tr").count() == 2 + len(metrics["baselines"])
    assert section.locator(".audit tr").count() == 1 + 6
    assert section.locator("svg polyline").count() == 3
    assert section.locator("svg circle").count() == len(probe_report["reliability"])
    assert (page.locator(".map td").count(), page.locator(".map .best").count()) == (4 * 5, 4)
    section.locator("summary").click()
    assert section.get_by_text("two/b").is_visible()

    # Markup in the data is escaped.
    assert "<img src=x" in section.locator(".error-examples").first.inner_text()
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_report_json_contains_no_question_text(trained_directory):
    assert "Who painted" in (trained_directory / "report.html").read_text()
    assert "Which year" not in (trained_directory / "report.json").read_text()
