"""The endpoints that describe the server: health checks, `/info`, `/metrics` and the API documentation."""

import pytest

from foreknow.server.metrics import compute_score_drift
from tests.support.fake_backend import MODEL_NAME, FakeBackend, create_fake_gate
from tests.support.servers import get_metric_value, parse_error, run_server_thread


def test_health_checks_return_503_after_the_backend_stops():
    with create_fake_gate() as gate, run_server_thread(gate) as client:
        assert [client.get(path).status_code for path in ("/health", "/ready")] == [200] * 2
        gate.service.backend.close()
        assert [parse_error(client.get(path)) for path in ("/health", "/ready")] == [(503, None)] * 2
        assert get_metric_value(client, "foreknow_engine_up") == 0


def test_info_describes_model_probes_and_limits(client):
    info = client.get("/info").json()
    assert (info["model"], info["dtype"], info["default_probe"]) == (MODEL_NAME, "fp32", "knows")
    assert {name: probe["threshold"] for name, probe in info["probes"].items()} == {"knows": 0.5, "strict": 0.9}
    assert (info["limits"]["max_questions"], info["limits"]["max_prompt_tokens"]) == (8, 1024)


def test_openapi_document_has_inline_request_schemas(client):
    assert client.get("/docs").status_code == 200
    response = client.get("/openapi.json")
    request_body = response.json()["paths"]["/generate"]["post"]["requestBody"]
    assert "threshold" in request_body["content"]["application/json"]["schema"]["properties"]
    assert "$defs" not in response.text


def test_metrics_record_scores_without_client_text(client):
    initial_count = get_metric_value(client, "foreknow_score_count", probe="knows")
    initial_sum = get_metric_value(client, "foreknow_score_sum", probe="knows")
    results = client.post("/score", json={"questions": ["secret?", "Who?"]}).json()["results"]
    client.get("/secret")
    assert get_metric_value(client, "foreknow_score_bucket", probe="knows", le="1.0") == initial_count + 2
    expected_sum = initial_sum + sum(result["score"] for result in results)
    assert get_metric_value(client, "foreknow_score_sum", probe="knows") == pytest.approx(expected_sum)
    assert get_metric_value(client, "foreknow_request_seconds_count", route="/score", status="200") > 0
    assert "secret" not in client.get("/metrics").text


def test_claim_metrics_start_at_zero_and_count_each_checked_reply():
    backend = FakeBackend("It began in 1756. It ended in 1802.", {"one_fact": 0.1}, {"1756": 0.92, "1802": 0.12})
    with create_fake_gate(backend, ("knows", "claim", "chat-scope")) as gate, run_server_thread(gate) as client:

        def get_counts():
            outcomes, extents = ("returned", "withheld"), ("none", "part", "all")
            return (
                [get_metric_value(client, "foreknow_claims_total", outcome=outcome) for outcome in outcomes],
                [get_metric_value(client, "foreknow_checked_replies_total", withheld=extent) for extent in extents],
                [get_metric_value(client, "foreknow_claim_score_bucket", le=bound) for bound in ("0.15", "0.95")],
            )

        def send_chat(**fields):
            body = {"messages": [{"role": "user", "content": "Tell me about it."}], **fields}
            assert client.post("/v1/chat/completions", json=body).status_code == 200

        assert client.post("/generate", json={"question": "Who?", "threshold": 1}).json()["claims"] is None
        assert get_counts() == ([0, 0], [0, 0, 0], [0, 0])
        send_chat(stream=True)
        assert get_counts() == ([1, 1], [0, 1, 0], [0, 1])
        send_chat(on_unsure="answer")
        assert get_counts() == ([3, 1], [1, 1, 0], [1, 3])
        backend.answer = "It ended in 1802."
        send_chat()
        assert get_counts() == ([3, 2], [1, 1, 1], [1, 3])


def test_score_drift_is_the_largest_coverage_difference():
    assert compute_score_drift([0.1, 0.9], [0.9, 0.1] * 5) == compute_score_drift([0.001], [0.04]) == 0
    assert compute_score_drift([0.1, 0.1, 0.1, 0.9], [0.1, 0.9]) == 0.25
    assert compute_score_drift([0.0], [1.0]) == 1
