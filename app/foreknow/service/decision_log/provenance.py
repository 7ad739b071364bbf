"""Detects answers that may come from the caller's messages instead of the model's parametric knowledge."""

from collections.abc import Iterable

from foreknow.protocol.schemas import Source
from foreknow.retrieval.evidence import extract_entity_terms
from foreknow.text.answer_terms import extract_answer_terms
from foreknow.text.passages import split_into_chunks


def is_answer_supplied(question: str, answer: str, texts: Iterable[str]) -> bool:
    """Return whether one of `texts` is relevant to `question` or contains `answer`. A persona prompt is neither.

    It is biased toward True. A false positive only excludes a row from calibration, while a false negative credits
    the probe for an answer that was in the prompt.
    """
    question_terms = extract_answer_terms(question).keywords
    answer_terms = extract_answer_terms(answer).keywords - question_terms
    # The prefix keeps a name at the start of the answer from being treated as sentence-initial capitalization.
    entity_terms = extract_entity_terms(f"as {answer}") & answer_terms
    chunks = (chunk for text in texts for chunk in split_into_chunks(Source(text=text)))
    for chunk in chunks:
        chunk_terms = extract_answer_terms(chunk.text).keywords
        shared_count = len(chunk_terms & question_terms)
        restates_question = 2 * shared_count > len(question_terms)
        # An answer without a name or number, such as "no", can come from a text that has none of its words.
        may_imply_answer = shared_count > 0 and (not entity_terms or not chunk_terms.isdisjoint(answer_terms))
        contains_answer = bool(answer_terms) and (entity_terms or answer_terms) <= chunk_terms
        if restates_question or may_imply_answer or contains_answer:
            return True
    return False
