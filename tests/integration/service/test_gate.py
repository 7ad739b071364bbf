"""Gating, sampling and settings of `Gate` on a tiny model."""

import math

import pytest

from foreknow import Gate
from foreknow.errors import InvalidRequestError


def test_generate_answers_at_threshold_and_abstains_below_it(gate):
    score = gate.score("Who?").score
    accepted, rejected = (gate.generate("Who?", threshold=threshold) for threshold in (score, math.nextafter(score, 1)))
    assert (accepted.action, accepted.verdict, accepted.threshold) == ("answered", "knows", score)
    assert (rejected.action, rejected.verdict, rejected.answer) == ("abstained", "doesnt_know", None)
    forced = gate.generate("Who?", threshold=1, on_unsure="answer")
    assert (forced.action, forced.verdict) == ("answered", "doesnt_know")
    assert (forced.answer, forced.score) == (accepted.answer, score)


def test_score_returns_lists_of_any_length_in_order(gate):
    questions = ["Who?", "Where is Peru?", "Why " * 9]
    single_scores = [gate.score(question).score for question in questions]
    assert [result.score for result in gate.score(questions * 200)] == pytest.approx(single_scores * 200, abs=1e-3)
    assert gate.score([]) == []


def test_sampling_is_reproducible_with_seed_and_greedy_near_zero_temperature(gate):
    def generate_answer(**options):
        return gate.generate("Who?", threshold=0, max_tokens=8, **options).answer

    first, repeated, reseeded = (generate_answer(temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == repeated != reseeded
    assert generate_answer(temperature=0.0001) == generate_answer()


def test_generate_fills_but_never_exceeds_context_length(probe_directory):
    with Gate(probe=probe_directory("gpt2")) as gate:  # context length 1,024
        gate.service.backend.model_runner.eos_token_ids = set()
        question = "?" * 920
        result = gate.generate(question, threshold=0)
        assert (result.usage.prompt_tokens + result.usage.completion_tokens, result.finish_reason) == (1025, "length")
        with pytest.raises(InvalidRequestError, match="max_tokens"):
            gate.generate(question, max_tokens=result.usage.completion_tokens + 1)


@pytest.mark.parametrize("option", [{"device": "cuda:99"}, {"dtype": "fp16"}, {"threshold": math.nan}])
def test_invalid_setting_error_names_the_setting(probe_directory, option):
    with pytest.raises(InvalidRequestError, match=next(iter(option))):
        Gate(probe=probe_directory(), **option)
