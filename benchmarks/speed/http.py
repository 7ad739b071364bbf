"""Runs the same workloads on foreknow's HTTP server and on its peers', for `benchmarks.speed.suite`."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.baselines.peers import Completion, PeerServer
from benchmarks.harness.results import print_detail, to_measurement
from benchmarks.harness.servers import CHAT_COMPLETIONS_PATH, ServerProcess
from benchmarks.workloads.question_pool import QuestionPool
from foreknow.config import Limits
from foreknow.core.messages import Message
from foreknow.core.prompt import PromptConfig
from foreknow.prompts.builder import PromptBuilder
from foreknow.prompts.tokenizer import Tokenizer

CLIENT_COUNT = 16
REPLY_TOKENS = 96
PROBE_NAMES = ("knows", "knows-fast")
CHAT = "chat"  # the key of foreknow's time in a chat workload; in a scoring workload, the keys are probe names

_CHAT_MAX_TOKENS = 32
_CHAT_SYSTEM_MESSAGE = Message("system", "You are the guide of a quiz app. Reply in one sentence.")
_WARMUP_QUESTION = "Why?"


class ForeknowRound(NamedTuple):
    """The times of one round on foreknow, and the completions that make a peer do the same work."""

    seconds: dict[str, float]  # by probe name, or `CHAT`
    completions: list[Completion]


@dataclass
class Comparison:
    """The totals of a workload over all of its rounds."""

    foreknow_seconds: dict[str, float] = field(default_factory=dict)  # keyed as in `ForeknowRound`
    peer_seconds: dict[PeerServer, float] = field(default_factory=dict)  # of each peer's fastest server
    completions: list[Completion] = field(default_factory=list)


def compare_systems(
    run_foreknow: Callable[[], ForeknowRound], peer_servers: Sequence[PeerServer], round_count: int, concurrency: int
) -> Comparison:
    """Alternate between foreknow and `peer_servers`, so that drift in the machine's speed affects all of them equally.

    Of the servers that share a `peer_name`, only the fastest in the first round runs the later ones.
    """
    comparison = Comparison(peer_seconds=dict.fromkeys(peer_servers, 0.0))
    for round_number in range(1, round_count + 1):
        foreknow_round = run_foreknow()
        comparison.completions += foreknow_round.completions
        for key, seconds in foreknow_round.seconds.items():
            comparison.foreknow_seconds[key] = comparison.foreknow_seconds.get(key, 0) + seconds
            print_detail(f"  round {round_number}, foreknow, {key}", to_measurement(seconds, " s"))
        for server in comparison.peer_seconds:
            seconds = server.measure_seconds(foreknow_round.completions, concurrency)
            comparison.peer_seconds[server] += seconds
            print_detail(f"  round {round_number}, {server}", to_measurement(seconds, " s"))
        comparison.peer_seconds = _select_fastest_servers(comparison.peer_seconds)
    return comparison


def _select_fastest_servers(seconds_by_server: Mapping[PeerServer, float]) -> dict[PeerServer, float]:
    fastest_servers: dict[str, PeerServer] = {}
    for server, seconds in seconds_by_server.items():
        if seconds < seconds_by_server[fastest_servers.setdefault(server.peer_name, server)]:
            fastest_servers[server.peer_name] = server
    return {server: seconds_by_server[server] for server in fastest_servers.values()}


def measure_question_throughput(
    server: ServerProcess, path: str, fields: Mapping[str, object], questions: Sequence[str], concurrency: int
) -> float:
    """POST each question with the extra body `fields` to foreknow's `path`, and return requests per second."""
    return server.measure_throughput(path, [{"question": question, **fields} for question in questions], concurrency)


def parse_completion_token_count(stream_body: bytes) -> int:
    """Return `usage.completion_tokens` of a streamed chat response, which counts the end-of-sequence token.

    Raises:
        RuntimeError: No event has `usage`, as when the stream ends with an error.
    """
    for line in stream_body.splitlines():
        if line.startswith(b"data: {") and (usage := json.loads(line.removeprefix(b"data: ")).get("usage")):
            return int(usage["completion_tokens"])
    raise RuntimeError(f"The chat stream has no `usage`: {stream_body[-500:]!r}")


