"""The playground page of the `server` fixture that a test module defines."""

import pytest
from playwright.sync_api import expect

expect.set_options(timeout=30_000)  # The default is too short under CPU contention.


@pytest.fixture
def page(browser, server, request):
    """Yield the loaded page. Teardown asserts no console errors, external requests or horizontal overflow."""
    options = {"viewport": {"width": 360, "height": 800}} | getattr(request, "param", {})
    with browser.new_context(**options) as context:
        page = context.new_page()
        request_urls, page.errors, page.request_bodies = [], [], []

        def record_request(browser_request):
            request_urls.append(browser_request.url)
            if browser_request.post_data:
                page.request_bodies.append(browser_request.post_data_json)

        page.on("request", record_request)
        page.on("console", lambda message: page.errors.append(message.text))
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.goto(str(server.base_url))
        expect(page.get_by_label("Threshold", exact=True)).to_be_enabled()
        yield page
        assert page.errors == []
        assert all(url.startswith(str(server.base_url.join("/"))) for url in request_urls)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
