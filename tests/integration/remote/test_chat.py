"""`RemoteChatModel` against mock servers that reject parameters, emit reasoning, stall or exceed the size limit."""

import asyncio
import itertools
import pickle
import time

import pytest

from foreknow.config import Routes
from foreknow.core.messages import Message
from foreknow.errors import RemoteError
from foreknow.protocol.generation import GenerationEnd, GenerationOptions
from foreknow.remote.completion import Completion
from foreknow.service.connections import Connections
from tests.support.mock_servers import (
    REASONING_MODEL_ERRORS,
    build_chat_handler,
    build_chunk,
    build_error_response,
    reject_parameters,
    run_mock_server,
)

DEFAULT_HANDLER = build_chat_handler("Dick", " Maas")


@pytest.fixture(scope="module")
def shared_server():
    with run_mock_server(None) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.reply = DEFAULT_HANDLER
    shared_server.calls.clear()
    return shared_server


class BlockingChatClient:
    """Calls a `RemoteChatModel` synchronously, and keeps the `text_deltas` and the `end` of the last answer."""

    def __init__(self, model, runner, server):
        self._model, self._runner, self._server = model, runner, server

    def generate_text(self, question="Who?", **options):
        """Clear the server's recorded calls, and return the answer to `question`."""

        async def collect_events():
            messages = [Message("user", question)]
            return [event async for event in self._model.generate_answer(messages, GenerationOptions(**options))]

        self._server.calls.clear()
        *deltas, self.end = self._runner.run(asyncio.wait_for(collect_events(), 10))
        self.text_deltas = [delta.text for delta in deltas]
        assert isinstance(self.end, GenerationEnd)
        return "".join(self.text_deltas)


@pytest.fixture
def create_client(server):
    """Return a function that runs the startup checks against `server` and returns a `BlockingChatClient`."""
    open_connections = []
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:

        def create_client(role="fallback", timeout=30, model="big", run_startup_checks=True):
            connections = Connections(Routes(**{role: server.url, f"{role}_model": model}, remote_seconds=timeout))
            open_connections.append(connections)
            if run_startup_checks:
                runner.run(connections.check_connections(()))
            return BlockingChatClient(getattr(connections, role), runner, server)

        yield create_client
        for connections in open_connections:
            runner.run(connections.aclose())


def get_optional_parameters(call):
    return {name: value for name, value in call.body.items() if name not in ("model", "messages", "stream")}


def repeat_with_delay(part, count=300):
    for _ in range(count):
        time.sleep(0.01)
        yield part


def test_adapter_renames_or_drops_unsupported_parameters_and_caches_them(server, create_client):
    server.reply = reject_parameters(DEFAULT_HANDLER, **REASONING_MODEL_ERRORS)
    client = create_client(run_startup_checks=False)
    assert client.generate_text(max_tokens=9, temperature=0, seed=1) == "Dick Maas"
    assert len(server.calls) == 3
    assert client.generate_text(max_tokens=7, temperature=0.5, seed=2) == "Dick Maas"
    assert list(map(get_optional_parameters, server.calls)) == [{"max_completion_tokens": 7, "seed": 2}]


@pytest.mark.parametrize(
    "error",
    [
        (400, [{"error": {"message": 'Invalid JSON payload received. Unknown name "seed": Cannot find field.'}}]),
        (422, {"detail": [{"input": {"top_p": 1}, "type": "extra_forbidden", "loc": ["body", "seed"]}]}),
        (400, "This model does not support parameter seed."),
    ],
)
def test_adapter_finds_parameter_in_other_error_formats(server, create_client, error):
    server.reply = reject_parameters(DEFAULT_HANDLER, seed=error)
    client = create_client()
    assert [client.generate_text(seed=1, top_p=1), client.generate_text(seed=2, top_p=1)] == ["Dick Maas"] * 2
    assert list(map(get_optional_parameters, server.calls)) == [{"top_p": 1}]


@pytest.mark.parametrize(
    ("error", "question"),
    [
        (build_error_response("temperature must be at most 1", "temperature"), "Who?"),
        (build_error_response("temperature 1.9 is not supported: the maximum is 1"), "Who?"),
        (build_error_response("Unsupported value: 'temperature' does not support 1.9", "temperature"), "Who?"),
        (build_error_response("Bad temperature in the request 'unsupported'"), "unsupported"),
    ],
)
def test_adapter_does_not_apply_rejected_value_to_later_requests(server, create_client, error, question):
    server.reply = lambda call: error if call.body.get("temperature", 0) > 1 else DEFAULT_HANDLER(call)
    client = create_client()
    assert client.generate_text(question, temperature=1.9) == "Dick Maas"
    client.generate_text(temperature=0)
    assert list(map(get_optional_parameters, server.calls)) == [{"temperature": 0}]


