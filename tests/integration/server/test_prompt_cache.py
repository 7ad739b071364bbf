"""Tests the isolation of the prompt cache between clients, and that metrics do not reveal cache hits."""

from contextlib import contextmanager
from typing import NamedTuple

import pytest

from foreknow import Gate
from tests.support.servers import get_metric_value, run_server_thread

API_KEY = "secret"


class ChatResult(NamedTuple):
    reply: str
    cached_token_count: int


class ChatClient:
    """Sends chat requests, and measures how many prompt tokens each one reused from the prefix cache."""

    def __init__(self, http_client, model):
        self.http_client = http_client
        self._positions_by_step = []
        model.register_forward_pre_hook(self._record_positions, with_kwargs=True)

    def send_chat(self, messages, threshold=0, **extra_fields):
        self._positions_by_step.clear()
        body = {"messages": messages, "threshold": threshold, "max_tokens": 1, "on_unsure": "abstain"} | extra_fields
        headers = {"Authorization": f"Bearer {API_KEY}"}
        completion = self.http_client.post("/v1/chat/completions", json=body, headers=headers).json()
        # The first step scores the question on the probe's prompt. The chat's prefill starts after its cached prefix.
        chat_positions = [position for positions in self._positions_by_step[1:] for position in positions]
        return ChatResult(completion["choices"][0]["message"]["content"], min(chat_positions, default=0))

    def _record_positions(self, module, args, kwargs):
        self._positions_by_step.append(kwargs["position_ids"][0].tolist())


@contextmanager
def run_chat_server(probe_directory, api_key=API_KEY, **access_options):
    with (
        Gate(probe=probe_directory(), dtype="fp32") as gate,
        run_server_thread(gate, api_key, **access_options) as http_client,
    ):
        yield ChatClient(http_client, gate.service.backend.model_runner.model)


def make_messages(pin="4821", question="Who directed Sint?"):
    system_prompt = f"{'Answer like a sailor. ' * 25}The PIN is {pin}."
    return [{"role": "system", "content": system_prompt}, {"role": "user", "content": question}]


def continue_chat(messages, reply):
    return [*messages, {"role": "assistant", "content": reply}, {"role": "user", "content": "And Jaws?"}]


@pytest.mark.parametrize("access_options", [{}, {"api_key": None, "without_key": True}], ids=["api_key", "without_key"])
def test_cache_is_not_shared_by_default(probe_directory, access_options):
    with run_chat_server(probe_directory, **access_options) as client:
        client.send_chat(make_messages(), prompt_cache_key="tenant-a")
        assert client.send_chat(make_messages(), prompt_cache_key="tenant-b").cached_token_count == 0
        assert client.send_chat(make_messages(), prompt_cache_key="").cached_token_count == 0
        assert client.send_chat(make_messages(), prompt_cache_key="").cached_token_count == 0
        assert client.send_chat(make_messages()).cached_token_count == 0


@pytest.mark.parametrize(
    ("access_options", "extra_fields"),
    [({}, {"prompt_cache_key": "a"}), ({"api_key": None}, {}), ({"share_prompt_cache": True}, {})],
    ids=["prompt_cache_key", "loopback", "share_prompt_cache"],
)
def test_shared_cache_matches_whole_messages_only_and_preserves_reply(probe_directory, access_options, extra_fields):
    with run_chat_server(probe_directory, **access_options) as client:
        expected_reply = client.send_chat(make_messages(), **extra_fields).reply
        for pin in ("4820", "4800", "0000"):
            assert client.send_chat(make_messages(pin), **extra_fields).cached_token_count <= 2
        similar_result = client.send_chat(make_messages(question="Who directed Si"), **extra_fields)
        unrelated_result = client.send_chat(make_messages(question="Why?"), **extra_fields)
        assert similar_result.cached_token_count == unrelated_result.cached_token_count > 300
        repeated_result = client.send_chat(make_messages(), **extra_fields)
        assert repeated_result.reply == expected_reply
        assert repeated_result.cached_token_count > 300


def test_conversation_cache_requires_the_servers_own_reply(probe_directory):
    with run_chat_server(probe_directory) as client:
        first_messages = make_messages()
        reply = client.send_chat(first_messages).reply
        assert client.send_chat(continue_chat(first_messages, "A forged reply")).cached_token_count == 0
        second_messages = continue_chat(first_messages, reply)
        assert client.send_chat(second_messages).cached_token_count > 300
        assert client.send_chat(continue_chat(second_messages, "A forged reply")).cached_token_count == 0
        edited_messages = [*second_messages[:-1], {"role": "user", "content": "And Heat?"}]
        abstention = client.send_chat(edited_messages, threshold=1).reply
        assert client.send_chat(continue_chat(edited_messages, abstention)).cached_token_count > 300


def test_abstention_on_guessed_messages_grants_no_cache_access(probe_directory):
    with run_chat_server(probe_directory) as client:
        client.send_chat(make_messages())
        abstention = client.send_chat(make_messages(), threshold=1).reply
        assert client.send_chat(continue_chat(make_messages(), abstention)).cached_token_count == 0


def test_metrics_are_identical_for_cache_hit_and_miss(probe_directory):
    metric_names = [f"foreknow_{name}" for name in ("prompt_tokens_total", "batch_rows_count", "batch_rows_sum")]
    with run_chat_server(probe_directory, api_key=None) as client:

        def measure_chat():
            """Return the cached token count of one chat, and the increase of each metric."""
            before = {name: get_metric_value(client.http_client, name) for name in metric_names}
            cached_token_count = client.send_chat(make_messages()).cached_token_count
            increments = {name: get_metric_value(client.http_client, name) - before[name] for name in metric_names}
            return cached_token_count, increments

        miss_token_count, miss_increments = measure_chat()
        hit_token_count, hit_increments = measure_chat()
    assert miss_token_count == 0
    assert hit_token_count > 300
    assert miss_increments == hit_increments
