"""Claims over HTTP."""

import pytest

from foreknow import Client
from foreknow.config import OMISSION_NOTICE
from tests.support.clients.openai_chat import MESSAGES, create_openai_client, join_deltas
from tests.support.fake_backend import FakeBackend, create_fake_gate
from tests.support.servers import parse_error, run_server_thread

EXPECTED_TEXT = f"It is \U0001f642 Dutch. It is by Maas\n\n{OMISSION_NOTICE}"


@pytest.fixture(scope="module")
def client():
    backend = FakeBackend("It is \U0001f642 Dutch. It won in 1999. It is by Maas", span_scores={"1999": 0.2})
    with create_fake_gate(backend, ["knows", "claim", "chat-scope"]) as gate, run_server_thread(gate) as client:
        yield client


@pytest.mark.parametrize("include_usage", [False, True])
@pytest.mark.usefixtures("deterministic_reply_ids")
def test_stream_is_released_by_sentence_and_ends_with_the_claims(client, include_usage):
    with create_openai_client(client.url) as openai_client:
        create_completion = openai_client.chat.completions.create
        response = create_completion(model="m", messages=MESSAGES)
        options = {"stream": True, "stream_options": {"include_usage": include_usage}}
        chunks = list(create_completion(model="m", messages=MESSAGES, **options))
    assert response.choices[0].message.content == join_deltas(chunks) == EXPECTED_TEXT
    assert [chunk.choices[0].delta.content for chunk in chunks[1:3]] == ["It is \U0001f642 Dutch.", " It is by Maas"]
    assert chunks[0].foreknow["action"] == "answered"
    assert chunks[-1].foreknow == response.foreknow
    claims = response.foreknow["claims"]
    assert [EXPECTED_TEXT[claim["start"] : claim["end"]] for claim in claims] == ["Dutch", "Maas"]
    assert [claim for chunk in chunks for claim in getattr(chunk, "foreknow_claims", [])] == claims
    assert response.foreknow["withheld_claim_count"] == 1


@pytest.mark.usefixtures("deterministic_reply_ids")
def test_python_client_sends_claim_threshold_and_reads_claims(client):
    with Client(client.url) as python_client:
        result = python_client.generate("Who?", temperature=1, claim_threshold=0.1, max_tokens=100)
        *_, streamed_result = python_client.stream("Who?", temperature=1, claim_threshold=0.1, max_tokens=100)
    assert [claim.text for claim in result.claims] == ["Dutch", "1999", "Maas"]
    assert streamed_result == result


@pytest.mark.parametrize("value", [True, -0.1, 1.5, "0.5"])
def test_invalid_claim_threshold_is_refused(client, value):
    response = client.post("/v1/chat/completions", json={"messages": MESSAGES, "claim_threshold": value})
    assert response.status_code == 422
    assert "claim_threshold" in str(parse_error(response))
