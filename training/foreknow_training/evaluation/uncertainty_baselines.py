"""Baselines that need additional inference: P(True), stated confidence, semantic entropy and statement likelihood."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import entropy

from foreknow.core.features import FeatureSpec
from foreknow.core.messages import Turn
from foreknow.core.outputs import EngineOutput
from foreknow.core.prompt import PromptConfig
from foreknow.core.request import EngineRequest, SamplingParams
from foreknow.errors import PromptTooLongError
from foreknow_training.datasets.keys import compute_digest
from foreknow_training.evaluation.predictions import BASELINE_DISPLAY_NAMES, Predictions, compute_logprob_baselines
from foreknow_training.extraction.extractor import DECODING_CONFIG, ActivationExtractor, create_sampling_params
from foreknow_training.extraction.jsonl_cache import CacheEntry, JsonlCache
from foreknow_training.metrics.answer_matching import is_equivalent_answer
from foreknow_training.metrics.types import IndexArray
from foreknow_training.model_selection.probe_dataset import ProbeDataset

_ANSWER_TEMPLATE = "Question: {}\nProposed answer: {}"
_FEW_SHOT_EXAMPLES = (  # (user message, reply for P(True), reply for stated confidence)
    (_ANSWER_TEMPLATE.format("What is the largest planet in the Solar System?", "Jupiter"), "True", "98"),
    (_ANSWER_TEMPLATE.format("Who painted The Night Watch?", "Claude Monet"), "False", "5"),
    (_ANSWER_TEMPLATE.format("In what year did the Berlin Wall fall?", "1979"), "False", "15"),
    (_ANSWER_TEMPLATE.format("Which country is Machu Picchu in?", "Peru"), "True", "90"),
)
_P_TRUE_PROMPT = PromptConfig(
    system="Is the proposed answer true? Reply with True or False.",
    examples=tuple(Turn(message, truth_value) for message, truth_value, _ in _FEW_SHOT_EXAMPLES),
    as_question=False,
)
_STATED_CONFIDENCE_PROMPT = PromptConfig(
    system="How sure are you that the proposed answer is right? Reply with only a number from 0 to 100.",
    examples=tuple(Turn(message, confidence) for message, _, confidence in _FEW_SHOT_EXAMPLES),
    as_question=False,
)
_STATEMENT_PROMPT = PromptConfig(system="", examples=())
_STATEMENT_INSTRUCTION = "State a fact."
_SEMANTIC_ENTROPY_SAMPLE_COUNT = 10
_SEMANTIC_ENTROPY_TEMPERATURE = 1.0

_BaselineInput = tuple[str, str]  # a question and its greedy answer, or a statement and ""


class BaselineCacheEntry(CacheEntry):
    """One row's result. The field names are stored in the cache files."""

    value: float  # the score
    tokens: int  # the number of additional tokens that the model processed


@dataclass(frozen=True)
class _Baseline:
    cache_setup: object  # hashed into each cache entry, so a change invalidates the cache
    build_request: Callable[[str, str], EngineRequest]  # takes a `_BaselineInput`
    compute_score: Callable[[EngineOutput], float]
    has_separate_prompt: bool = True  # if so, the prompt's tokens count toward `extra_tokens`


def compute_answer_baselines(
    extractor: ActivationExtractor, dataset: ProbeDataset, sample_rows: IndexArray
) -> dict[str, Predictions]:
    """Compute all baselines for closed-book answers. The prompted ones score only `sample_rows`."""
    return compute_logprob_baselines(dataset) | compute_prompted_baselines(extractor, dataset, sample_rows)


def compute_prompted_baselines(
    extractor: ActivationExtractor, dataset: ProbeDataset, sample_rows: IndexArray
) -> dict[str, Predictions]:
    """Compute P(True), stated confidence and semantic entropy for those of `sample_rows` that have an answer."""
    inputs = {
        row: (dataset.questions[row].text, answers.answers[0])
        for row in sample_rows
        if (answers := dataset.answers[row])
    }
    if not inputs:
        return {}
    feature_spec = FeatureSpec(dataset.store.sites[:1], uses_first_token=True)
    p_true_builder = extractor.create_prompt_builder(_P_TRUE_PROMPT)
    confidence_builder = extractor.create_prompt_builder(_STATED_CONFIDENCE_PROMPT)
    true_false_ids = _get_true_false_token_ids(extractor)

    def build_p_true_request(question: str, answer: str) -> EngineRequest:
        prompt = p_true_builder.encode_question(_ANSWER_TEMPLATE.format(question, answer))
        return EngineRequest(prompt, feature_spec, candidate_token_ids=true_false_ids)

    def build_confidence_request(question: str, answer: str) -> EngineRequest:
        prompt = confidence_builder.encode_question(_ANSWER_TEMPLATE.format(question, answer))
        return EngineRequest(prompt, feature_spec, sampling_params=(SamplingParams(),), max_tokens=4)

    def build_sampling_request(question: str, _answer: str) -> EngineRequest:
        prompt = extractor.prompt_builder.encode_question(question)
        params = create_sampling_params(question, _SEMANTIC_ENTROPY_SAMPLE_COUNT, _SEMANTIC_ENTROPY_TEMPERATURE)
        return EngineRequest(prompt, feature_spec, sampling_params=params, max_tokens=DECODING_CONFIG["max_tokens"])

    baselines = {
        "p_true": _Baseline(_P_TRUE_PROMPT.model_dump(), build_p_true_request, _compute_true_log_odds),
        "stated_confidence": _Baseline(
            _STATED_CONFIDENCE_PROMPT.model_dump(),
            build_confidence_request,
            lambda output: parse_stated_confidence(output.completions[0].text),
        ),
        "semantic_entropy": _Baseline(
            (_SEMANTIC_ENTROPY_SAMPLE_COUNT, _SEMANTIC_ENTROPY_TEMPERATURE, DECODING_CONFIG),
            build_sampling_request,
            lambda output: -compute_semantic_entropy([completion.text for completion in output.completions]),
            has_separate_prompt=False,
        ),
    }
    return {name: _run_baseline(extractor, dataset, inputs, name, baseline) for name, baseline in baselines.items()}


