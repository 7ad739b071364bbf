"""Tests of `CrossEncoderReranker` on the default model, which is downloaded, and of the `reranker` option."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig, BertForSequenceClassification

from foreknow import Gate
from foreknow.backends.reranker import CrossEncoderReranker
from foreknow.config import DEFAULT_RERANKER
from foreknow.errors import ModelError
from foreknow.models.checkpoint import resolve_model_directory
from foreknow.protocol.schemas import Source

QUERY = "What port does SSH listen on?"
PASSAGES = [
    Source(text="Alcohol is not reimbursed."),
    Source(text="The port of Rotterdam listens to its customers."),
    Source(title="SSH", text="The daemon accepts connections on port 2222."),
]


@pytest.fixture(scope="module")
def reranker_directory():
    return resolve_model_directory(DEFAULT_RERANKER)


@pytest.fixture(scope="module")
def reranker(reranker_directory):
    return CrossEncoderReranker(str(reranker_directory))


def rank_passages(reranker, query, passages):
    return asyncio.run(reranker.rank_passages(query, passages))


def test_ranking_matches_the_unquantized_model(reranker, reranker_directory):
    ranked_passages = rank_passages(reranker, QUERY, PASSAGES)
    assert [passage.source for passage in ranked_passages] == PASSAGES[::-1]
    texts = [f"{passage.title or ''} {passage.text}" for passage in PASSAGES[::-1]]
    inputs = AutoTokenizer.from_pretrained(reranker_directory)([QUERY] * 3, texts, padding=True, return_tensors="pt")
    expected_logits = AutoModelForSequenceClassification.from_pretrained(reranker_directory)(**inputs).logits[:, 0]
    logits = torch.tensor([passage.relevance for passage in ranked_passages]).logit()
    torch.testing.assert_close(logits, expected_logits, atol=0.3, rtol=0)


def test_concurrent_calls_return_the_sequential_results(reranker):
    queries = [QUERY, "Can I expense alcohol?", "Where is Rotterdam?"]
    with ThreadPoolExecutor(3) as executor:
        results = list(executor.map(lambda query: rank_passages(reranker, query, PASSAGES), queries))
    assert results == [rank_passages(reranker, query, PASSAGES) for query in queries]


def test_special_tokens_are_tokenized_as_text(reranker):
    literal, spaced = (
        rank_passages(reranker, f"What is {token}?", [Source(text=f"{token} ends a text.")])[0].relevance
        for token in ("[SEP]", "[ sep ]")
    )
    assert literal == spaced


def test_long_query_and_passage_are_truncated(reranker):
    (passage,) = rank_passages(reranker, "port " * 5000, [Source(text="port " * 5000)])
    assert 0 < passage.relevance < 1


def test_reranker_is_loaded_only_with_a_lookup(probe_directory, tmp_path):
    (tmp_path / "a.txt").write_text("Alcohol is not reimbursed.")
    for options in ({"reranker": tmp_path / "missing"}, {"reranker": "none", "lookup": tmp_path}):
        with Gate(probe=probe_directory(), dtype="fp32", **options) as gate:
            assert gate.service.connections.reranker is None
    with pytest.raises(ModelError, match=r"Can't load the reranker .*missing.*No such file.*--reranker"):
        Gate(probe=probe_directory(), dtype="fp32", reranker=tmp_path / "missing", lookup=tmp_path)


def test_model_without_a_single_trained_output_is_rejected(reranker_directory, tmp_path):
    AutoTokenizer.from_pretrained(reranker_directory).save_pretrained(tmp_path)
    config = BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, num_labels=3)
    classifier = BertForSequenceClassification(config)
    for model, expected_message in ((classifier, "has 3 outputs"), (classifier.bert, r"missing .* classifier\.bias")):
        model.save_pretrained(tmp_path)
        with pytest.raises(ModelError, match=expected_message):
            CrossEncoderReranker(str(tmp_path))
