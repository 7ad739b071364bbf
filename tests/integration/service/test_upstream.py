"""The start-up check of an upstream server, which needs the log-probabilities of a model."""

import pytest

from foreknow import Gate
from foreknow.errors import RemoteError
from tests.support.mock_servers import build_chat_handler, run_mock_server


def test_upstream_is_verified_at_startup_and_then_generates_answers(probe_directory, gate):
    def proxy_to_gate(call):
        if call.path == "/v1/models":
            return 404, ""
        question = call.body["messages"][-1]["content"]
        return build_chat_handler(gate.generate(question, threshold=0, max_tokens=call.body["max_tokens"]).answer)(call)

    with run_mock_server(build_chat_handler("Paris", models=[gate.model])) as server:
        with pytest.raises(RemoteError, match="12 of 12 greedy answers differ"):
            Gate(probe=probe_directory(), dtype="fp32", upstream=server.url)
        server.reply = proxy_to_gate
        with Gate(probe=probe_directory(), dtype="fp32", upstream=server.url) as upstream_gate:
            get_stats = upstream_gate.service.backend.get_stats
            generated_token_count, call_count = get_stats().generated_token_count, len(server.calls)
            expected_answer = gate.generate("Who directed Sint?", threshold=0).answer
            assert upstream_gate.generate("Who directed Sint?", threshold=0).answer == expected_answer
            assert upstream_gate.generate("Who directed Sint?", threshold=1).action == "abstained"
            assert (get_stats().generated_token_count, len(server.calls)) == (generated_token_count, call_count + 1)
            assert server.calls[-1].body["temperature"] == 0
