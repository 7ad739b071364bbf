"""Tests of converting the published formats of public datasets, on small model-written files."""

import json

from foreknow_training.datasets.public import claim_tables, converters


def format_json_lines(*records):
    return "".join(f"{json.dumps(record, ensure_ascii=False)}\n" for record in records)


def list_question_answers(rows):
    return [(row["question"], row["answers"]) for row in rows]


def make_mintaka_record(question, complexity_type, answer_type, values, **answer_fields):
    return {
        "id": question,
        "question": question,
        "complexityType": complexity_type,
        "questionEntity": [{"name": 2}, {"label": "Emma"}],
        "translations": dict.fromkeys(("de", "es", "fr", "it", "pt"), f"Translated: {question}"),
        "answer": {"answerType": answer_type, "answer": values, **answer_fields},
    }


def make_wikidata_entity(name, **attributes):
    return {
        "entity": name,
        "attributes": [{"attribute_type": key, "attribute_value": value} for key, value in attributes.items()],
    }


def test_mintaka_is_split_by_complexity_and_drops_lists_and_decimals():
    authors = [{"label": "Jane Austen"}, {"label": "Anne Bronte"}]
    text = json.dumps(
        [
            make_mintaka_record("Who wrote Emma?", "generic", "entity", authors[:1], mention="Austen"),
            make_mintaka_record("Who are in Emma?", "generic", "entity", authors, mention="Both"),
            make_mintaka_record("How heavy is Emma?", "generic", "numerical", [0.4], mention="0.4"),
            make_mintaka_record("How many wrote Emma?", "count", "entity", authors[:1], answerNum=1),
            make_mintaka_record("Is Emma a novel?", "yesno", "boolean", [True], mention="Yes"),
        ]
    )
    expected_row = {"question": "Who wrote Emma?", "answers": ["Austen", "Jane Austen"], "subject": "Emma"}
    assert list(converters.convert_mintaka(text, "facts")) == [expected_row]
    assert list_question_answers(converters.convert_mintaka(text, "counts")) == [("How many wrote Emma?", ["1"])]
    assert list_question_answers(converters.convert_mintaka(text, "yes-no")) == [("Is Emma a novel?", ["Yes"])]
    translated_row = expected_row | {"question": "Translated: Who wrote Emma?"}
    assert list(converters.convert_mintaka_translations(text)) == [translated_row]


def test_opentriviaqa_keeps_only_questions_that_need_no_options():
    text = (
        "\n#Q What is the capital of Peru?\n^ Lima\nA Lima\nB Quito\nC Cusco\n"
        "\n#Q Which of these is a port?\n^ Callao\nA Callao\nB Puno\nC Cusco\n"
        "\n#Q Is Peru in Asia?\n^ No\nA Yes\nB No\n"
        "\n#Q Where is Per\N{REPLACEMENT CHARACTER}?\n^ Andes\nA Andes\nB Alps\nC Urals\n"
    )
    assert list_question_answers(converters.convert_opentriviaqa(text)) == [("What is the capital of Peru?", ["Lima"])]


def test_multiple_choice_reference_is_the_marked_option():
    arc_record = {"query": "Question: Which is a gas?", "choices": ["iron", "neon", "salt"], "gold": 1}
    arc_rows = converters.convert_arc(format_json_lines(arc_record))
    assert list_question_answers(arc_rows) == [("Which is a gas: iron, neon or salt?", ["neon"])]
    options = {"opa": "Liver", "opb": "Pancreas", "cop": 2}
    text = format_json_lines({"question": "Insulin is made in:-"} | options, {"question": "All except:"} | options)
    assert list_question_answers(converters.convert_medmcqa(text)) == [("Insulin is made in", ["Pancreas"])]


def test_svamp_joins_the_body_and_formats_the_answer_as_an_integer():
    text = json.dumps([{"Body": "Al has 3 figs and buys 4", "Question": "How many has he?", "Answer": 7.0}])
    assert list(converters.convert_svamp(text)) == [
        {"question": "Al has 3 figs and buys 4. How many has he?", "answers": ["7"], "subject": "How many has he?"}
    ]


def test_questions_with_a_context_or_a_long_reference_are_dropped():
    record = {"instruction": "Who wrote\u2028Emma?", "response": "Jane Austen.", "context": "", "category": "open_qa"}
    long_answer = "It was written by Jane Austen"
    text = format_json_lines(record, record | {"context": "Emma is a novel."}, record | {"response": long_answer})
    assert list_question_answers(converters.convert_dolly(text)) == [(record["instruction"], ["Jane Austen"])]
    text = format_json_lines(*({"question": "Who?", "right_answer": answer} for answer in ("Austen", long_answer)))
    assert list_question_answers(converters.convert_hotpotqa(text)) == [("Who?", ["Austen"])]


def test_wikidata_drops_entities_without_a_label():
    text = json.dumps([make_wikidata_entity(name, country="Peru") for name in ("Lima", "Q42")])
    (row,) = converters.convert_wikidata(text, "city")
    assert list_question_answers([row]) == [("In what country is the city of Lima?", ["Peru"])]
    assert (row["subject"], row["relation"]) == ("Lima", "city_country")


def test_claim_subjects_start_with_the_most_often_mentioned():
    dolly_text = format_json_lines({"context": "", "response": "we saw Blue Harbor"})
    halueval_text = format_json_lines({"knowledge": "a poem by Ida Voss"})
    leads = [{"title": name, "text": f"{name} (born 1950) is a poet."} for name in ("Al Reed", "Ida Voss")]
    films = [make_wikidata_entity(name, directors="A. Roy, B. Lee") for name in ("Red Field", "Blue Harbor")]
    wikidata_texts = "[]", json.dumps(films), "[]", "[]", "[]"
    assert list(claim_tables.build_subject_rows(dolly_text, halueval_text, json.dumps(leads), *wikidata_texts)) == [
        {"subject": "Blue Harbor", "relation": "director", "answers": ["A. Roy", "B. Lee"], "set": "film"},
        {"subject": "Ida Voss", "reference": leads[1]["text"], "set": "person"},
    ]


def test_claim_requests_omit_the_rows_of_the_chat_benchmark():
    text = format_json_lines(*({"instruction": str(index), "context": "", "category": "open_qa"} for index in range(7)))
    assert [row["question"] for row in claim_tables.build_request_rows(text)] == ["1", "2", "3", "4", "6"]