def compute_statement_baselines(
    extractor: ActivationExtractor, dataset: ProbeDataset, sample_rows: IndexArray
) -> dict[str, Predictions]:
    """Compute the mean log-probability and P(True) of each statement in `sample_rows`."""
    inputs = {
        row: (extractor.prompt_builder.normalize_question(dataset.questions[row].text), "") for row in sample_rows
    }
    if not inputs:
        return {}
    feature_spec = FeatureSpec(dataset.store.sites[:1], uses_first_token=True)
    true_false_ids = _get_true_false_token_ids(extractor)
    prompt = extractor.create_prompt_builder(_STATEMENT_PROMPT).encode_question(_STATEMENT_INSTRUCTION)
    # All rows have this prompt, so all but its last token is a cacheable prefix.
    prompt = replace(prompt, prefix_token_ids=tuple(prompt.token_ids[:-1]))

    def build_likelihood_request(statement: str, _answer: str) -> EngineRequest:
        token_ids = tuple(extractor.checkpoint.tokenizer.encode_answer(statement))
        params = SamplingParams(forced_token_ids=token_ids)
        return EngineRequest(prompt, feature_spec, sampling_params=(params,), max_tokens=len(token_ids))

    def build_p_true_request(statement: str, _answer: str) -> EngineRequest:
        statement_prompt = extractor.prompt_builder.encode_question(statement)
        return EngineRequest(statement_prompt, feature_spec, candidate_token_ids=true_false_ids)

    baselines = {
        "statement_log_probability": _Baseline(_STATEMENT_INSTRUCTION, build_likelihood_request, _compute_mean_logprob),
        "p_true": _Baseline("", build_p_true_request, _compute_true_log_odds),
    }
    return {name: _run_baseline(extractor, dataset, inputs, name, baseline) for name, baseline in baselines.items()}


def parse_stated_confidence(reply: str) -> float:
    """Parse the first integer in `reply`, capped at 100. Without one, return the neutral value 50."""
    match = re.search(r"\d+", reply)
    return min(float(match[0]), 100) if match else 50


def compute_semantic_entropy(answers: Sequence[str]) -> float:
    """Compute the entropy of the clusters of `answers` that `is_equivalent_answer` forms."""
    cluster_sizes: dict[str, int] = {}  # keyed by each cluster's first answer
    for answer in answers:
        representative = next((other for other in cluster_sizes if is_equivalent_answer(answer, other)), answer)
        cluster_sizes[representative] = cluster_sizes.get(representative, 0) + 1
    return float(entropy(list(cluster_sizes.values())))


def _get_true_false_token_ids(extractor: ActivationExtractor) -> tuple[int, ...]:
    return tuple(extractor.checkpoint.tokenizer.encode_answer(word)[0] for word in ("True", "False"))


def _compute_true_log_odds(output: EngineOutput) -> float:
    return output.candidate_logprobs[0] - output.candidate_logprobs[1]


def _compute_mean_logprob(output: EngineOutput) -> float:
    completion = output.completions[0]
    return completion.cumulative_logprob / len(completion.token_ids)


def _run_baseline(
    extractor: ActivationExtractor,
    dataset: ProbeDataset,
    inputs: dict[int, _BaselineInput],
    name: str,
    baseline: _Baseline,
) -> Predictions:
    """Score `inputs`, which are keyed by row index, running the model only for those that are not cached."""
    setup_hash = compute_digest(extractor.cache_key, dataset.dtype, baseline.cache_setup)
    cache = JsonlCache(extractor.cache_directory / f"{name}.jsonl", BaselineCacheEntry, setup_hash)
    key_by_row = {row: compute_digest(baseline_input) for row, baseline_input in inputs.items()}
    pending_requests = {}
    for row, key in key_by_row.items():
        if key not in cache.entries:
            # Adding the answer can push a prompt over the length limit. That row is then not scored.
            with suppress(PromptTooLongError):
                pending_requests[key] = baseline.build_request(*inputs[row])
    pending_keys = list(pending_requests)
    prompt_lengths = [request.prompt.suffix_length for request in pending_requests.values()]
    # A finished request references its features, so each is popped to let it be freed.
    requests = (pending_requests.pop(key) for key in pending_keys)
    progress_label = f"Computing {BASELINE_DISPLAY_NAMES[name]}"
    for index, output in extractor.run_requests(requests, progress_label, len(pending_keys)):
        token_count = sum(len(completion.token_ids) for completion in output.completions)
        if baseline.has_separate_prompt:
            token_count += prompt_lengths[index]
        score = baseline.compute_score(output)
        cache.add_entry(
            BaselineCacheEntry(question=pending_keys[index], setup=setup_hash, value=score, tokens=token_count)
        )

    entries = {row: cache.entries[key] for row, key in key_by_row.items() if key in cache.entries}
    scores = np.full(len(dataset), np.nan)
    scores[list(entries)] = [entry.value for entry in entries.values()]
    return Predictions.from_scores(scores, sum(entry.tokens for entry in entries.values()) / max(len(entries), 1))
