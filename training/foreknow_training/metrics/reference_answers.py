"""Parses a reference answer into its equivalent forms: spellings, synonyms and shortened names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files

from countryinfo import CountryInfo

from foreknow.text.normalization import NormalizedText, is_number, normalize_text
from foreknow.text.numbers import MONTH_NUMBERS

type Tokens = tuple[str, ...]

_CACHE_SIZE = 4096  # All six answers to a question are graded against the same references.
_MONTH_PATTERN = f"(?P<month>{'|'.join(MONTH_NUMBERS)})"
_WRITTEN_DATES = [
    re.compile(rf"{day_and_month}(?: (?P<year>\d{{3,4}}))?")
    for day_and_month in (rf"(?P<day>\d\d?) (?:of )?{_MONTH_PATTERN}", rf"{_MONTH_PATTERN} (?P<day>\d\d?)")
]
_NUMERIC_DATE = re.compile(r"(\d{1,4})[-/.](\d{1,2})[-/.](\d{1,4})(?:[ T]00:00(?::00)?)?")
# Words that only state the category of a name: "Serbian language", "River Thames", "Sony Corporation".
_CATEGORY_PREFIXES = "river|lake|mount|county|co|(?:battle|sense|city|state|planet) of|planet|sir|king|queen|pope|fc"
_CATEGORY_SUFFIXES = (
    "language|film|movie|music|novel|(?:video )?game|church|river|ocean|sea|desert|mountains|islands?|isles|county"
    "|province|dynasty|inc|ltd|plc|corporation|corp|company|fc"
)
_CATEGORY = re.compile(rf"(?:({_CATEGORY_PREFIXES}) )?(.+?)(?: ({_CATEGORY_SUFFIXES}))?")
_ROMAN_NUMERALS = {
    "x" * tens + units: str(10 * tens + value)
    for tens in range(4)
    for value, units in enumerate(("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix"))
}
_AMERICAN_SPELLINGS = {"our": "or", "tre": "ter", "sulph": "sulf", "isation": "ization", "grey": "gray", "ie": "y"}
_BRITISH_SPELLING = re.compile(r"(?<=\w{3})our\b|tre\b|sulph|isation\b|\bgrey\b|(?<=\w{3})ie\b")
_QUALIFIED_NAME = re.compile(r"([^(),]+)(?:\([^()]+\)|, ?[A-Z][A-Za-z. ]+)")
_QUANTITY = re.compile(r"\W{0,2}[\d.,]+ ?(?:%|°[CF]?|[a-z]+(?: [a-z]+)?)?")
_PERSONAL_NAME = re.compile(
    r"(?:(?:[A-Z]\. ?|[^\W\da-z][^\W\dA-Z][\w'-]* )(?:(?:van|von|de|da|di) )?){1,3}[A-Z][\w'-]{2,}"
)
_NON_GIVEN_NAME = re.compile(
    r"north\w*|south\w*|east\w*|west\w*|central|new|old|great|little|upper|lower|red|white|black|blue|green|real|royal"
    r"|united|national|first|second|st|san|santa|los|las|fort|port|non|french|dutch"
    r"|\w{4,}(?:ing|ese|ish|ic|ican|ical|ive|ated)"
)
# Final words of place, event and institution names, which identify nothing alone: "City" is not "Mexico City".
_NON_SURNAME = re.compile(
    r"city|town|state|republic|empire|kingdom|island|river|lake|sea|ocean|bay|valley|mountain|park|street|square|bridge"
    r"|tower|castle|palace|cathedral|church|museum|airport|station|university|college|school|academy|institute|party"
    r"|company|group|club|united|team|league|cup|award|prize|records|press|war|revolution|treaty|act|day"
)
_MAX_PHRASE_TOKENS = 12  # Longer texts are matched by substring search only, which keeps grading linear in time.


@dataclass(frozen=True, slots=True)
class Reference:
    """A parsed reference answer."""

    tokens: Tokens
    spellings: tuple[Tokens, ...]  # `tokens`, and the other notations of a date
    list_items: tuple[Tokens, ...]  # the items of "A, B and C", which match in any order
    unqualified_tokens: Tokens | None  # "Portland" for "Portland, Oregon" or "Portland (city)"
    entity: str | None  # see `find_entity`
    starts_with_a: bool  # Normalization may have dropped the letter "A" as an article.
    is_quantity: bool
    is_personal_name: bool

    def is_equivalent(self, phrase: Tokens) -> bool:
        """Return whether the whole of `phrase` is a synonym, a variant or an abbreviation of this reference."""
        if not phrase or not self.tokens or max(len(phrase), len(self.tokens)) > _MAX_PHRASE_TOKENS:
            return False
        if self.entity and (entity := find_entity(phrase)):
            return entity == self.entity
        if self.is_quantity and phrase == self.tokens[:1]:
            return True
        if phrase == _build_acronym(self.tokens) or self.tokens == _build_acronym(phrase):
            return True
        phrase_name, phrase_categories = _split_category(phrase)
        name, categories = _split_category(self.tokens)
        return phrase_name == name and (phrase_categories <= categories or phrase_categories >= categories)

    def is_same_person(self, phrase: Tokens) -> bool:
        """Return whether `phrase` is this name's surname, or differs only by initials or omitted middle names."""
        name = self.tokens
        if not self.is_personal_name or phrase[-1:] != name[-1:] or find_entity(phrase):
            return False
        if phrase == name[-len(phrase) :]:
            return True
        is_aligned = len(phrase) == len(name) or min(len(phrase), len(name)) == 2
        return is_aligned and all(
            phrase_token in (name_token, name_token[0]) or phrase_token[0] == name_token
            for phrase_token, name_token in zip(phrase[:-1], name[:-1], strict=False)
        )


