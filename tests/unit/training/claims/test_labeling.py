"""The precedence of label sources, the judge, and corrections in claims.csv."""

import csv
import json

import pytest

from foreknow.errors import DataError, ForeknowError
from foreknow_training.claims.labeling import label_spans
from foreknow_training.claims.labels.span_label import SpanLabel
from foreknow_training.claims.labels.stored import MODEL_LABELS_FILE_NAME, LabelStore
from foreknow_training.grading.llm_judge import LLMJudge
from tests.support.mock_servers import build_chat_handler, run_mock_server
from tests.unit.training.claims.test_rules import PERSON, make_reply

# By rule, its spans are true, false and unknown.
REPLY = make_reply("=She was born in 1815, died in 1850, and married in 1835.", **PERSON)


def get_label_codes(output_directory, judge=None, replies=(REPLY,)):
    return "".join(label_spans(replies, judge, output_directory).values())


def read_rows(output_directory):
    with (output_directory / "claims.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def edit_row(output_directory, row_index, **cells):
    rows = read_rows(output_directory)
    rows[row_index] |= cells
    with (output_directory / "claims.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[row_index]))
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture
def judge_server(monkeypatch):
    """A judge that passes the startup check, and then replies with `server.verdict_text`."""

    def handle_call(call):
        case = json.loads(call.body["messages"][-1]["content"])
        if "reply" in case:
            server.cases.append(case)
            return build_chat_handler(server.verdict_text)(call)
        return build_chat_handler("yes" if "Rome" in case["given"] else "no")(call)

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with run_mock_server(handle_call) as server:
        server.cases = []
        yield server


def test_model_labels_override_rules_unless_unknown_or_for_another_reply(tmp_path):
    LabelStore(tmp_path / MODEL_LABELS_FILE_NAME).add_labels(REPLY, list(map(SpanLabel, "UNT")))
    assert get_label_codes(tmp_path) == "TNT"
    assert [row["labeled_by"] for row in read_rows(tmp_path)] == ["rule", "model", "model"]
    assert get_label_codes(tmp_path, replies=[make_reply(REPLY.text.replace("35", "36"), **PERSON)]) == "TFU"


def test_judge_labels_spans_and_is_asked_again_only_if_the_facts_change(judge_server, tmp_path):
    judge_server.verdict_text = '```json\n{"1": "U", "2": "T", "3": "F"}\n```'
    judge = LLMJudge(judge_server.url, "big", tmp_path)
    assert get_label_codes(tmp_path, judge) == get_label_codes(tmp_path, judge) == "TTF"
    (case,) = judge_server.cases
    assert "died in «2:1850»" in case["reply"]
    assert case["known"]["facts"]["birthplace"] == ["London"]
    get_label_codes(tmp_path, judge, [make_reply(REPLY.text, facts={"birthplace": ("Bath",)})])
    assert len(judge_server.cases) == 2


def test_incomplete_judge_reply_fails_the_run_and_is_not_cached(judge_server, tmp_path):
    judge_server.verdict_text = '{"1": "T"}'
    judge = LLMJudge(judge_server.url, "big", tmp_path)
    with pytest.raises(ForeknowError, match="no labels for 1 of 1 replies"):
        get_label_codes(tmp_path, judge)
    judge_server.verdict_text = '{"1": "F", "2": "F", "3": "N"}'
    assert get_label_codes(tmp_path, judge) == "FFN"


def test_corrections_and_notes_survive_runs_without_their_span(tmp_path):
    assert get_label_codes(tmp_path) == "TFU"
    assert read_rows(tmp_path)[0]["sentence"].startswith("'=She")
    edit_row(tmp_path, 1, label="TRUE", sentence="my wording")
    edit_row(tmp_path, 2, label="Not a claim", **{"My Notes": "=check"})
    get_label_codes(tmp_path, replies=[make_reply("He met Ada.")])
    assert get_label_codes(tmp_path) == get_label_codes(tmp_path) == "TTN"
    rows = read_rows(tmp_path)
    assert (rows[1]["sentence"], rows[2]["My Notes"]) == ("my wording", "'=check")
    edit_row(tmp_path, 1, label="")
    assert get_label_codes(tmp_path) == "TFN"


def test_correction_outlasts_a_change_of_the_automatic_label(tmp_path):
    get_label_codes(tmp_path)
    edit_row(tmp_path, 2, label="true")
    for codes in ("UUT", "UUF"):
        LabelStore(tmp_path / MODEL_LABELS_FILE_NAME).add_labels(REPLY, list(map(SpanLabel, codes)))
        assert get_label_codes(tmp_path) == "TFT"


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"label": "maybe"}, "line 3: 'label' must be one of true, false, not a claim, unknown, not 'maybe'"),
        ({"span_key": "1E+15"}, "line 3: 'span_key' is malformed"),
    ],
)
def test_malformed_row_is_reported_and_the_file_is_unchanged(tmp_path, cells, message):
    get_label_codes(tmp_path)
    edit_row(tmp_path, 1, **cells)
    content = (tmp_path / "claims.csv").read_bytes()
    with pytest.raises(DataError, match=message):
        get_label_codes(tmp_path)
    assert (tmp_path / "claims.csv").read_bytes() == content