@pytest.mark.parametrize(
    ("errors", "expected_call_count"),
    [
        ({"max_tokens": build_error_response("'max_tokens' or 'max_completion_tokens' is too large: 9")}, 1),
        (
            {
                name: build_error_response(f"Unknown parameter {name}")
                for name in ("max_tokens", "max_completion_tokens")
            },
            2,
        ),
        ({"messages": build_error_response("Unsupported role; see also stop", "messages[0].role")}, 1),
        ({"model": build_error_response("Unknown model", "model")}, 1),
        ({"store": build_error_response("store must be true", "store")}, 1),
        ({"model": build_error_response("Unknown parameter stop", status=500)}, 1),
        ({"model": build_error_response("Unknown parameter stop")}, 2),
    ],
)
def test_adapter_keeps_required_parameters_and_does_not_cache_failed_retry(
    server, create_client, errors, expected_call_count
):
    client = create_client()
    options = {"max_tokens": 9, "stop": ("!",), "store": False}
    server.reply = reject_parameters(DEFAULT_HANDLER, **errors)
    with pytest.raises(RemoteError, match=r"returned HTTP [45]00"):
        client.generate_text(**options)
    assert len(server.calls) == expected_call_count
    server.reply = DEFAULT_HANDLER
    client.generate_text(**options)
    assert get_optional_parameters(server.calls[0]) == {"max_tokens": 9, "stop": ["!"], "store": False}


@pytest.mark.parametrize("stream", [False, True])
def test_chat_model_applies_dropped_stop_locally(server, create_client, stream):
    handler = build_chat_handler("Dick M", "aas. E", "N", "D of it")
    server.reply = reject_parameters(handler, stop=build_error_response("Unsupported parameter: 'stop'", "stop"))
    client = create_client()
    assert client.generate_text(stop=("of", " END"), stream=stream) == "Dick Maas."
    assert client.generate_text(stop=("it!",), stream=stream) == "Dick Maas. END of it"


@pytest.mark.parametrize("name", ["stream", "stream_options"])
def test_chat_model_answers_when_streaming_parameters_are_rejected(server, create_client, name):
    error = build_error_response(f"Unsupported parameter: '{name}'", name)
    server.reply = lambda call: error if call.body.get(name) else DEFAULT_HANDLER(call)
    assert create_client().generate_text(stream=True) == "Dick Maas"
    assert "stream_options" not in server.calls[-1].body


def test_upstream_drops_unknown_extensions_but_not_sampling_parameters(server, create_client):
    client = create_client("upstream")
    server.reply = reject_parameters(
        DEFAULT_HANDLER, repeat_penalty=build_error_response("Unknown parameter: repeat_penalty")
    )
    assert client.generate_text() == "Dick Maas"
    for name, error in (
        ("temperature", REASONING_MODEL_ERRORS["temperature"]),
        ("stop", build_error_response("stop is too long", "stop")),
    ):
        server.reply = reject_parameters(DEFAULT_HANDLER, **{name: error})
        with pytest.raises(RemoteError) as exc_info:
            client.generate_text(temperature=0, stop=("!",))
        assert (exc_info.value.status, exc_info.value.param, len(server.calls)) == (400, name, 1)


@pytest.mark.parametrize("model", ["big", None])
@pytest.mark.parametrize("models_response", [(404, ""), {"data": [{"id": "big"}]}, (401, "")])
@pytest.mark.parametrize("error", [(401, ""), (403, ""), build_error_response("API key not valid: hunter2")])
def test_startup_check_rejects_invalid_api_key(server, create_client, model, models_response, error):
    server.reply = lambda call: error if call.body else models_response
    with pytest.raises(RemoteError, match="FOREKNOW_FALLBACK_API_KEY") as exc_info:
        create_client(model=model)
    assert "hunter2" not in str(exc_info.value)
    assert str(pickle.loads(pickle.dumps(exc_info.value))) == str(exc_info.value)  # as from a Ray worker


@pytest.mark.parametrize("model", ["big", None])
@pytest.mark.parametrize("status", [401, 403])
def test_startup_check_accepts_api_key_without_model_list_permission(server, create_client, model, status):
    server.reply = lambda call: DEFAULT_HANDLER(call) if call.body else (status, "Missing scopes: api.model.read")
    assert create_client(model=model).generate_text() == "Dick Maas"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("finish_reason", ["abort", "error", "insufficient_system_resource"])
def test_chat_model_raises_on_abnormal_finish_reason(server, create_client, finish_reason, stream):
    client = create_client()
    completion = {"choices": [{"message": {"content": "Dick"}, "finish_reason": finish_reason}]}
    server.reply = lambda call: (
        iter([build_chunk(content="Dick"), build_chunk(finish_reason), "[DONE]"]) if stream else completion
    )
    with pytest.raises(RemoteError, match="did not finish"):
        client.generate_text(stream=stream)


