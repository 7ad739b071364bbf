"""Text normalization for `compute_subject_key` and `compute_text_key`. It is a stored format: never change it.

Any change moves subjects across the train/test split, and invalidates the row hashes of existing probes.
Answer grading uses `foreknow.text.normalization` instead.
"""

import re
import unicodedata

_ARTICLES = {"a", "an", "the"}
_NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
_DIGITS_BY_WORD = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}
_TRANSLITERATIONS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "æ": "ae", "œ": "oe", "\u0131": "i", "\u2212": "-"}
)
# Scripts without spaces: each character counts as a word.
_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_TOKEN_PATTERN = re.compile(
    rf"(?:(?<![^\s(])-)?\d+(?:\.\d+)?|[{_UNSPACED_SCRIPTS}]|[^\W\d_{_UNSPACED_SCRIPTS}]+(?:\+\+|#)?"
)


def normalize_for_split_v1(text: str) -> list[str]:
    """Tokenize `text` without case, accents, punctuation, operators or articles."""
    text = unicodedata.normalize("NFKD", text).casefold().translate(_TRANSLITERATIONS)
    text = "".join(character for character in text if not unicodedata.combining(character))
    text = re.sub(r"(?<=\d),(?=\d{3}\b)|(?<=\d)(?:st|nd|rd|th|\.0+)\b(?!\.\d)", "", text)
    text = re.sub(r"\b(?:[a-z]\.){2,}", lambda initials: initials[0].replace(".", "") + " ", text)
    tokens = [_DIGITS_BY_WORD.get(word, word) for word in _TOKEN_PATTERN.findall(text)]
    # A final "a" is a name ("vitamin A"), not an article.
    return [word for word in tokens[:-1] if word not in _ARTICLES] + tokens[-1:] or text.split()
