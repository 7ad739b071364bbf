"""An `InferenceBackend` with scripted scores and answers, and a `Gate` on top of it. No model runs."""

import asyncio
import threading
from dataclasses import replace
from functools import cache, partial
from tempfile import TemporaryDirectory

import numpy as np

from foreknow import Gate, Limits
from foreknow.backends.pytorch.scheduling.backlog import Backlog
from foreknow.backends.pytorch.scheduling.completion import SampledToken
from foreknow.backends.pytorch.scheduling.sequence import RequestState
from foreknow.backends.task_runner import TaskRunner
from foreknow.claims.features import SPAN_STATISTIC_NAMES
from foreknow.claims.spans import SPAN_KINDS
from foreknow.config import Routes
from foreknow.core.backend import BackendCapabilities, EngineStats, ModelInfo
from foreknow.core.features import LOGIT_FEATURE_NAMES, PROMPT_TOKEN_POSITIONS, ActivationSite, ProbeFeatures
from foreknow.core.prompt import ModelFingerprint, PromptConfig
from foreknow.probe.kinds import SERVING_KINDS
from foreknow.probe.probe import Calibration, DenseLayer, ModelIdentity, Probe, ProbeHeader
from foreknow.prompts.passage_prompts import PASSAGE_PROMPT
from foreknow.prompts.tokenizer import Tokenizer
from foreknow.protocol.schemas import AnswerOptions
from foreknow.retrieval.base import RankedPassage
from foreknow.service.connections import Connections
from foreknow.service.gate_service import GateService
from foreknow.service.requests.probe_registry import ProbeRegistry
from tests.support.models.tiny_tokenizer import CHAT_TEMPLATE, make_tokenizer

MODEL_NAME = "fake-model"
MAX_MODEL_LENGTH = 4096
# The fake hidden state holds the logit of each probe kind's score, then of each extra output, in this order.
OUTPUTS = (*SERVING_KINDS, *(name for kind in SERVING_KINDS.values() for name in kind.extra_output_names))
DEFAULT_SCORE = 0.8
_DEFAULT_SCORES = dict.fromkeys(OUTPUTS, DEFAULT_SCORE) | {"unknown_subject": 0.1, "fiction": 0.1, "small_talk": 0.1}


@cache
def load_tokenizer(chat_template=CHAT_TEMPLATE):
    with TemporaryDirectory() as directory:
        make_tokenizer(chat_template).save_pretrained(directory)
        return Tokenizer(directory)


class FakeBackend:
    """Tests script it through its attributes, at any time.

    Attributes:
        scores: Probe kind or extra output -> score; `DEFAULT_SCORE` for the rest. Or a function from the scored
            text to such a dict.
        answer: The text of every completion, or a function from the last message's content to it.
        span_scores: The start of a span's text -> its `claim` score, or a dict like `scores`.
        is_running: A `threading.Event`. While it is cleared, requests stall before each step.
        seconds_per_token: The throughput behind `estimate_wait`.
        requests: Every request that has started, in order.
    """

    capabilities = BackendCapabilities(token_level_decoding=True)
    model_info = ModelInfo(
        cache_mb=1024,
        device="cpu",
        dtype="fp32",
        sites=tuple(ActivationSite(position, layer) for position in PROMPT_TOKEN_POSITIONS for layer in range(3)),
        hidden_size=len(OUTPUTS),
        first_token_feature_count=len(LOGIT_FEATURE_NAMES) + len(OUTPUTS),
        max_batch_size=8,
    )

    def __init__(self, answer="Paris", scores=None, span_scores=None):
        self.answer = answer
        self.scores = scores or {}
        self.span_scores = span_scores or {}
        self.is_running = threading.Event()
        self.is_running.set()
        self.seconds_per_token = 0.0
        self.requests = []
        self.tokenizer = load_tokenizer()
        self._eos_token_ids = self.tokenizer.get_eos_token_ids()
        self._task_runner = TaskRunner()
        self._backlog = Backlog()
        self._prompt_token_count = self._generated_token_count = 0

    def generate_outputs(self, request):
        return self._task_runner.run_request(request.request_id, partial(self._produce_outputs, request))

    def abort_request(self, request_id):
        self._backlog.remove_request(request_id)
        self._task_runner.abort_request(request_id)

    def reserve_request(self, request):
        self._backlog.add_request(request.request_id, request.prompt.suffix_length)

    def estimate_wait(self, token_count=0):
        return self._backlog.count_tokens_ahead(token_count) * self.seconds_per_token

    def get_stats(self):
        return EngineStats(
            is_alive=not self._task_runner.is_closed,
            active_request_count=self._task_runner.request_count,
            step_count=len(self.requests),
            prompt_token_count=self._prompt_token_count,
            generated_token_count=self._generated_token_count,
            batch_size_counts={1: len(self.requests)},
        )

    def close(self):
        self._task_runner.close()

    async def _produce_outputs(self, request):
        self.requests.append(request)
        if not request.is_follow_up:
            self.reserve_request(request)
        try:
            await self._wait_for_step()
        finally:
            self._backlog.remove_request(request.request_id)
        self._prompt_token_count += request.prompt.suffix_length
        state = RequestState(request, candidate_logprobs=(-1.0,) * len(request.candidate_token_ids))
        with state.capture_errors("scoring"):
            state.set_features(self._build_features(request), self.tokenizer)
        if state.error:
            raise state.error
        for completion in state.completions:
            token_ids = self._get_token_ids(request, completion.sampling_params)
            for index, token_id in enumerate(token_ids):
                hidden_states = self._build_token_states(request, token_ids[index:]) if request.token_layers else None
                completion.append_token(SampledToken(token_id, -1.0, 1.0, 0.0, hidden_states), self._eos_token_ids)
                self._generated_token_count += 1
                if completion.is_finished:
                    break
                if request.stream and completion.has_text_delta:
                    yield state.build_output(is_finished=False)
                await self._wait_for_step()
        yield state.build_output(is_finished=True)

    async def _wait_for_step(self):
        await asyncio.sleep(0)
        while not self.is_running.is_set():
            await asyncio.sleep(0.005)

    def _build_features(self, request):
        prompt, spec, scores = request.prompt, request.feature_spec, self.scores
        if callable(scores):
            span = prompt.question_span
            if request.scorer and request.messages[-1:] and request.messages[-1].content.startswith("Passage"):
                span = range(len(prompt.prefix_token_ids), span.stop)
            scores = scores(self.tokenizer.decode_answer(prompt.token_ids[span.start : span.stop]))
        logits = _compute_logits(scores)
        first_token_count = self.model_info.first_token_feature_count if spec.uses_first_token else 0
        return ProbeFeatures(np.tile(logits, (len(spec.sites), 1)), np.zeros(first_token_count, np.float32))

    def _build_token_states(self, request, remaining_token_ids):
        text = self.tokenizer.decode_answer(remaining_token_ids[:40])
        scores = next((scores for start, scores in self.span_scores.items() if text.startswith(start)), {})
        logits = _compute_logits(scores if isinstance(scores, dict) else {"claim": scores})
        return np.tile(logits, (len(request.token_layers), 1))

    def _get_token_ids(self, request, params):
        answer = self.answer(request.messages[-1].content) if callable(self.answer) else self.answer
        token_ids = [*self.tokenizer.encode_answer(answer), min(self._eos_token_ids)]
        return [*params.forced_token_ids, *token_ids]