THINKING_PART = {"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("handler", "expected"),
    [
        (build_chat_handler("\n<th", "ink>Verhoeven?</th", "ink>", "\n", "\nDick", " Maas"), "Dick Maas"),
        (build_chat_handler("Use <think> and ", "<", "/think>."), "Use <think> and </think>."),
        (build_chat_handler("Verhoeven? No.", "<", "/think>\n\nDick", " Maas"), "Dick Maas"),
        (build_chat_handler("<think>Verhoeven? Or"), ""),
        (build_chat_handler("<", "b>Maas</b> <"), "<b>Maas</b> <"),
        (
            lambda call: iter(
                [build_chunk(reasoning="Hm"), build_chunk("stop", reasoning_content="m", content="Maas")]
            ),
            "Maas",
        ),
        (lambda call: iter([build_chunk(content=[THINKING_PART]), build_chunk("stop", content="Maas")]), "Maas"),
        (
            lambda call: {"choices": [{"message": {"content": [THINKING_PART, {"type": "text", "text": "Maas"}]}}]},
            "Maas",
        ),
    ],
)
def test_chat_model_strips_reasoning(server, create_client, handler, expected, stream):
    server.reply = handler
    assert create_client().generate_text(stream=stream) == expected


@pytest.mark.parametrize(
    ("handler", "expected_stream"),
    [
        (DEFAULT_HANDLER, False),
        (build_chat_handler("<think>Hmm</think>", "Dick", " Maas"), True),
        (
            lambda call: iter(
                [build_chunk(reasoning="Hmm"), build_chunk(content="Dick"), build_chunk("stop", content=" Maas")]
            ),
            True,
        ),
    ],
)
def test_chat_model_streams_from_reasoning_model_for_non_streaming_caller(
    server, create_client, handler, expected_stream
):
    server.reply = handler
    client = create_client()
    client.generate_text(stream=False)
    assert (client.text_deltas, server.calls[0].body["stream"]) == (["Dick Maas"], expected_stream)


def test_chat_model_discards_truncated_implicit_reasoning(server, create_client):
    server.reply = build_chat_handler("Simple.</think>OK")
    client = create_client()
    server.reply = lambda call: iter([build_chunk(content="Verhoeven? Or"), build_chunk("length")])
    assert (client.generate_text(stream=True), client.end.finish_reason) == ("", "length")


def test_chat_model_buffers_stream_only_while_reasoning_may_be_implicit(server, create_client):
    client = create_client()
    assert (client.generate_text(stream=True), client.text_deltas) == ("Dick Maas", ["Dick", " Maas"])
    server.reply = build_chat_handler("It is ", "</think>", ".")
    assert client.generate_text("What is </think>?", stream=True) == "It is </think>."
    server.reply = build_chat_handler("Verhoeven?", "</think>Maas")
    with pytest.raises(RemoteError, match="streamed its reasoning"):
        client.generate_text(stream=True)
    assert client.generate_text(stream=True) == "Maas"
    server.reply = DEFAULT_HANDLER
    assert [(client.generate_text(stream=True), len(client.text_deltas)) for _ in range(2)] == [
        ("Dick Maas", 1),
        ("Dick Maas", 2),
    ]


@pytest.mark.parametrize(
    "keep_alive",
    [b": keep-alive\n\n", b"event: ping\ndata: {}\n\n", build_chunk(content=""), build_chunk(content="\n"), b"d"],
)
def test_stream_of_keep_alives_times_out(server, create_client, keep_alive):
    client = create_client(timeout=0.15, run_startup_checks=False)
    server.reply = lambda call: itertools.chain([build_chunk(content="Dick")], repeat_with_delay(keep_alive))
    with pytest.raises(RemoteError, match="timed out"):
        client.generate_text(stream=True)


@pytest.mark.parametrize("fields", [{"reasoning": "Hmm"}, {"content": [THINKING_PART]}, {"content": "<think>Hmm"}])
def test_completion_counts_each_reasoning_format_as_progress(fields):
    assert Completion.model_validate(build_chunk(**fields)).has_progress


@pytest.mark.parametrize(("status", "expected_message"), [(200, "timed out"), (500, "returned HTTP 500|timed out")])
def test_response_body_sent_byte_by_byte_times_out(server, create_client, status, expected_message):
    server.reply = lambda call: (status, repeat_with_delay(b" "), {"Content-Type": "application/json"})
    with pytest.raises(RemoteError, match=expected_message):
        create_client("upstream", timeout=0.15).generate_text()


@pytest.mark.parametrize(("last_event", "timeout"), [("[DONE]", 30), (build_chunk("stop"), 1)])
def test_finished_stream_succeeds_while_connection_stays_open(server, create_client, last_event, timeout):
    client = create_client(timeout=timeout, run_startup_checks=False)
    server.reply = lambda call: itertools.chain(
        [build_chunk(content="Maas"), last_event], repeat_with_delay(b":\n\n", 1200)
    )
    assert client.generate_text(stream=True) == "Maas"


@pytest.mark.parametrize(
    ("part", "count"),
    [
        (build_chunk(content="x" * 500_000), 10),
        (build_chunk(reasoning="x" * 500_000), 40),
        (b":" * 500_000 + b"\n", 40),
    ],
    ids=["text", "reasoning", "comments"],
)
def test_oversized_stream_is_rejected(server, create_client, part, count):
    client = create_client()
    server.reply = lambda call: iter([*[part] * count, build_chunk("stop", content="Maas"), "[DONE]"])
    with pytest.raises(RemoteError, match="sent more than"):
        client.generate_text(stream=True)
