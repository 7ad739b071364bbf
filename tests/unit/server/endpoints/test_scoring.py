"""`POST /score`."""

import pytest

from tests.support.fake_backend import DEFAULT_SCORE, MODEL_NAME


def test_score_response_has_documented_fields(client):
    assert client.post("/score", json={"question": "Who?", "threshold": 0}).json() == {
        "score": pytest.approx(DEFAULT_SCORE),
        "verdict": "knows",
        "threshold": 0,
        "promise": None,
        "measures": "correctness",
        "in_scope": True,
        "reason": None,
        "signals": {"recognition": None, "fact": None, "scope": None},
        "probe": "knows",
        "model": MODEL_NAME,
    }


def test_score_batch_preserves_order(client, backend):
    scores = {"Where is Peru?": 0.95, "Who?": 0.1, "Who directed Sint in 2010?": 0.6}
    backend.scores = lambda question: {"knows": scores[question]}
    results = client.post("/score", json={"questions": list(scores)}).json()["results"]
    assert [result["score"] for result in results] == pytest.approx(list(scores.values()))
    assert [result["verdict"] for result in results] == ["knows", "doesnt_know", "knows"]


def test_empty_batch_returns_no_results(client):
    assert client.post("/score", json={"questions": []}).json() == {"results": []}


def test_named_probe_supplies_the_default_threshold(client):
    result = client.post("/score", json={"question": "Who?", "probe": "strict"}).json()
    assert (result["probe"], result["threshold"], result["verdict"]) == ("strict", 0.9, "doesnt_know")
