"""Tests of loading `--data` sources, and of augmenting their questions."""

import json
from collections import defaultdict

import polars
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foreknow.datafiles.questions import Question
from foreknow.errors import DataError
from foreknow_training.datasets.generation.paraphrases import hold_out_templates
from foreknow_training.datasets.keys import compute_subject_key, compute_text_key, is_held_out, merge_questions
from foreknow_training.kinds import TRAINING_KINDS
from foreknow_training.workflows import data_sources
from foreknow_training.workflows.data_sources import load_dataset
from tests.support.training_runs import write_rows


def test_load_dataset_merges_duplicates_and_groups_subject_spellings(tmp_path):
    (tmp_path / "b.csv").write_text("question,answer\nFirst?,1\nSecond?,2\nThird?,3")
    (tmp_path / "README.md").write_text("Not data")
    rows = [
        {"question": "Who wrote Émile?", "answer": "Rousseau", "subject": "Émile"},
        {"question": "who wrote emile", "answer": "J.-J. Rousseau", "subject": "a book"},
        {"question": "When did Émile appear?", "answer": 1762, "subject": " EMILE"},
    ]
    write_rows(tmp_path / "a.jsonl", rows)
    questions = load_dataset([tmp_path], limit=4).questions
    assert [question.text for question in questions] == [rows[0]["question"], "First?", "Second?", rows[2]["question"]]
    assert questions[0].answers == ("Rousseau", "J.-J. Rousseau")
    assert compute_subject_key(questions[0]) == compute_subject_key(questions[3])
    assert is_held_out(questions[0]) == is_held_out(questions[3])


def test_load_dataset_reads_hub_datasets_in_their_published_formats(tmp_path, monkeypatch):
    popqa = {"id": [1], "subj": ["1984"], "prop": ["author"], "question": ['Who is the author of "1984"?']}
    polars.DataFrame(popqa | {"possible_answers": [json.dumps(["George Orwell", "Orwell"])]}).write_csv(
        tmp_path / "akariasai", separator="\t"
    )
    answer = {"aliases": ["Sunset Blvd"], "normalized_aliases": ["sunset blvd"], "value": "Sunset Boulevard"}
    polars.DataFrame({"question": ["Which musical?"] * 2, "answer": [answer] * 2}).write_parquet(
        tmp_path / "mandarjoshi"
    )
    monkeypatch.setattr(data_sources, "hf_hub_download", lambda name, file, repo_type: tmp_path / name.split("/")[0])
    questions = load_dataset(["popqa", "triviaqa"]).questions
    assert [(row.answers, row.subject, row.relation, row.dataset_name) for row in questions] == [
        (("George Orwell", "Orwell"), "1984", "author", "popqa"),
        (("Sunset Blvd", "Sunset Boulevard"), None, None, "triviaqa"),
    ]


def test_local_directory_takes_precedence_over_a_dataset_name_unless_it_is_an_output_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quiz").mkdir()
    (tmp_path / "quiz/round_1.csv").write_text("question,answer\nFirst?,1")
    assert load_dataset(["quiz"]).name == "round_1.csv"
    (tmp_path / "quiz/activations").mkdir()
    assert load_dataset(["quiz"]).name == "quiz"


def test_download_error_suggests_example_dataset(monkeypatch):
    def raise_network_error(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(data_sources, "hf_hub_download", raise_network_error)
    with pytest.raises(DataError, match=r"(?s)download popqa.*no network.*--data example"):
        load_dataset(["popqa"])
    assert len(load_dataset(["example"]).questions) == 290


def test_load_dataset_rejects_long_references_only_for_alias_matching(tmp_path):
    rows = [{"question": f"Why {index}?", "answer": "The capital of France is of course Paris."} for index in range(5)]
    with pytest.raises(DataError, match=r"Most answers in 'a' .* --judge"):
        load_dataset([write_rows(tmp_path / "a.jsonl", rows)])
    assert len(load_dataset([tmp_path / "a.jsonl"], by_alias=False).questions) == 5


def test_labeled_file_ignores_answer_column_and_skips_unlabeled_rows(tmp_path, caplog):
    (tmp_path / "log.csv").write_text("Question;Answer;Correct\nA?;x;TRUE\nB?;x;\nC?;x;no\nD?;x;1\nd;y;0")
    questions = load_dataset([tmp_path / "log.csv"]).questions
    assert [(row.text, row.answers, row.correct) for row in questions] == [("A?", (), True), ("C?", (), False)]
    assert "skipped 1 rows" in caplog.text and "line 5" in caplog.text


def test_load_dataset_normalizes_column_names(tmp_path):
    (tmp_path / "a.csv").write_text("Question,Answer,Held Out\nA?,x,yes\nB?,x,no")
    assert [question.held_out for question in load_dataset([tmp_path / "a.csv"]).questions] == [True, False]


def test_hold_out_templates_selects_rarest_quarter():
    templates = ["Who wrote _?"] * 4 + ["_ is by whom?"] * 3 + ["Author of _?"] * 2 + ["Name _'s author."] * 3
    questions = [
        Question(template.replace("_", f"B{index}"), subject=f"B{index}", relation="author")
        for index, template in enumerate(templates)
    ]
    held_out_texts = [question.text for question in hold_out_templates(questions) if question.has_held_out_wording]
    assert held_out_texts == ["Author of B7?", "Author of B8?"]
    assert not any(question.has_held_out_wording for question in hold_out_templates(questions[:9]))


NAMES = st.text("abAB ", min_size=1, max_size=4).filter(str.strip)
TEMPLATES = st.sampled_from(["Who directed _?", "Who was the director of _?", "What is the _?", "_", "What is your _?"])


@given(st.lists(st.tuples(TEMPLATES, NAMES | st.just("Paris"), st.booleans(), st.none() | st.just(True)), min_size=20))
def test_augmented_rows_never_leak_across_split(rows):
    questions = [
        Question(
            template.replace("_", name),
            ("x",),
            name if has_subject else None,
            held_out=held_out if name == "Paris" else None,
        )
        for template, name, has_subject, held_out in rows
        if has_subject or name != "Paris"
    ]
    held_out_values_by_key = defaultdict(set)
    for question in TRAINING_KINDS["knows"].augment_questions(merge_questions([questions])):
        assert not (question.has_held_out_wording and not is_held_out(question))
        for compute_key in (compute_subject_key, compute_text_key):
            held_out_values_by_key[compute_key, compute_key(question)].add(is_held_out(question))
    assert all(len(values) == 1 for values in held_out_values_by_key.values())


def test_augment_questions_adds_paraphrases_in_each_style():
    questions = [Question(f"Who directed Film {index}?", ("x",), f"Film {index}") for index in range(400)]
    templates_by_style = defaultdict(set)
    for question in TRAINING_KINDS["knows"].augment_questions(questions)[400:]:
        if not question.is_unknowable:
            templates_by_style[question.style].add(question.text.lower().replace(question.subject.lower(), "_"))
    assert templates_by_style["lower_case"] == {"who directed _"}
    assert templates_by_style["search_box"] == {"_ director"}
    assert len(templates_by_style["reworded"]) == 4
