"""Reading the tables of `--kind claim`."""

import pytest

from foreknow.errors import DataError
from foreknow_training.claims.prompts import read_prompts
from foreknow_training.workflows.data_sources import load_dataset


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.csv", "name,year\nAcme,1999", "'subject'"),
        ("a.csv", "subject,relation,answers\n", "contains no subjects"),
        ("a.csv", "subject,relation,answers\nAcme,,1999", "line 2: 'relation' is missing or empty"),
        ("a.csv", "subject,relation\nAcme,founder", "line 2: 'Acme' needs a 'relation' with 'answers'"),
        ("a.csv", "question,has_claims\nWrite a poem,perhaps", "line 2: 'has_claims' must be true or false"),
        ("a.csv", "question,subject\nWhy?,Acme\n,Acme", "line 3.*'question'"),
        ("a.jsonl", '{"question": "Why?"}\n{"question"', "line 2: not valid JSON"),
    ],
)
def test_bad_table_is_reported_with_its_cause(tmp_path, file_name, content, message):
    (tmp_path / file_name).write_text(content)
    with pytest.raises(DataError, match=message):
        read_prompts(tmp_path / file_name)


def test_rows_of_a_subject_are_merged_into_its_prompts(tmp_path):
    path = tmp_path / "parts.csv"
    path.write_text("Subject,relation,answer,held_out,sales\nAcme,recall_year,2019,,5\nAcme,supplier,Norvik,yes,")
    prompt, *_ = read_prompts(path, ["sales"])
    assert prompt.facts == {"recall year": ("2019",), "supplier": ("Norvik",)}
    assert (prompt.entity_type, prompt.held_out, prompt.extra_columns) == ("parts", True, {"sales": "5"})


def test_limit_selects_a_prefix_that_covers_all_tables():
    sources = ["claim_facts", "claim_invented", "claim_requests", "passages"]
    questions = load_dataset(sources, 200, "claim", by_alias=False).questions
    assert load_dataset(sources, 50, "claim", by_alias=False).questions == questions[:50]
    assert {question.prompt.style for question in questions} >= {"description", "json", "passage", "request"}
    assert any(question.invented for question in questions)
