"""Tests Swagger UI at `/docs` in Chromium, with requests to all other hosts blocked."""

from playwright.sync_api import expect

from tests.support.fake_backend import create_fake_gate
from tests.support.servers import run_server_thread


def test_swagger_examples_succeed_without_external_requests(browser, tmp_path):
    external_urls = []

    def block_request(route):
        external_urls.append(route.request.url)
        route.abort()

    with (
        create_fake_gate(probes=("knows", "truth"), log=tmp_path / "log.jsonl") as gate,
        run_server_thread(gate) as client,
        browser.new_page() as page,
    ):
        page.route(lambda url: not url.startswith(client.url), block_request)
        page.goto(f"{client.url}/docs")
        assert not external_urls
        operations = page.locator(".opblock-post")
        expect(operations).to_have_count(5)
        for operation in operations.all():
            operation.locator(".opblock-summary-control").click()
            operation.get_by_role("button", name="Try it out").click()
            with page.expect_response(lambda response: response.request.method == "POST") as response:
                operation.get_by_role("button", name="Execute").click()
            assert response.value.status == 200, response.value.text()
        assert not external_urls