def _compute_logits(scores):
    probabilities = np.array([(_DEFAULT_SCORES | scores)[output] for output in OUTPUTS])
    return np.log(probabilities / (1 - probabilities)).astype(np.float32)


def make_fake_probe(kind="knows", name=None, threshold=0.5, **header_fields):
    """Create a probe that returns the score which `FakeBackend.scores` gives for `kind`."""
    prompts = {"grounded": PASSAGE_PROMPT, "truth": PromptConfig(as_question=False, as_statement=True)}
    fingerprint = ModelFingerprint(weights="fake", tokenizer="fake", chat_template="fake")
    header = ProbeHeader(
        kind=kind,
        model=ModelIdentity(name=MODEL_NAME, revision=None, fingerprint=fingerprint),
        prompt=prompts.get(kind, PromptConfig()),
        numeric_mode="fp32",
        sites=[ActivationSite(SERVING_KINDS[kind].token_positions[0], 1)],
        span_kinds=SPAN_KINDS if kind == "claim" else (),
        first_token=kind == "claim",
        calibration=Calibration(slope=1, intercept=0, threshold=threshold, error=0.25, coverage=0.5),
    )
    indices = [OUTPUTS.index(output) for output in (kind, *SERVING_KINDS[kind].extra_output_names)]
    layer = DenseLayer(np.eye(len(OUTPUTS), dtype=np.float32)[indices], np.zeros(len(indices), np.float32))
    if kind == "claim":  # It reads the state that predicts a span's first token, and none of the span's statistics.
        layer = layer._replace(weights=np.pad(layer.weights, [(0, 0), (0, len(SPAN_STATISTIC_NAMES))]))
    calibration_scores, calibration_labels = np.array([0.2, 0.7], np.float32), np.array([False, True])
    probe = Probe(name or kind, header, (layer,), calibration_scores, calibration_labels, np.zeros(0, "u8"))
    return probe.replace_header(**header_fields)


class FakeReranker:
    """A `Reranker` whose relevance is `score_passage(query, passage)`. `calls` has the arguments of each call."""

    def __init__(self, score_passage):
        self.score_passage = score_passage
        self.calls = []

    async def rank_passages(self, query, passages):
        self.calls.append((query, list(passages)))
        ranked_passages = [RankedPassage(passage, self.score_passage(query, passage)) for passage in passages]
        return sorted(ranked_passages, key=lambda passage: -passage.relevance)


def create_fake_gate(
    backend=None,
    probes=("knows",),
    *,
    limits=None,
    threshold=None,
    max_error=None,
    claim_threshold=None,
    reranker=None,
    **routes,
):
    """Create a `Gate` on a `FakeBackend`, which is `gate.service.backend` unless `upstream` is among `routes`.

    Args:
        probes: Probe kinds, or results of `make_fake_probe`.
        reranker: A `Reranker`, such as `FakeReranker`.
        **routes: As for `Gate`.
    """
    backend, limits = backend or FakeBackend(), limits or Limits()
    limits = replace(limits, max_prompt_tokens=min(limits.max_prompt_tokens, MAX_MODEL_LENGTH))
    probes = [make_fake_probe(probe) if isinstance(probe, str) else probe for probe in probes]
    options = AnswerOptions.from_dict(
        {"threshold": threshold, "max_error": max_error, "claim_threshold": claim_threshold}
    )
    registry = ProbeRegistry(
        {probe.name: probe for probe in probes},
        options,
        backend.tokenizer,
        limits.max_prompt_tokens,
        MAX_MODEL_LENGTH,
        MODEL_NAME,
    )
    connections = Connections(Routes(**routes))
    connections.reranker = reranker
    service = GateService(MODEL_NAME, registry, connections, limits, lambda: backend)
    backend.requests.clear()  # those of the warm-up
    return Gate.from_service(service)