@lru_cache(_CACHE_SIZE)
def normalize_answer(text: str) -> NormalizedText:
    """Apply `normalize_text`, and drop ordinal suffixes: as answers to one question, "5th" and "5" are equal."""
    normalized = normalize_text(text)
    tokens = tuple(token.removesuffix("th") if is_number(token) else token for token in normalized.tokens)
    return normalized._replace(tokens=tokens)


@lru_cache(_CACHE_SIZE)
def parse_reference(text: str) -> Reference:
    text = text.strip()
    tokens = normalize_answer(text).tokens
    items = re.split(r",? (?:and|&) |, ", text) if "and" in tokens and len(tokens) <= _MAX_PHRASE_TOKENS else ()
    qualified_match = None if items else _QUALIFIED_NAME.fullmatch(text)
    entity = find_entity(tokens)
    return Reference(
        tokens=tokens,
        spellings=(tokens, *_generate_date_spellings(text, tokens)),
        list_items=tuple(normalize_answer(item).tokens for item in items),
        unqualified_tokens=(normalize_answer(qualified_match[1]).tokens or None) if qualified_match else None,
        entity=entity,
        starts_with_a=text[:2].lower() == "a ",
        is_quantity=bool(tokens and is_number(tokens[0]) and _QUANTITY.fullmatch(text)),
        is_personal_name=not entity and _is_personal_name(text, tokens),
    )


def find_entity(tokens: Tokens) -> str | None:
    """Return the canonical name of the country, or of the group in synonyms.txt, that `tokens` names in full."""
    return _load_entities().get(tokens)


@cache
def _load_entities() -> dict[Tokens, str]:
    """Map each normalized name of a country or a synonym group to its canonical name."""
    # ISO codes are excluded, because many are words: IN, NO, CAN, AND.
    groups = [
        [country["name"], *(name for name in country.get("altSpellings") or () if name not in country["ISO"].values())]
        for country in CountryInfo.all().values()
    ]
    lines = files("foreknow_training").joinpath("data/synonyms.txt").read_text(encoding="utf-8").splitlines()
    groups += [line.split(" | ") for line in lines if line and not line.startswith("#")]
    return {normalize_answer(name).tokens: group[0] for group in groups for name in group if name}


@lru_cache(_CACHE_SIZE)
def _split_category(tokens: Tokens) -> tuple[str, frozenset[str]]:
    """Return the name without spaces, plural, Roman numerals or British spelling, and its category words."""
    if len(tokens) > 1:
        tokens = (*tokens[:-1], _ROMAN_NUMERALS.get(tokens[-1], tokens[-1]))
    if not (match := _CATEGORY.fullmatch(" ".join(tokens))):
        return "", frozenset()
    name = re.sub(r"(?<=[a-z]{3})(?:(?<=[sxo])e|(?<=[cs]h)e|(?<!s))s$", "", match[2])
    name = _BRITISH_SPELLING.sub(lambda spelling: _AMERICAN_SPELLINGS[spelling[0]], name)
    return re.sub(r"(?<!\d) | (?![\d-])", "", name), frozenset(filter(None, (match[1], match[3])))


def _build_acronym(tokens: Tokens) -> Tokens | None:
    """Return the acronym of three or more words, as one token."""
    initials = [token[0] for token in tokens if token not in ("of", "and", "for")]
    return ("".join(initials),) if len(initials) >= 3 and all(map(str.isalpha, initials)) else None


def _is_personal_name(text: str, tokens: Tokens) -> bool:
    """Return whether `text` is two to four capitalized words or initials, but not a place name or a title.

    "West Virginia" and "Apollo XIII" are not personal names.
    """
    if not _PERSONAL_NAME.fullmatch(text) or text.startswith("The ") or tokens[-1] in _ROMAN_NUMERALS:
        return False
    if _NON_SURNAME.fullmatch(tokens[-1]):
        return False
    return not any(is_number(token) or _NON_GIVEN_NAME.fullmatch(token) for token in tokens[:-1])


def _generate_date_spellings(text: str, tokens: Tokens) -> Iterator[Tokens]:
    """Yield the other notations of `text` if it is a date: spreadsheets write dates in digits, and models in words.

    An ambiguous date such as 01/02/2024 yields both its day-first and its month-first interpretation.
    """
    dates: list[tuple[object, int, int]] = []  # year (empty if absent), month, day
    if numeric_match := _NUMERIC_DATE.fullmatch(text):
        first, second, third = map(int, numeric_match.groups())
        dates = [(first, second, third)] if first > 31 else [(third, second, first), (third, first, second)]
    else:
        for pattern in _WRITTEN_DATES:
            if match := pattern.fullmatch(" ".join(tokens)):
                dates = [(match["year"] or "", MONTH_NUMBERS[match["month"]], int(match["day"]))]
                break
    for year, month, day in dates:
        for name in (name for name, number in MONTH_NUMBERS.items() if number == month):
            spellings = [f"{name} {day} {year}", f"{day} {name} {year}", f"{day} of {name} {year}"]
            if year:
                spellings += [f"{year}-{month:02}-{day:02}", f"{month}/{day}/{year}", f"{day}/{month}/{year}"]
            yield from (normalize_answer(spelling).tokens for spelling in spellings)
