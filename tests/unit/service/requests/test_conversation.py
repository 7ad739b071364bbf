"""Tests of `Conversation`: question extraction, history, documents and passage relevance."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foreknow.core.messages import Message, Turn
from foreknow.protocol.schemas import Source
from foreknow.service.requests.conversation import Conversation, list_question_candidates, select_question


def build_conversation(*texts, system=None, question=None):
    """Parse `texts` as alternating user and assistant messages."""
    messages = [Message("system", system)] if system else []
    messages += [Message("assistant" if index % 2 else "user", text) for index, text in enumerate(texts)]
    return Conversation.from_messages(messages, question)


def list_candidates(*texts):
    """List the candidates of `texts`, which are consecutive user messages."""
    return list_question_candidates([Message("user", text) for text in texts])


@pytest.mark.parametrize(
    ("question", "title", "text", "expected"),
    [
        ("Where was Ann Lee born?", "Ann Lee Moss", "Ann Lee Moss was born in Hull.", False),
        ("Where was Ann Lee born?", "Ann Lee", "Ann Lee Moss was born in Hull.", True),
        ("Where was Ann Lee born?", "Ann Lee (singer)", "She was born in Hull.", True),
        ("What did Amy do on 2022/02/23?", None, "On April 16th, 2022, Amy swam.", False),
        ("What did Amy do on 2022/02/23?", None, "On the 23rd of February, Amy swam.", True),
        ("What did Amy do on 3/4/2022?", None, "On Apr. 3, Amy swam.", True),
        ("What did Amy do on 4 March?", None, "On 2022-03-04, Amy swam.", True),
        ("Who won the Tarn Cup in 2019?", "Tarn Cup 2018", "Hull won the Tarn Cup.", False),
        ("Who held the Tarn Cup in 2019?", None, "Hull held the Tarn Cup from 2015 to 2021.", True),
        ("Who won the Tarn Cup in 2019?", None, "Hull won the Tarn Cup.", True),
        ("Who won the Tarn Cup after 2019?", None, "Hull won the Tarn Cup in 2020.", True),
    ],
)
def test_passage_with_longer_name_or_conflicting_date_is_irrelevant(question, title, text, expected):
    passage = Source(title=title, text=text)
    assert Conversation(question).is_passage_relevant(passage, require_all_entities=False) == expected


@pytest.mark.parametrize(
    "template",
    [
        "{document}\n\n{question}",
        "{question}\n{document}",
        "{document} {question}",
        "{question} {document}",
        "{document}\n{question}\nThanks, Jo",
    ],
)
@pytest.mark.parametrize(
    "document", ["Refunds take nine days.", "Our shop is very old. " * 30 + "Refunds take nine days."]
)
def test_question_is_separated_from_inline_context(template, document):
    question = "How long do refunds take?"
    text = template.format(document=document, question=question)
    assert question in list_candidates(text)
    conversation = build_conversation(text, question=question)
    assert conversation.extracted_question == question
    assert [source.text.removesuffix("\n\nThanks, Jo") for source in conversation.documents] == [document]


@pytest.mark.parametrize(
    "template",
    [
        "{filler}\nQuestion: {question}\nContext: {filler}\nAnswer:",
        "<context>{filler}</context>\n<user_query>{question}</user_query>",
        '{{"id": 7, "input": {{"notes": ["{filler}"], "text": "{question}"}}}}',
    ],
)
def test_candidates_include_keyword_query_in_long_template(template):
    filler = " ".join(f"Rule {number} applies." for number in range(40))
    candidates = list_candidates(template.format(filler=filler, question="founding year of Tarn Mills"))
    assert "founding year of Tarn Mills" in candidates
    assert len(candidates) <= 8


def test_candidates_cover_every_user_message_after_the_last_reply():
    messages = [Message("user", "Who wrote Emma?"), Message("assistant", "Jane Austen.")]
    messages += [Message("user", "Who founded Tarn Mills?"), Message("user", "Thanks in advance!")]
    whole_text, *sentences = list_question_candidates(messages)
    assert sentences == ["Who founded Tarn Mills?", "Thanks in advance!"]
    assert Conversation.from_messages(messages).question == whole_text
    assert Conversation.from_messages(messages, sentences[0]).question == sentences[0]


@pytest.mark.parametrize(
    "text", ["Which header defines vector<int>?", "Who directed Mission: Impossible?", "<a></a>", "{}", "???"]
)
def test_single_sentence_is_the_only_candidate(text):
    assert list_candidates(text) == [text]


@pytest.mark.parametrize("text", ['{"text": "\\ud83d"}', '{"a":' * 5000 + "1" + "}" * 5000, '{"a": 1'])
def test_malformed_json_is_kept_as_text(text):
    assert build_conversation(text).question == text


def test_long_question_is_truncated_and_not_dropped():
    question = "Given " + "this and " * 100 + "that, who founded Tarn Mills?"
    assert list_candidates(question, "Thanks!") == [question[-600:], "Thanks!"]


@pytest.mark.parametrize(
    ("scores", "expected_index"),
    [
        ([0.99, 0.1, 0.7, 0.2], 2),
        ([0.9, 0.1, 0.3, 0.2], 0),
        ([0.9, 0.99, 0.98, 0.2], 2),
        ([0.9, 0.99, 0.6, 0.2], 1),
    ],
)
def test_select_question_prefers_last_confident_sentence(scores, expected_index):
    candidates = list_candidates("Is it open? Who runs Tarn Mills? Thanks!")
    assert select_question(candidates, scores) == candidates[expected_index]


@pytest.mark.parametrize(
    ("question", "expected"),
    [("Who founded it?", "I like Tarn Mills. Who founded it?"), ("Who wrote Emma?", "Who wrote Emma?")],
)
def test_preamble_is_kept_only_if_question_may_refer_to_it(question, expected):
    assert build_conversation(f"I like Tarn Mills. {question} Thanks!", question=question).question == expected


def test_assistant_messages_are_excluded_from_documents():
    conversation = build_conversation(
        "I am Jo. Who wrote Emma?", "Charles Dickens. He did.", "When was he born?", system="Be brief."
    )
    assert [document.text for document in conversation.documents] == ["Be brief.", "I am Jo."]
    assert conversation.history == (Turn("Who wrote Emma?", "Charles Dickens."),)
    assert build_conversation("Who wrote Emma?", "Jane Austen.", "Who directed Sint?").history == ()


def test_follow_up_inherits_entities_from_history():
    history = "Who directed Sint?", "Dick Maas."

    def is_relevant(question, title, text):
        conversation = build_conversation(*history, question)
        return conversation.is_passage_relevant(Source(title=title, text=text), require_all_entities=False)

    assert "Dick Maas" in build_conversation(*history, "Where was he born?").retrieval_query
    assert build_conversation(*history, "And Amsterdamned?").retrieval_query == "And Amsterdamned? Who directed ?"
    assert is_relevant("Where was he born?", "Dick Maas", "Born in Heemstede.")
    assert not is_relevant("Where was he born?", "Dick Bruna", "Born in Utrecht.")
    assert not is_relevant("What was the budget?", "Jaws", "The budget was $9m.")
    assert is_relevant("What is the refund window?", "Refunds", "30 days.")


@given(st.lists(st.text(max_size=60), min_size=1, max_size=5))
def test_any_conversation_yields_a_question(texts):
    padding = [""] if len(texts) % 2 == 0 else []  # The last message must be the user's.
    texts = [*texts[:-1], *padding, texts[-1] + "a"]
    for candidate in list_candidates(texts[-1]):
        conversation = build_conversation(*texts, question=candidate)
        assert conversation.question.strip()
        assert conversation.extracted_question in conversation.question
        assert conversation.retrieval_query
