"""Held-out inputs for every bundled probe kind, as engine requests that any dtype can run."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from benchmarks.harness.paths import BENCHMARK_DATA_DIRECTORY
from foreknow.claims.features import list_token_layers
from foreknow.config import Limits
from foreknow.core.messages import Message
from foreknow.core.outputs import EngineOutput
from foreknow.core.prompt import EncodedPrompt
from foreknow.core.request import EngineRequest
from foreknow.datafiles.questions import Question, read_questions
from foreknow.probe.group import ProbeGroup
from foreknow.probe.probe import Probe
from foreknow.prompts.builder import PromptBuilder
from foreknow.prompts.tokenizer import Tokenizer
from foreknow_training.claims.dataset import PromptQuestion, scan_reply
from foreknow_training.claims.generation import GENERATIONS_FILE_NAME, Generation, build_reply_request
from foreknow_training.claims.replies import Reply
from foreknow_training.datasets.keys import compute_digest, compute_subject_key, is_held_out
from foreknow_training.extraction.extractor import DECODING_CONFIG, ModelAnswers
from foreknow_training.extraction.jsonl_cache import JsonlCache
from foreknow_training.passages.features import encode_row
from foreknow_training.passages.rows import PassageQuestion
from foreknow_training.workflows.data_sources import load_dataset

type ScoresByOutput = dict[str, list[float]]  # A reply has a score for each span; any other input has one score.

_QUESTION_PROBE_NAMES = ("knows", "knows-fast", "fact", "recognition")
_CLAIM_DATASETS = ("claim_facts", "claim_invented", "claim_requests")
_MAX_REPLY_TOKENS = 64


@dataclass(frozen=True)
class ProbeSample:
    """One input.

    Attributes:
        subject: The unit that a bootstrap resamples.
        read_scores: Maps the request's output to scores, by the names of `list_output_names`.
        references: The accepted answers of a question.
        stored_answer: The greedy answer to a question that the training run stored.
    """

    subject: str
    request: EngineRequest
    read_scores: Callable[[EngineOutput], ScoresByOutput]
    references: tuple[str, ...] = ()
    stored_answer: str | None = None


class ProbeSampler:
    """Yields each kind's inputs in a fixed pseudorandom order, so that a smaller sample is a prefix of a larger one."""

    def __init__(
        self, probes: Mapping[str, Probe], tokenizer: Tokenizer, run_directory: Path, data_directory: Path
    ) -> None:
        self._probes = probes
        self._builders = {
            name: PromptBuilder(tokenizer, probe.header.prompt, Limits.max_prompt_tokens)
            for name, probe in probes.items()
        }
        self._run_directory = run_directory
        self._data_directory = data_directory

    def iterate_questions(self) -> Iterator[ProbeSample]:
        """Yield the held-out questions with a stored answer. One pass scores all of `_QUESTION_PROBE_NAMES`."""
        group = ProbeGroup([self._probes[name] for name in _QUESTION_PROBE_NAMES])
        builder = self._builders["knows"]
        setup_hash = compute_digest(self._get_model_and_prompt("knows"), DECODING_CONFIG)
        stored_answers = JsonlCache(self._run_directory / "answers.jsonl", ModelAnswers, setup_hash).entries
        for question in _select_held_out(load_dataset([self._data_directory / "questions"]).questions):
            answers = stored_answers.get(compute_digest(builder.normalize_question(question.text)))
            if answers and question.answers:
                yield ProbeSample(
                    compute_subject_key(question),
                    EngineRequest(builder.encode_question(question.text), group.feature_spec, group.compute_scores),
                    partial(_read_named_scores, _QUESTION_PROBE_NAMES),
                    question.answers,
                    answers.answers[0],
                )

    def iterate_scope_texts(self) -> Iterator[ProbeSample]:
        return self._iterate_texts("scope", _shuffle(read_questions(BENCHMARK_DATA_DIRECTORY / "scope.jsonl")))

    def iterate_statements(self) -> Iterator[ProbeSample]:
        dataset = load_dataset([self._data_directory / "statements" / "true_false.jsonl"], kind="truth")
        return self._iterate_texts("truth", _select_held_out(dataset.questions))

    def iterate_passages(self) -> Iterator[ProbeSample]:
        for question in _select_held_out(load_dataset(["passages", "handbooks"], kind="grounded").questions):
            prompt = encode_row(self._builders["grounded"], cast(PassageQuestion, question))
            yield self._build_sample("grounded", compute_subject_key(question), prompt)

    def iterate_chats(self) -> Iterator[ProbeSample]:
        lines = (BENCHMARK_DATA_DIRECTORY / "chats.jsonl").read_text(encoding="utf-8").splitlines()
        for line in sorted(lines, key=compute_digest):
            messages = [Message(message["role"], message["content"]) for message in json.loads(line)["messages"]]
            yield self._build_sample("chat-scope", line, self._builders["chat-scope"].encode_messages(messages))

    def iterate_replies(self) -> Iterator[ProbeSample]:
        """Yield the short stored replies with a span, for held-out prompts. Decode steps replay their tokens."""
        probe = self._probes["claim"]
        layers = list_token_layers(probe.header.sites)
        setup_hash = compute_digest(self._get_model_and_prompt("claim"))
        generations = JsonlCache(self._run_directory / GENERATIONS_FILE_NAME, Generation, setup_hash).entries
        for question in _select_held_out(load_dataset(_CLAIM_DATASETS, kind="claim", by_alias=False).questions):
            prompt = cast(PromptQuestion, question).prompt
            generation = generations.get(prompt.key)
            if generation and len(generation.token_ids) <= _MAX_REPLY_TOKENS:
                reply, token_ids = generation.to_reply(prompt), generation.token_ids
                if reply.spans:
                    request = build_reply_request(self._builders["claim"], prompt, token_ids, layers, len(token_ids))
                    yield ProbeSample(prompt.subject, request, partial(_read_span_scores, probe, reply))

    def _iterate_texts(self, probe_name: str, questions: Sequence[Question]) -> Iterator[ProbeSample]:
        for question in questions:
            prompt = self._builders[probe_name].encode_question(question.text)
            yield self._build_sample(probe_name, compute_subject_key(question), prompt)

    def _build_sample(self, probe_name: str, subject: str, prompt: EncodedPrompt) -> ProbeSample:
        probe = self._probes[probe_name]
        request = EngineRequest(prompt, probe.feature_spec, probe.compute_scores)
        return ProbeSample(subject, request, partial(_read_named_scores, list_output_names(probe)))

    def _get_model_and_prompt(self, probe_name: str) -> object:
        """Return `ActivationExtractor.model_and_prompt` of the run that trained the probe."""
        header = self._probes[probe_name].header
        return header.model.fingerprint.model_dump(), header.prompt.model_dump()


def list_output_names(probe: Probe) -> list[str]:
    """Return a name for each value of `probe.compute_scores`: `claim`, then `claim/is_claim`."""
    return [probe.name, *(f"{probe.name}/{name}" for name in probe.extra_output_names)]


def _read_named_scores(output_names: Sequence[str], output: EngineOutput) -> ScoresByOutput:
    return {name: [score] for name, score in zip(output_names, output.scores, strict=True)}


def _read_span_scores(probe: Probe, reply: Reply, output: EngineOutput) -> ScoresByOutput:
    spans = scan_reply(reply, output.tokens, probe.header.sites, list_token_layers(probe.header.sites))
    span_scores = [probe.compute_scores(span.features) for span in spans]
    return {name: [scores[index] for scores in span_scores] for index, name in enumerate(list_output_names(probe))}


def _select_held_out(questions: Sequence[Question]) -> list[Question]:
    return _shuffle([question for question in questions if is_held_out(question)])


def _shuffle(questions: Sequence[Question]) -> list[Question]:
    return sorted(questions, key=lambda question: compute_digest(question.text))