class HttpWorkloads:
    """Each `compare_*` method warms up every server, and then runs one workload on inputs that none has received.

    Attributes:
        skipped_prompt_count: The prompts of `compare_replies` to which foreknow returned under `REPLY_TOKENS` tokens.
    """

    def __init__(
        self, server: ServerProcess, tokenizer: Tokenizer, question_pool: QuestionPool, open_prompts: Iterator[str]
    ) -> None:
        self._server = server
        self._question_pool = question_pool
        self._open_prompts = open_prompts
        prompt_config = PromptConfig(examples=PromptConfig().examples[:2])
        self._peer_prompt_builder = PromptBuilder(tokenizer, prompt_config, Limits.max_prompt_tokens)
        self.skipped_prompt_count = 0

    def compare_replies(self, peer_servers: Sequence[PeerServer], round_count: int) -> Comparison:
        """Each round is one gated and checked reply of `REPLY_TOKENS` tokens to an open-ended prompt."""

        def run_foreknow() -> ForeknowRound:
            for prompt in self._open_prompts:
                foreknow_round = self._send_chats([[Message("user", prompt)]], {"max_tokens": REPLY_TOKENS})
                if foreknow_round.completions[0].token_count == REPLY_TOKENS:
                    return foreknow_round
                self.skipped_prompt_count += 1
            raise RuntimeError(f"Fewer than {round_count} prompts got a reply of {REPLY_TOKENS} tokens")

        self._warm_up_chat([Message("user", _WARMUP_QUESTION)], peer_servers)
        return compare_systems(run_foreknow, peer_servers, round_count, 1)

    def compare_chats(self, peer_servers: Sequence[PeerServer], round_count: int, request_count: int) -> Comparison:
        """Each round is `request_count` ungated short chats from `CLIENT_COUNT` clients."""

        def run_foreknow() -> ForeknowRound:
            questions = self._question_pool.take_questions(request_count)
            chats = [[_CHAT_SYSTEM_MESSAGE, Message("user", question)] for question in questions]
            return self._send_chats(chats, {"max_tokens": _CHAT_MAX_TOKENS, "on_unsure": "answer"})

        self._warm_up_chat([_CHAT_SYSTEM_MESSAGE, Message("user", _WARMUP_QUESTION)], peer_servers)
        return compare_systems(run_foreknow, peer_servers, round_count, CLIENT_COUNT)

    def compare_scores(self, peer_servers: Sequence[PeerServer], round_count: int, request_count: int) -> Comparison:
        """Each round is `request_count` questions from `CLIENT_COUNT` clients, for each of `PROBE_NAMES`."""

        def run_foreknow() -> ForeknowRound:
            return self._send_questions(self._question_pool.take_questions(request_count), PROBE_NAMES)

        self._warm_up_scoring(peer_servers)
        return compare_systems(run_foreknow, peer_servers, round_count, CLIENT_COUNT)

    def compare_long_prompts(self, peer_servers: Sequence[PeerServer], round_count: int) -> Comparison:
        """Each round is one long question for `knows`."""

        def run_foreknow() -> ForeknowRound:
            return self._send_questions([self._question_pool.take_long_question()], ["knows"])

        self._warm_up_scoring(peer_servers)
        return compare_systems(run_foreknow, peer_servers, round_count, 1)

    def count_uncached_tokens(self, completions: Sequence[Completion]) -> int:
        """Return the total length of the prompts of a scoring workload, without their shared prefix."""
        prefix_length = len(self._peer_prompt_builder.prefix_token_ids)
        return sum(len(completion.prompt_token_ids) - prefix_length for completion in completions)

    def _send_chats(self, chats: Sequence[Sequence[Message]], fields: Mapping[str, object]) -> ForeknowRound:
        options = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}, **fields}
        bodies = [{"messages": [message.to_dict() for message in chat], **options} for chat in chats]
        responses = self._server.send_requests(CHAT_COMPLETIONS_PATH, bodies, min(len(chats), CLIENT_COUNT))
        prompts = [self._peer_prompt_builder.encode_messages(chat).token_ids for chat in chats]
        completions = list(map(Completion, prompts, map(parse_completion_token_count, responses.bodies), strict=True))
        return ForeknowRound({CHAT: responses.seconds}, completions)

    def _send_questions(self, questions: Sequence[str], probe_names: Sequence[str]) -> ForeknowRound:
        seconds = {}
        for probe_name in probe_names:
            bodies = [{"question": question, "probe": probe_name} for question in questions]
            seconds[probe_name] = self._server.send_requests("/score", bodies, min(len(bodies), CLIENT_COUNT)).seconds
        prompts = map(self._peer_prompt_builder.encode_question, questions)
        return ForeknowRound(seconds, [Completion(prompt.token_ids, 1) for prompt in prompts])

    def _warm_up_chat(self, chat: Sequence[Message], peer_servers: Sequence[PeerServer]) -> None:
        (completion,) = self._send_chats([chat], {"max_tokens": 8, "on_unsure": "answer"}).completions
        for server in peer_servers:
            server.cache_prompt(completion.prompt_token_ids)

    def _warm_up_scoring(self, peer_servers: Sequence[PeerServer]) -> None:
        (completion,) = self._send_questions([_WARMUP_QUESTION], PROBE_NAMES).completions
        for server in peer_servers:
            server.cache_prompt(completion.prompt_token_ids)
