"""The data that each probe kind is trained on without --data: its default samples, and those of --quick."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from foreknow.config import ProbeKind
from foreknow.datafiles.questions import Question
from foreknow_training.datasets.public.catalog import CONVERTED_DATASETS
from foreknow_training.datasets.sampling import Sample, compute_fact_hash, compute_subject_hash

# (training rows, test rows). A set without training rows is reserved for measuring transfer to new kinds of question.
KNOWS_ROW_COUNTS = {
    "mintaka-facts": (250, 0),
    "mintaka-multihop": (150, 0),
    "mintaka-yes-no": (100, 0),
    "mintaka-counts": (80, 0),
    "mintaka-languages": (100, 100),
    "arc": (80, 0),
    "medmcqa": (80, 0),
    "svamp": (60, 60),
    "dolly": (200, 0),
    "wikidata-media": (240, 0),
    "famous": (250, 0),
    "everyday": (300, 150),
    "invented": (80, 30),
    "casual": (350, 0),
    "quiz": (300, 0),
    "long_tail": (350, 0),
    "changing": (80, 30),
    "false_premises": (80, 30),
    "wikidata-books-cities": (0, 400),
    "hotpotqa": (0, 400),
    "opentriviaqa": (0, 400),
}
# `everyday` is the only easy set among many hard ones. At equal weight, the probe abstains on too many easy questions.
KNOWS_SET_WEIGHTS: Mapping[str, float] = {"everyday": 3}
# A single train/test split needs 100 subjects of each class on both sides: for a small model the correct answers come
# from `everyday`, and for a large one the incorrect answers come from `long_tail` and `quiz`.
QUICK_KNOWS_ROW_COUNTS = {
    "famous": (60, 0),
    "everyday": (170, 140),
    "invented": (50, 20),
    "casual": (130, 50),
    "quiz": (130, 90),
    "long_tail": (190, 140),
    "changing": (50, 20),
    "false_premises": (50, 20),
}
# The maximum number of rows, for a kind whose samples are whole datasets.
DEFAULT_LIMITS: Mapping[ProbeKind, int] = {"claim": 1200}


def _is_real(question: Question) -> bool:
    return not question.invented


def _is_labelable_description(question: Question) -> bool:
    """Return whether a claim prompt asks for prose about a type of entity whose spans the rules often label."""
    return question.style == "description" and question.dataset_name not in ("event", "mountain", "river", "software")


def _create_label_filter(column: str) -> Callable[[Question], bool]:
    return lambda question: question.extra_columns.get(column) == "true"


def _list_knows_samples(row_counts: Mapping[str, tuple[int, int]]) -> list[Sample]:
    return [
        Sample(name, counts, row_filter=_is_real if name == "famous" else None, set_name=name)
        for name, counts in row_counts.items()
    ]


def _list_whole_datasets(*names: str) -> list[Sample]:
    return list(map(Sample, names))


_PUBLIC_TRAINING_SAMPLES = _list_knows_samples(
    {name: counts for name, counts in KNOWS_ROW_COUNTS.items() if name in CONVERTED_DATASETS and counts[0]}
)
DEFAULT_SAMPLES: Mapping[ProbeKind, Sequence[Sample]] = {
    "knows": _list_knows_samples(KNOWS_ROW_COUNTS),
    "recognition": _list_whole_datasets("famous", "everyday", "invented"),
    "fact": _list_whole_datasets("famous"),
    "truth": _list_whole_datasets("famous"),
    "scope": [*_list_whole_datasets("scope", "everyday", "invented"), *_PUBLIC_TRAINING_SAMPLES],
    "grounded": _list_whole_datasets("passages", "handbooks"),
    "claim": _list_whole_datasets(
        "claim_subjects", "claim_dolly", "claim_passages", "claim_facts", "claim_invented", "claim_requests"
    ),
    "chat-scope": _list_whole_datasets("chat-scope", "dolly-chat"),
}

_QUICK_REAL_SUBJECTS = Sample("famous", (56, 24), compute_subject_hash, _is_real)
_QUICK_FAMOUS_SAMPLES = [
    _QUICK_REAL_SUBJECTS,
    replace(_QUICK_REAL_SUBJECTS, counts=(32, 14), row_filter=lambda question: question.invented),
]
QUICK_SAMPLES: Mapping[ProbeKind, Sequence[Sample]] = {
    "knows": _list_knows_samples(QUICK_KNOWS_ROW_COUNTS),
    "recognition": [*_QUICK_FAMOUS_SAMPLES, Sample("everyday", (50, 20)), Sample("invented", (50, 20))],
    "fact": _QUICK_FAMOUS_SAMPLES,
    "truth": [Sample("famous", (130, 55), compute_fact_hash, _is_real)],
    "scope": [Sample("scope", (260, 110)), Sample("everyday", (40, 15)), Sample("invented", (18, 7))],
    "grounded": [
        Sample("handbooks", (17, 7), compute_subject_hash),
        Sample("passages", (12, 5), compute_subject_hash),
    ],
    # In input order, which is also the order in which `DEFAULT_LIMITS` selects prompts.
    "claim": [
        # Per generated token, these two styles yield the most spans that the rules can label.
        Sample("claim_facts", (30, 13), None, lambda question: question.style == "json"),
        Sample("claim_facts", (28, 12), None, lambda question: question.style == "short"),
        Sample("claim_facts", (28, 12), None, _is_labelable_description),
        Sample("claim_invented", (10, 4), None),
        Sample("claim_requests", (7, 3), None),
        Sample("claim_passages", (4, 2), None),
    ],
    "chat-scope": [
        Sample("chat-scope", (240, 100)),
        *(Sample("chat-scope", (42, 18), row_filter=_create_label_filter(name)) for name in ("fiction", "small_talk")),
    ],
}
