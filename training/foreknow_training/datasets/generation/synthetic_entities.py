"""Generates a synthetic name for each real one, with the same word lengths and the spelling style of its category."""

import math
import random
import re
import string
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from foreknow.datafiles.questions import Question

_WORD_PATTERN = re.compile(r"[^\W\d_]+|\d+")
# A word in at least this many names, such as "River" or "John", is part of the category's pattern and is kept.
_COMMON_WORD_MIN_COUNT = 3
# A word of at most this many letters is kept if a longer one can change, because most strings so short are real words.
_SHORT_WORD_MAX_LENGTH = 3
_ATTEMPTS_PER_CONTEXT_LENGTH = 60
_MAX_CONTEXT_LENGTH = 2
_START_PADDING = "^" * _MAX_CONTEXT_LENGTH
# A word that shares this fraction of its length with a real word's prefix or suffix would look like a misspelling.
_MAX_AFFIX_OVERLAP = 0.6


def generate_synthetic_names(category_by_name: Mapping[str, str]) -> dict[str, str]:
    """Map each real name to a synthetic one. Names without a letter or digit are omitted."""
    real_words = {word.casefold() for name in category_by_name for word in _WORD_PATTERN.findall(name)}
    names_by_category = defaultdict(list)
    for name, category in category_by_name.items():
        names_by_category[category].append(name)
    synthetic_names = {}
    for names in map(sorted, names_by_category.values()):
        generator = _NameGenerator(names, real_words)
        for name in names:
            synthetic_name = generator.generate_name(name)
            if synthetic_name != name:
                synthetic_names[name] = synthetic_name
    return synthetic_names


def generate_synthetic_questions(questions: Iterable[Question]) -> list[Question]:
    """Copy each question that mentions its real subject, with a synthetic entity in place of that subject."""
    questions_with_subjects = [
        (question, question.subject)
        for question in questions
        if question.subject
        and not question.invented
        and _compile_mention_pattern(question.subject).search(question.text)
    ]
    synthetic_names = generate_synthetic_names(
        {subject: question.dataset_name for question, subject in questions_with_subjects}
    )
    return [
        replace(
            question,
            text=_compile_mention_pattern(subject).sub(synthetic_names[subject].replace("\\", r"\\"), question.text),
            subject=synthetic_names[subject],
            answers=(),
            correct=None,
            invented=True,
            is_unknowable=False,
        )
        for question, subject in questions_with_subjects
        if subject in synthetic_names
    ]


def _compile_mention_pattern(subject: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w){re.escape(subject)}(?!\w)")


def _get_affixes(word: str, length: int) -> tuple[str, str]:
    """Return the prefix and suffix of `length` letters, distinguished by a hyphen: "pre-" and "-fix"."""
    return f"{word[:length]}-", f"-{word[-length:]}"


class _NameGenerator:
    """A character n-gram model with backoff, fitted on the names of one category."""

    def __init__(self, names: Collection[str], excluded_words: Collection[str]) -> None:
        self._excluded_words = excluded_words
        self._name_count_by_word = Counter(
            word for name in names for word in dict.fromkeys(_WORD_PATTERN.findall(name.lower()))
        )
        # Each list keeps its duplicates, so that a uniform choice from it follows the observed frequencies.
        self._next_letters_by_context: dict[str, list[str]] = defaultdict(list)
        self._final_bigrams: set[str] = set()
        self._affixes: set[str] = set()
        for word in filter(str.isalpha, self._name_count_by_word):
            self._final_bigrams.add(word[-2:])
            for length in range(1, len(word) + 1):
                self._affixes.update(_get_affixes(word, length))
            padded_word = _START_PADDING + word
            for position, letter in enumerate(word, _MAX_CONTEXT_LENGTH):
                for context_length in range(_MAX_CONTEXT_LENGTH + 1):
                    self._next_letters_by_context[padded_word[position - context_length : position]].append(letter)

    def generate_name(self, name: str) -> str:
        """Replace the distinctive words of `name`. The seed is `name`, so the same input gives the same output."""
        rng = random.Random(name)
        words = _WORD_PATTERN.findall(name)
        # Prefer long words and numbers, then capitalized words, then rare words.
        words = [word for word in words if len(word) > _SHORT_WORD_MAX_LENGTH or word.isdigit()] or words
        words = [word for word in words if not word.islower()] or words
        rare_words = {word for word in words if self._name_count_by_word[word.lower()] < _COMMON_WORD_MIN_COUNT}
        replaced_words = rare_words or set(words[-1:])
        return _WORD_PATTERN.sub(
            lambda match: self._generate_word(match[0], rng) if match[0] in replaced_words else match[0], name
        )

    def _generate_word(self, word: str, rng: random.Random) -> str:
        """Generate a new word with the length and capitalization of `word`, or return `word` if none is found."""
        candidates = (
            candidate
            for candidate in self._sample_candidates(word, rng)
            if candidate.casefold() not in self._excluded_words
        )
        return "".join(
            letter.upper()[0] if original_letter.isupper() else letter
            for letter, original_letter in zip(next(candidates, word), word, strict=True)
        )

    def _sample_candidates(self, word: str, rng: random.Random) -> Iterator[str]:
        """Yield strings as long as `word` from ever shorter contexts, and finally uniformly random ones.

        The backoff is needed because a model that is fitted on few names can produce few new words.
        """
        if word.isalpha():
            for context_length in range(_MAX_CONTEXT_LENGTH, -1, -1):
                for _ in range(_ATTEMPTS_PER_CONTEXT_LENGTH):
                    candidate = self._sample_letters(len(word), context_length, rng)
                    affixes = _get_affixes(candidate, math.ceil(_MAX_AFFIX_OVERLAP * len(candidate)))
                    is_plausible = self._affixes.isdisjoint(affixes) and candidate[-2:] in self._final_bigrams
                    if is_plausible or context_length == 0:
                        yield candidate
        alphabet = string.ascii_lowercase if word.isalpha() else string.digits[1:]
        for _ in range(_ATTEMPTS_PER_CONTEXT_LENGTH):
            yield "".join(rng.choices(alphabet, k=len(word)))

    def _sample_letters(self, length: int, context_length: int, rng: random.Random) -> str:
        letters = _START_PADDING
        for _ in range(length):
            context = letters[len(letters) - context_length :]
            letters += rng.choice(self._next_letters_by_context.get(context) or self._next_letters_by_context[""])
        return letters.removeprefix(_START_PADDING)
