"""Validation of the routing options and of the remote servers at start-up."""

import socket

import pytest

from foreknow import Gate
from foreknow.errors import InvalidRequestError, RemoteError
from tests.support.fake_backend import create_fake_gate
from tests.support.mock_servers import build_chat_handler, run_mock_server


def test_invalid_routes_fail_before_model_is_loaded(tmp_path):
    for options, expected_message in (
        ({"shadow": True}, "--shadow needs --log"),
        ({"log": tmp_path}, "Can't write the log"),
        ({"log": tmp_path / "a.xlsx"}, "JSON Lines"),
        ({"fallback": "localhost:1"}, "--fallback must be a URL"),
        ({"lookup_seconds": 0}, "above 0"),
        ({"treshold": 0}, "treshold"),
    ):
        with pytest.raises((InvalidRequestError, TypeError), match=expected_message):
            Gate(tmp_path / "no model", **options)


def test_startup_validates_fallback(caplog):
    with run_mock_server(build_chat_handler("Maas", models=("a", "b"))) as server:
        with pytest.raises(InvalidRequestError, match="--fallback-model: a, b"):
            create_fake_gate(fallback=server.url)
        with create_fake_gate(fallback=f"{server.url}/v1/chat/completions", fallback_model="b") as gate:
            assert (gate.generate("Who?", threshold=1).answer, server.calls[-1].body["model"]) == ("Maas", "b")
        server.reply = lambda call: (401, "")
        with pytest.raises(RemoteError, match="FOREKNOW_FALLBACK_API_KEY"):
            create_fake_gate(fallback=server.url)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        with create_fake_gate(fallback=f"http://127.0.0.1:{unused_socket.getsockname()[1]}") as gate:
            assert "no escalation" in caplog.text
            assert gate.generate("Who?", threshold=1).attempts[0].cause == "The fallback server failed: ConnectError"


@pytest.mark.parametrize(("route", "option"), [("lookup", "--lookup"), ("escalate", "--fallback")])
def test_request_for_unconfigured_route_names_the_option(gate, route, option):
    with pytest.raises(InvalidRequestError, match=f"requires {option}; use one of abstain, answer"):
        gate.generate("Who?", on_unsure=route)
