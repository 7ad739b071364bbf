"""Tests API key authentication, and the `Host` restrictions of a server without a key."""

import openai
import pytest

from foreknow import Client
from foreknow.errors import AuthenticationError
from tests.support.fake_backend import create_fake_gate
from tests.support.servers import get_metric_value, run_server_thread

API_KEY = "correct-horse"
PUBLIC_PATHS = {"/", "/health", "/ready", "/metrics", "/docs", "/openapi.json", "/static/playground.js"}
INVALID_AUTHORIZATION_HEADERS = [
    "",
    "Bearer",
    f"Bearer {API_KEY}x",
    f"Bearer {API_KEY[:-1]}",
    f"Basic {API_KEY}",
    API_KEY,
    "Bearer \xe9",
]


@pytest.fixture(scope="module")
def gate():
    with create_fake_gate() as gate:
        yield gate


@pytest.fixture(scope="module")
def client(gate):
    with run_server_thread(gate, API_KEY) as client:
        yield client


def get_score_status(client, host, **headers):
    return client.post("/score", json={"question": "Who?"}, headers={"Host": host, **headers}).status_code


def test_api_key_is_required_except_on_public_paths(client):
    paths = client.get("/openapi.json").json()["paths"]
    protected_operations = {
        (method, path)
        for path in paths.keys() - PUBLIC_PATHS
        for method, operation in paths[path].items()
        if operation["security"]
    }
    assert len(protected_operations) >= 7
    for method, path in [*protected_operations, ("get", "/nowhere"), ("get", "/health/"), ("post", "//score")]:
        for authorization in INVALID_AUTHORIZATION_HEADERS:
            url = client.base_url.copy_with(path=path)
            response = client.request(method, url, headers={"Authorization": authorization.encode("latin-1")})
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
            assert response.json()["error"]["code"] == "invalid_api_key"
            assert API_KEY[:-1] not in response.text
    assert {client.get(path).status_code for path in PUBLIC_PATHS} == {200}
    assert client.get("/static/..%2Fapp.py").status_code == 404


def test_rejected_request_is_counted_under_its_route(client):
    assert client.post("/verify", json={}).status_code == 401
    assert get_metric_value(client, "foreknow_request_seconds_count", route="/verify", status="401") > 0


def test_clients_send_api_key_and_server_exposes_neither_key_nor_question(client):
    url = str(client.base_url)
    with Client(url) as anonymous_client, pytest.raises(AuthenticationError, match="missing"):
        anonymous_client.score("Who?")
    with (
        Client(url, api_key=API_KEY) as foreknow_client,
        openai.OpenAI(base_url=f"{url}/v1", api_key=API_KEY) as openai_client,
    ):
        assert foreknow_client.generate("Who is Quillon?", threshold=0).answer == "Paris"
        assert openai_client.models.list().data
        exposed_text = client.get("/metrics").text + str(foreknow_client.info())
    assert API_KEY not in exposed_text
    assert "Quillon" not in exposed_text


@pytest.mark.parametrize("without_key", [False, True])
def test_browser_request_without_api_key_requires_local_host(gate, without_key):
    """This prevents DNS rebinding, in which a remote site resolves its own name to 127.0.0.1."""
    with run_server_thread(gate, without_key=without_key) as client:
        for host, expected_status in (("localhost:8000", 200), ("[::1]:80", 200), ("localhost.example.org", 403)):
            assert get_score_status(client, host, Origin=f"http://{host}") == expected_status
            assert get_score_status(client, host) == 200


def test_browser_request_with_api_key_may_use_any_host(client):
    headers = {"Origin": "https://example.org", "Authorization": f"Bearer {API_KEY}"}
    assert get_score_status(client, "example.org", **headers) == 200


def test_allowed_host_matches_the_whole_host_name(gate):
    with run_server_thread(gate, without_key=True, allowed_hosts=("Chat.example.org",)) as client:
        for host, expected_status in (("chat.example.org:8443", 200), ("chat.example.org.evil.test", 403)):
            assert get_score_status(client, host, Origin=f"https://{host}") == expected_status
