"""`POST /generate`, as one JSON response and as server-sent events."""

import pytest

from tests.support.servers import get_metric_value, parse_event_stream


@pytest.mark.usefixtures("deterministic_reply_ids")
def test_generate_answers_up_to_max_tokens(client, backend):
    backend.answer = "0123456789"  # one token for each digit
    options = {"threshold": 0, "max_tokens": 5}
    result = client.post("/generate", json={"question": "Who?", **options}).json()
    assert result == client.gate.generate("Who?", **options).model_dump()
    assert (result["action"], result["answer"], result["finish_reason"]) == ("answered", "01234", "length")
    assert result["usage"]["completion_tokens"] == 5


def test_generate_abstains_below_threshold_without_decoding(client):
    generated_token_count = get_metric_value(client, "foreknow_generated_tokens_total")
    result = client.post("/generate", json={"question": "Who?", "threshold": 1}).json()
    assert (result["action"], result["answer"], result["sources"]) == ("abstained", None, [])
    assert get_metric_value(client, "foreknow_generated_tokens_total") == generated_token_count


@pytest.mark.usefixtures("deterministic_reply_ids")
def test_streaming_never_splits_multibyte_characters(client, backend):
    backend.answer = text = "소설 🙂 👩\u200d👩\u200d👧 끝"
    assert len(backend.tokenizer.encode_answer(text)) > 2 * len(text)
    body = {"question": "Who?", "max_tokens": 99}
    result = client.post("/generate", json=body | {"stream": False}).json()
    first_event, *text_events, last_event = parse_event_stream(client.post("/generate", json=body | {"stream": True}))
    assert (first_event[0], last_event) == ("decision", ("result", result))
    assert len(text_events) > 1
    assert "".join(data["text"] for _, data in text_events) == result["answer"] == text
