"""The options of `foreknow train`, and what is derived from them before any inference."""

import shlex
from dataclasses import dataclass, fields, replace
from importlib.metadata import version
from typing import Any, Literal, Self

from foreknow.config import ProbeKind
from foreknow.datafiles.questions import Question
from foreknow.errors import ForeknowError, TooFewRowsError
from foreknow.loading import get_model_identity
from foreknow.models.checkpoint import Checkpoint
from foreknow_training.datasets.generation.paraphrases import hold_out_templates
from foreknow_training.estimators.fitted_estimator import ProbeConfig
from foreknow_training.extraction.extractor import DECODING_CONFIG
from foreknow_training.grading.grader import Grader
from foreknow_training.kinds import TRAINING_KINDS
from foreknow_training.kinds.base import TrainingKind
from foreknow_training.model_selection.probe_dataset import (
    MIN_ROWS_PER_CLASS,
)
from foreknow_training.workflows.common import (
    RunOptions,
)
from foreknow_training.workflows.data_sources import LoadedDataset, load_dataset

# Fields that `made_by.command` either formats separately or omits as specific to one machine.
_FIELDS_NOT_COPIED_TO_COMMAND = ("model", "data", "out", "device", "workers", "worker_cores")
# A kind that stores more features precedes those that reuse them, and the gating probe comes first.
_TRAINING_ORDER: tuple[ProbeKind, ...] = ("knows", "fact", "recognition", "scope")
# For each option that --kind all rejects, the cause.
_SINGLE_KIND_OPTIONS = {
    "data": "each kind needs different columns",
    "shortcut": "it names a column of --data",
    "cutoff": "it applies only to --kind fact",
    "label_by": "it applies only to --kind knows",
    "system": "the kinds have different prompts",
}


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(RunOptions):
    """The options of `foreknow train`."""

    model: str
    kind: ProbeKind = "knows"
    system: str | None = None
    recipe: Literal["network", "plain"] = "network"
    pca: int | None = None
    read_pass: int | None = None
    label_by: Literal["answers", "agreement"] = "answers"
    fit_on: Literal["all", "clear"] = "all"
    as_given: bool = False
    quick: bool = False

    def __post_init__(self) -> None:
        if self.quick and self.sample not in (0, RunOptions.sample):
            raise ForeknowError("--sample conflicts with --quick, which skips the baselines that it sizes", "sample")

    @property
    def sample_size(self) -> int:
        """The number of test rows for the prompted baselines and the layer map."""
        return 0 if self.quick else self.sample

    @property
    def generates_samples(self) -> bool:
        """Whether labels use sampled answers. They add half to the cost, which the default data spends on more rows."""
        return bool(self.data) or self.fit_on == "clear" or self.uses_agreement_labels

    @property
    def training_kind(self) -> TrainingKind:
        return TRAINING_KINDS[self.kind]

    @property
    def uses_agreement_labels(self) -> bool:
        """Whether labels come from agreement among the model's answers instead of from reference answers."""
        return self.label_by == "agreement"

    def expand_to_all_kinds(self) -> list[Self]:
        """Return the options of each kind for --kind all, in training order.

        Raises:
            ForeknowError: An option is set that has no meaning for several kinds.
        """
        for name, cause in _SINGLE_KIND_OPTIONS.items():
            if getattr(self, name) != getattr(TrainingOptions, name):
                raise ForeknowError(
                    f"--{name.replace('_', '-')} conflicts with --kind all, because {cause}. "
                    "Train that kind separately, with the same --out",
                    name,
                )
        kind_options = []
        for name in dict.fromkeys([*_TRAINING_ORDER, *TRAINING_KINDS]):
            options = replace(self, kind=name)
            if not (options.training_kind.requires_grading or options.training_kind.has_judged_labels):
                options = replace(options, judge=None, judge_model=None)
            kind_options.append(options)
        return kind_options


def load_questions(options: TrainingOptions) -> tuple[LoadedDataset, list[Question]]:
    """Validate the labeling options and load the data. Return it, and its questions after augmentation."""
    kind = options.training_kind
    if options.uses_agreement_labels and not kind.supports_agreement_labels:
        raise ForeknowError(f"--label-by agreement conflicts with --kind {kind.name}, which defines its own labels")
    if options.judge and (options.uses_agreement_labels or not (kind.requires_grading or kind.has_judged_labels)):
        other_option = "--label-by agreement" if kind.requires_grading else f"--kind {kind.name}"
        raise ForeknowError(f"--judge conflicts with {other_option}, which defines its own labels")

    grades_by_alias = kind.requires_grading and not options.judge and not options.uses_agreement_labels
    input_data = load_dataset(
        options.data, options.limit, kind.name, grades_by_alias, options.extra_columns, options.model, options.quick
    )
    questions = input_data.questions
    real_row_count = sum(not question.is_unanswerable for question in questions)
    missing_row_count = 2 * MIN_ROWS_PER_CLASS - real_row_count
    if missing_row_count > 0:
        positive_class, negative_class = kind.class_names
        raise TooFewRowsError(
            f"A probe needs {MIN_ROWS_PER_CLASS} {positive_class} and {MIN_ROWS_PER_CLASS} {negative_class} rows, "
            f"but the data has only {real_row_count}",
            f"Add at least {missing_row_count} more rows; most runs need several hundred",
        )
    if kind.holds_out_templates:
        questions = hold_out_templates(questions)
    return input_data, kind.augment_questions(questions, options.as_given, input_data.is_default)


def build_probe_config(options: TrainingOptions, checkpoint: Checkpoint) -> ProbeConfig:
    prompt = options.training_kind.prompt
    if options.system is not None:
        prompt = prompt.model_copy(update={"system": options.system})
    return replace(
        options.training_kind.create_probe_config(get_model_identity(checkpoint), prompt),
        measures="agreement" if options.uses_agreement_labels else "correctness",
        method=options.recipe,
        exclude_best_guesses=options.fit_on == "clear",
        pca_components=options.pca,
        loop=None if options.read_pass is None else options.read_pass - 1,
    )


def build_provenance(options: TrainingOptions, input_data: LoadedDataset, grader: Grader) -> dict[str, Any]:
    """Build the header's `made_by` field."""
    provenance: dict[str, Any] = {
        "command": _format_command(options, input_data),
        "version": version("foreknow"),
        "data": input_data.files,
    }
    if options.training_kind.requires_grading:
        has_samples = options.generates_samples and options.training_kind.uses_samples
        provenance |= {"decoding": DECODING_CONFIG | ({} if has_samples else {"samples": 0}), "grader": grader.name}
    elif grader.judge:
        provenance["grader"] = grader.name
    return provenance


def _format_command(options: TrainingOptions, input_data: LoadedDataset) -> str:
    """Format the equivalent command line, without parent directories or the judge's URL, which may contain a key."""
    command = ["foreknow", "train", "--model", options.model]
    for source_name in () if input_data.is_default else input_data.source_names:
        command += ["--data", source_name]
    for field in fields(options):
        value = getattr(options, field.name)
        if field.name in _FIELDS_NOT_COPIED_TO_COMMAND or value == field.default:
            continue
        flag = f"--{field.name.replace('_', '-')}"
        if field.name == "shortcut":
            for column in value:
                command += [flag, str(column)]
        elif value is True:
            command.append(flag)
        else:
            command += [flag, "URL" if field.name == "judge" else str(value)]
    return shlex.join([*command, "--out", options.out.resolve().name])
