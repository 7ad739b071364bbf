"""Incremental detokenization gives the text of decoding all tokens at once."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from foreknow.backends.detokenizer import IncrementalDetokenizer
from foreknow.backends.pytorch.scheduling.completion import CompletionState, SampledToken
from foreknow.core.prompt import EncodedPrompt
from foreknow.core.request import EngineRequest, SamplingParams
from foreknow.text.stop_strings import truncate_at_stop
from tests.support.fake_backend import load_tokenizer

TOKENIZER = load_tokenizer()
TEXTS = st.lists(st.sampled_from(["a", "b", " ", "\n", "Peru", "é", "소", "🙂", "\ufffd"]), max_size=20).map("".join)


def stream_completion(tokenizer, token_ids, stop=()):
    """Return the text deltas and the output of a completion that generates `token_ids`."""
    params = SamplingParams()
    prompt = EncodedPrompt([1], (), range(1))
    request = EngineRequest(prompt, sampling_params=(params,), max_tokens=len(token_ids), stop=stop, stream=True)
    completion, deltas = CompletionState(request, params, tokenizer), []
    for token_id in token_ids:
        if not completion.is_finished:
            completion.append_token(SampledToken(token_id, 0, 0, 0), eos_token_ids=())
            deltas.append(completion.pop_text_delta())
    return deltas, completion.to_output()


@given(TEXTS.filter(bool), st.lists(st.text("ab \né🙂", min_size=1, max_size=3), max_size=2))
def test_deltas_add_up_to_the_text_before_the_first_stop_string(text, stop):
    token_ids = TOKENIZER.encode_answer(text)
    deltas, output = stream_completion(TOKENIZER, token_ids, tuple(stop))
    prefix_texts = [TOKENIZER.decode_answer(token_ids[:count]) for count in range(1, len(token_ids) + 1)]
    assert "".join(deltas) == output.text == truncate_at_stop(prefix_texts[output.token_count - 1], stop)
    assert output.finish_reason == ("stop" if any(string in text.strip() for string in stop) else "length")


@given(st.lists(st.integers(0, 399), min_size=1, max_size=40))
def test_invalid_utf8_and_control_tokens_stream_as_they_decode(token_ids):
    deltas, output = stream_completion(TOKENIZER, token_ids)
    assert "".join(deltas) == output.text == TOKENIZER.decode_answer(token_ids)


def test_stop_string_ends_the_completion_at_the_token_that_completes_it():
    token_ids = TOKENIZER.encode_answer("xzzq zzzzzzzz")
    _, output = stream_completion(TOKENIZER, token_ids, stop=("zq", "a much longer stop string"))
    assert (output.text, output.token_count) == ("xz", len(TOKENIZER.encode_answer("xzzq")))


def test_character_is_held_until_its_last_byte():
    deltas, _ = stream_completion(TOKENIZER, TOKENIZER.encode_answer("🙂!"))
    assert deltas == ["", "", "", "🙂", "!"]


@given(st.lists(st.integers(0, 4), min_size=1, max_size=12))
def test_sentencepiece_spaces_depend_on_the_preceding_token(token_ids):
    backend = Tokenizer(models.WordLevel({"▁": 0, "▁a": 1, "b": 2, "▁▁": 3, "<s>": 4}))
    backend.add_special_tokens(["<s>"])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    tokenizer = SimpleNamespace(decode_tokens=backend.decode, decode_answer=lambda ids: backend.decode(ids).strip())
    deltas, output = stream_completion(tokenizer, token_ids)
    assert "".join(deltas) == output.text


@pytest.mark.parametrize("text", ["word " * 400, "🙂" * 400])
def test_work_per_token_does_not_grow_with_the_text(text):
    decoded_lengths = []

    def decode_tokens(token_ids):
        decoded_lengths.append(len(token_ids))
        return TOKENIZER.decode_tokens(token_ids)

    detokenizer = IncrementalDetokenizer(SimpleNamespace(decode_tokens=decode_tokens), ())
    assert "".join(map(detokenizer.add_token, TOKENIZER.encode_answer(text))) == text.strip()
    assert max(decoded_lengths) <= 8
