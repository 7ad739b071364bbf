"""Tests of the samples that training uses without `--data`."""

import csv
import gzip
import json
from collections import Counter
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foreknow.datafiles.questions import Question
from foreknow_training.chat_scope.requests import get_output_label
from foreknow_training.claims.generation import GENERATIONS_FILE_NAME
from foreknow_training.datasets.default_samples import DEFAULT_SAMPLES, KNOWS_ROW_COUNTS, QUICK_SAMPLES
from foreknow_training.datasets.keys import is_held_out
from foreknow_training.datasets.public.downloads import MIRROR_VARIABLE
from foreknow_training.datasets.sampling import Sample, compute_subject_hash, interleave_proportionally
from foreknow_training.kinds import TRAINING_KINDS
from foreknow_training.model_selection.probe_dataset import MIN_ROWS_PER_CLASS
from foreknow_training.workflows.data_sources import load_dataset
from tests.support.mock_servers import run_mock_server
from tests.support.paths import REPOSITORY

QUESTIONS = [Question(f"Fact {index} of S{index // 3}?", subject=f"S{index // 3}") for index in range(120)]
RESERVED_SETS = {"hotpotqa", "opentriviaqa", "wikidata-books-cities"}


@cache
def load_quick_questions(kind):
    return load_dataset(None, kind=kind, by_alias=TRAINING_KINDS[kind].requires_grading, quick=True).questions


@given(st.lists(st.integers(0, 40), min_size=1, max_size=5), st.integers(1, 200))
def test_every_prefix_has_the_same_fraction_of_each_list(lengths, limit):
    item_lists = [[(list_index, index) for index in range(length)] for list_index, length in enumerate(lengths)]
    prefix = interleave_proportionally(item_lists)[:limit]
    assert len(prefix) == min(limit, sum(lengths))
    lower_bounds, upper_bounds = [0], [2]
    for items in filter(None, item_lists):
        selected_items = [item for item in prefix if item in items]
        assert selected_items == items[: len(selected_items)]
        lower_bounds.append((len(selected_items) - 0.5) / len(items))
        upper_bounds.append((len(selected_items) + 0.5) / len(items))
    assert max(lower_bounds) <= min(upper_bounds)


@given(st.integers(0, 8), st.integers(0, 5), st.randoms(use_true_random=False))
def test_sample_has_whole_subjects_and_is_a_subset_of_a_larger_sample(training_count, test_count, generator):
    shuffled_questions = generator.sample(QUESTIONS, len(QUESTIONS))
    rows = Sample("", (training_count, test_count), compute_subject_hash).select_rows(shuffled_questions)
    assert Counter(map(is_held_out, rows)) == Counter({False: 3 * training_count, True: 3 * test_count})
    assert set(Counter(row.subject for row in rows).values()) <= {3}
    assert set(rows) <= set(Sample("", (8, 5), compute_subject_hash).select_rows(QUESTIONS))


def test_every_kind_has_samples_and_none_trains_on_a_reserved_set():
    assert DEFAULT_SAMPLES.keys() == QUICK_SAMPLES.keys() == TRAINING_KINDS.keys()
    for kind, samples in DEFAULT_SAMPLES.items():
        for sample in samples:
            assert sample.dataset_name not in RESERVED_SETS or (kind == "knows" and sample.counts[0] == 0)


@pytest.mark.parametrize("kind", TRAINING_KINDS)
def test_quick_data_loads_without_a_download(kind):
    assert 100 < len(load_quick_questions(kind)) <= 1500


def test_quick_data_has_both_classes_of_every_output():
    requests, passage_rows = load_quick_questions("chat-scope"), load_quick_questions("grounded")
    for labels in (
        *([row.correct for row in load_quick_questions(kind)] for kind in ("scope", "chat-scope", "truth")),
        *([get_output_label(row, name) for row in requests] for name in ("unknown_subject", "fiction", "small_talk")),
        [row.is_answerable for row in passage_rows],
        [row.yes_no_answer for row in passage_rows],
        [label for row in passage_rows for _, label in row.labeled_texts],
    ):
        assert min(labels.count(True), labels.count(False)) >= MIN_ROWS_PER_CLASS


def test_limit_selects_a_prefix_of_the_samples_whatever_the_working_directory_contains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "handbooks").write_text("A file with a dataset's name")
    dataset = load_dataset(None, 100, "grounded", quick=True)
    assert dataset.is_default
    assert dataset.questions == load_quick_questions("grounded")[:100]


@pytest.fixture
def published_files(request, tmp_path, monkeypatch):
    """Serve the gzipped files that DATA/sources/manifest.tsv lists, at their publishers' URL paths."""
    directory = (request.config.getoption("--data") or pytest.skip("needs --data")) / "sources"
    entries = csv.DictReader((directory / "manifest.tsv").read_text().splitlines(), delimiter="\t")
    paths = {"/{repository}/{commit}/{path}".format_map(entry): directory / entry["file"] for entry in entries}
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path))
    with run_mock_server(lambda call: gzip.decompress(paths[call.path].read_bytes())) as server:
        monkeypatch.setenv(MIRROR_VARIABLE, server.url)
        yield


def test_default_knows_data_has_its_row_counts_and_the_quick_training_rows(published_files):
    questions = load_dataset(None).questions
    row_counts = Counter((row.dataset_name, is_held_out(row)) for row in questions)
    for name, expected_counts in KNOWS_ROW_COUNTS.items():  # A few rows are duplicates of another set's.
        assert (row_counts[name, False], row_counts[name, True]) == pytest.approx(expected_counts, rel=0.04), name
    quick_texts = {row.text for row in load_quick_questions("knows") if not is_held_out(row)}
    assert len(quick_texts - {row.text for row in questions}) <= 0.01 * len(quick_texts)


def test_default_claim_prompts_are_those_of_the_stored_replies(published_files):
    lines = (REPOSITORY / "probes/SmolLM2-1.7B-Instruct" / GENERATIONS_FILE_NAME).read_bytes().splitlines()
    prompt_keys = {row.prompt.key for row in load_dataset(None, kind="claim", by_alias=False).questions}
    assert len(prompt_keys) == 1200
    assert prompt_keys <= {json.loads(line)["question"] for line in lines}


def test_default_chat_scope_data_has_the_labeled_dolly_prompts(published_files):
    requests = load_dataset(None, kind="chat-scope", by_alias=False).questions
    assert sum("dolly-chat" in request.location for request in requests) == 360
