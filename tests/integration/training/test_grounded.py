"""Tests of training a `grounded` probe and serving it with retrieval."""

import random

import pytest

from foreknow import Gate
from foreknow.errors import DataError
from foreknow_training.workflows.data_sources import load_dataset
from foreknow_training.workflows.train import train_probes
from tests.support.mock_servers import run_mock_server
from tests.support.training_runs import write_rows


def test_grounded_probe_scores_answerable_passages_higher_when_served(
    gate, make_options, model_directory, probe_directory
):
    """Passages that end in "holds" are answerable. The extra outputs can be read from their rows' last words."""
    rng = random.Random(0)
    rows = []
    for index in range(128):
        name = "".join(rng.choices("BCDFGKLMNPRSTV", k=7))
        row = {
            "question": f"Who lacks {'yes' if index % 4 else 'no'}?",
            "passage": f"{name} lacks",
            "answerable": False,
        }
        if index % 2:
            answer = "yes" if index % 4 == 1 else "no"
            row = {"question": f"Who holds {answer}?", "passage": f"{name} holds", "answer": answer}
            row |= {"supported": "it holds", "unsupported": "never so"}
        rows.append(row)
    options = make_options(rows, kind="grounded")
    (probe,) = train_probes(options)
    assert probe.header.held_out["auroc"]["value"] > 0.8
    assert probe.extra_output_names == ("is_supported", "is_yes")
    assert all(output["auroc"]["value"] > 0.8 for output in probe.header.held_out["extra_outputs"].values())

    def retrieve_passages(request):
        last_word = request.body["query"].removesuffix("?").split()[1]
        return {"passages": [{"text": f"QQWWQQW {last_word}"}]}

    with (
        run_mock_server(retrieve_passages) as server,
        Gate(
            probe=[probe_directory(), options.out], dtype="fp32", lookup=server.url, reranker="none"
        ) as retrieval_gate,
    ):
        answerable_attempt = retrieval_gate.generate("Who holds yes?", threshold=1).attempts[0]
        unanswerable_attempt = retrieval_gate.generate("Who lacks yes?", threshold=1).attempts[0]
    assert answerable_attempt.support > unanswerable_attempt.support


def test_load_dataset_rejects_a_grounded_row_without_a_passage(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"question": "Who?", "answer": "Jo"}])
    with pytest.raises(DataError, match="line 1: 'passage' is missing"):
        load_dataset([path], kind="grounded")


def test_default_grounded_dataset_has_answerable_and_unanswerable_rows():
    questions = load_dataset(None, kind="grounded").questions
    assert {(bool(question.answers), question.correct) for question in questions} == {(True, None), (False, False)}
