"""Builds the football study's questions from player_facts.jsonl and transfers.csv."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from foreknow.datafiles.questions import parse_text_cell, read_questions
from foreknow.datafiles.tables.reader import Record, TableReader
from foreknow.errors import DataError
from foreknow_training.datasets.generation.builders import ExampleRow, generate_questions
from foreknow_training.datasets.generation.dates import parse_date_column
from foreknow_training.datasets.generation.facts import Fact, FactTemplateSet
from foreknow_training.metrics.answer_matching import is_answer_correct

SHORTCUT_COLUMN = "leaves_current_club"
CURRENT_CLUB_TEMPLATE = "Which club does the footballer {} play for?"
# The relations that determine whether a player is familiar. "position" is omitted because it is easy to guess.
BASIC_RELATIONS = ("nationality", "birthplace", "birth_year")

_QUESTION_TEMPLATES = {
    "nationality": (
        "What country is the footballer {subject} from?",
        "Which country does the footballer {subject} come from?",
        "Name the home country of the footballer {subject}.",
        "The footballer {subject} is from which country?",
    ),
    "position": (
        "What position does the footballer {subject} play?",
        "In which position does the footballer {subject} play?",
        "Name the playing position of the footballer {subject}.",
        "The footballer {subject} plays in what position?",
    ),
    "birthplace": (
        "In what city was the footballer {subject} born?",
        "Which city is the birthplace of the footballer {subject}?",
        "Name the city where the footballer {subject} was born.",
        "The footballer {subject} was born in which city?",
    ),
    "birth_year": (
        "In what year was the footballer {subject} born?",
        "What is the year of birth of the footballer {subject}?",
        "Give the year when the footballer {subject} was born.",
        "The footballer {subject} was born in which year?",
    ),
    "transfer": (
        "Which club did {subject} join from {from_club}?",
        "Which club did {subject} move to after leaving {from_club}?",
        "Name the club that signed {subject} from {from_club}.",
        "{subject} left {from_club} for which club?",
    ),
}
# Maps the short names in transfers.csv to the names that a model generates. Questions use the first.
_CLUB_ALIASES = {
    "Man City": ("Manchester City",),
    "Man Utd": ("Manchester United", "Man United"),
    "PSG": ("Paris Saint-Germain",),
    "Wolves": ("Wolverhampton Wanderers", "Wolverhampton"),
    "Nott'm Forest": ("Nottingham Forest",),
    "Sheff Utd": ("Sheffield United",),
    "Atlético": ("Atlético Madrid",),
    "Athletic Club": ("Athletic Bilbao",),
    "Bayern Munich": ("Bayern Munich", "Bayern"),
    "Inter": ("Inter Milan", "Internazionale"),
    "Tottenham": ("Tottenham", "Spurs"),
    "Stade Rennais": ("Rennes",),
    "Stade Reims": ("Reims",),
    "Celta de Vigo": ("Celta Vigo", "Celta"),
    "1.FC Köln": ("Köln", "Cologne"),
    "FC Schalke 04": ("Schalke",),
    "Lyon": ("Lyon", "Olympique Lyonnais"),
}
_RESERVE_TEAM_PATTERN = re.compile(r"\b(?:[UY]\d\d|Yth|Youth?|II|B|Castilla)\b")
_CLUB_INITIALS_PATTERN = re.compile(r"^(?:(?!AC Milan)[A-Z]{2,3}|[A-Z]\.) | (?:[A-Z]{2,3}|[A-Z]\.)$")


def build_player_questions(data_directory: Path, player_count: int) -> list[ExampleRow]:
    """Build questions about the first `player_count` players of player_facts.jsonl, which is sorted by market value.

    Each player also has an invented counterpart, with one of the same questions.
    """
    questions = read_questions(data_directory / "player_facts.jsonl")
    players = set(islice(dict.fromkeys(question.subject for question in questions), player_count))
    facts = [
        Fact(question.subject, question.relation, question.answers, None, "players", {}, question.location)
        for question in questions
        if question.subject and question.relation and question.subject in players
    ]
    real_rows = []
    invented_rows_by_subject: dict[str, list[ExampleRow]] = {}
    for row in generate_questions(facts, _build_templates(), templates_per_fact=1):
        if "invented" in row:
            invented_rows_by_subject.setdefault(row["subject"], []).append(row)
        else:
            real_rows.append(row)
    # Rotate through the relations, so that each is equally frequent among the invented rows.
    return real_rows + [rows[index % len(rows)] for index, rows in enumerate(invented_rows_by_subject.values())]


def read_transfers(data_directory: Path) -> list[Fact]:
    """Read transfers.csv, skipping transfers from or to a youth or reserve team."""
    required_columns = ("from_club", "to_club", "date")
    records = TableReader(data_directory / "transfers.csv", "player", required_columns).read_records()
    for record in records:
        for column in required_columns:
            if column not in record.values:
                raise DataError(f"{record.location}: {column!r} is missing or empty")
    dates = parse_date_column([(record.location, parse_text_cell(record, "date")) for record in records])

    transfers = []
    for record, date in zip(records, dates, strict=True):
        player, from_club, to_club = (
            parse_text_cell(record, column) or "" for column in ("player", "from_club", "to_club")
        )
        if _RESERVE_TEAM_PATTERN.search(f"{from_club} {to_club}"):
            continue
        answers = _list_club_aliases(to_club)
        template_values = {"from_club": _list_club_aliases(from_club)[0]}
        transfers.append(Fact(player, "transfer", answers, date, "transfers", template_values, record.location))
    return transfers


def build_transfer_questions(transfers: Sequence[Fact], current_clubs: Mapping[str, str]) -> Iterator[ExampleRow]:
    """Yield questions about the transfers of the players in `current_clubs`, and about invented counterparts.

    Args:
        current_clubs: Each player's current club, according to the model. A real player's rows get the column
            `SHORTCUT_COLUMN`, which is true if the transfer is from that club.
    """
    selected_transfers = [transfer for transfer in transfers if transfer.subject in current_clubs]
    for row in generate_questions(selected_transfers, _build_templates(), templates_per_fact=1):
        current_club = current_clubs.get(row["subject"])
        if current_club is None:
            yield row
        else:
            yield row | {SHORTCUT_COLUMN: is_answer_correct(current_club, _list_club_aliases(row["from_club"]))}


def select_basic_facts(rows: Iterable[ExampleRow]) -> Collection[ExampleRow]:
    """Return the rows whose relation is in `BASIC_RELATIONS`."""
    return [row for row in rows if row["relation"] in BASIC_RELATIONS]


def _list_club_aliases(club: str) -> tuple[str, ...]:
    """Return the accepted names of `club`, starting with the one to use in questions."""
    full_names = next((names for short_name, names in _CLUB_ALIASES.items() if club in (short_name, names[0])), ())
    return tuple(dict.fromkeys((*full_names, _CLUB_INITIALS_PATTERN.sub("", club), club)))


def _build_templates() -> FactTemplateSet:
    return FactTemplateSet(
        [
            Record("the study's templates", {"relation": relation, "wording": template})
            for relation, templates in _QUESTION_TEMPLATES.items()
            for template in templates
        ]
    )
