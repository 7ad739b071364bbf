"""The options and steps that training, evaluation and calibration share, from questions to a graded dataset."""

import errno
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from filelock import FileLock, Timeout

from foreknow.config import DType
from foreknow.datafiles.questions import Question
from foreknow.datafiles.tables.reader import normalize_column_name
from foreknow.distributed.workers import connect_to_cluster
from foreknow.errors import ForeknowError
from foreknow.models.checkpoint import Checkpoint
from foreknow_training.evaluation.controls import Strata, build_shortcut_strata, validate_shortcut_columns
from foreknow_training.evaluation.layer_sweep import TokenDatasets, extract_token_datasets
from foreknow_training.evaluation.predictions import Predictions
from foreknow_training.extraction.extractor import ACTIVATIONS_DIRECTORY_NAME, ActivationExtractor, ModelAnswers
from foreknow_training.grading import grades_csv
from foreknow_training.grading.grader import Grade, Grader, check_ungraded_fraction
from foreknow_training.grading.llm_judge import LLMJudge
from foreknow_training.kinds import TRAINING_KINDS
from foreknow_training.kinds.base import LabelingContext, TrainingKind
from foreknow_training.metrics.diagnostics import LayerMap
from foreknow_training.metrics.types import IndexArray
from foreknow_training.model_selection.familiarity import KnowledgeCutoff
from foreknow_training.model_selection.probe_dataset import ProbeDataset, TrainTestSplit
from foreknow_training.reporting.schema import RunSummary
from foreknow_training.workflows.data_sources import LoadedDataset

if TYPE_CHECKING:
    from foreknow.distributed.cluster import RayCluster

# The rows of grades.csv that each graded kind of a run adds, in order.
type GradedRows = list[tuple[Question, ModelAnswers | None, Grade]]

LAYER_MAP_TRAIN_ROWS_PER_TEST_ROW = 4
# A failed write to an open file reports one of these, and no file name.
_STORAGE_LIMIT_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options of every workflow.

    Field names are CLI option names, and are stored in a probe's `made_by.command`. `foreknow_training.cli` has the
    help text of each.
    """

    data: Sequence[str | Path] | None = None
    out: Path
    limit: int | None = None
    judge: str | None = None
    judge_model: str | None = None
    sample: int = 300
    cutoff: str | None = None
    gap_days: int = 90
    shortcut: Sequence[str] | None = None
    device: str = "auto"
    dtype: DType = "auto"
    trust_remote_code: bool = False
    workers: int | None = None
    worker_cores: int | None = None

    @cached_property
    def cluster(self) -> RayCluster | None:
        """The Ray cluster that runs the model, connected on first use; None if it runs in this process."""
        return connect_to_cluster(self.workers, self.worker_cores, self.device)

    def call_on_model_host[Result](self, function: Callable[[], Result]) -> Result:
        """Call a hardware-dependent `function` on a cluster worker, or in this process if there is no cluster."""
        return self.cluster.run_task(function) if self.cluster else function()

    @property
    def shortcut_columns(self) -> list[str]:
        """The normalized column names of `shortcut`."""
        return list(map(normalize_column_name, self.shortcut or ()))

    @property
    def extra_columns(self) -> list[str]:
        """The columns to load in addition to the standard ones."""
        return self.shortcut_columns if self.cutoff is None else [*self.shortcut_columns, "date"]

    def validate_questions(self, kind: TrainingKind, questions: Sequence[Question]) -> KnowledgeCutoff | None:
        """Validate `shortcut` and `cutoff` against `questions`, so that bad input fails before the model loads.

        Returns:
            The parsed cutoff, or None if `cutoff` is not set.
        """
        validate_shortcut_columns(questions, self.shortcut_columns)
        if self.cutoff is None:
            return None
        if not kind.supports_cutoff:
            supported_kinds = " or ".join(name for name, other in TRAINING_KINDS.items() if other.supports_cutoff)
            raise ForeknowError(f"--cutoff requires --kind {supported_kinds}, but the kind is {kind.name}", "cutoff")
        cutoff = KnowledgeCutoff.from_text(self.cutoff, self.gap_days)
        cutoff.partition_questions(questions)  # Raises if either side of the cutoff is empty.
        return cutoff

    def build_shortcut_strata(
        self, dataset: ProbeDataset, kind: TrainingKind, checkpoint: Checkpoint
    ) -> dict[str, Strata]:
        """Stratify `dataset` by each possible confounder: the built-in ones of `kind`, and the `shortcut` columns."""

        def count_tokens(text: str) -> int:
            return len(checkpoint.tokenizer.encode_answer(text))

        return build_shortcut_strata(dataset, kind.get_shortcut_variables(dataset, count_tokens), self.shortcut_columns)

    def create_judge(self) -> LLMJudge | None:
        """Create the LLM judge, or return None if `judge` is not set."""
        if self.judge_model and not self.judge:
            raise ForeknowError("--judge-model requires --judge URL", "judge")
        return LLMJudge(self.judge, self.judge_model, self.out) if self.judge else None


@contextmanager
def lock_output_directory(output_directory: Path) -> Iterator[None]:
    """Create and exclusively lock `output_directory`, because concurrent appends would corrupt its cache files.

    Raises:
        ForeknowError: Another run holds the lock, or a write to `output_directory` fails, including inside the `with`
            block. Any other `OSError` from the block propagates unchanged.
    """
    cache_directory = output_directory / ACTIVATIONS_DIRECTORY_NAME
    with ExitStack() as stack:
        try:
            cache_directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(cache_directory / "lock", blocking=False))
        except Timeout:
            raise ForeknowError(
                f"Output directory {output_directory} is locked by another run; wait or change --out"
            ) from None
        except OSError as error:
            raise ForeknowError(f"Can't write to {output_directory}: {error}") from error
        try:
            yield
        except OSError as error:
            if not _is_output_error(error, output_directory):
                raise
            raise ForeknowError(f"Can't write to {output_directory}: {error}") from error


def _is_output_error(error: OSError, output_directory: Path) -> bool:
    """Return whether `error` names a path in `output_directory`, or has no path and reports a storage limit."""
    if isinstance(error.filename, str | Path):
        return Path(error.filename).absolute().is_relative_to(output_directory.absolute())
    return error.errno in _STORAGE_LIMIT_ERRNOS


def create_labeling_context(
    extractor: ActivationExtractor,
    input_data: LoadedDataset,
    grader: Grader,
    output_directory: Path,
    graded_rows: GradedRows | None = None,
) -> LabelingContext:
    grade_questions = partial(
        build_graded_dataset,
        extractor,
        input_data=input_data,
        grader=grader,
        output_directory=output_directory,
        graded_rows=graded_rows,
    )
    return LabelingContext(extractor, grader.judge, output_directory, grade_questions)


def build_graded_dataset(
    extractor: ActivationExtractor,
    questions: Sequence[Question],
    input_data: LoadedDataset,
    grader: Grader,
    output_directory: Path,
    graded_rows: GradedRows | None = None,
) -> ProbeDataset:
    """Run the model on `questions`, grade its answers, apply the user's corrections, and write grades.csv.

    Args:
        graded_rows: The rows of the run's earlier kinds, which stay in grades.csv. This kind's are appended to it.
    """
    # Parse the corrections first, so that a malformed grades.csv fails before inference.
    saved_table = grades_csv.read_grades_table(output_directory)
    grades_csv.extract_corrections([*saved_table.records, *input_data.correction_records])
    extraction = extractor.extract_questions(questions)

    # Inference and judging take hours, during which the user may edit grades.csv. Regrade until it stops changing.
    applied_corrections = None
    while True:
        saved_table = grades_csv.read_grades_table(output_directory)
        records = [*saved_table.records, *input_data.correction_records]
        edited_records = list(grades_csv.restore_references(records, questions))
        corrections = grades_csv.extract_corrections(edited_records)
        if corrections == applied_corrections:
            break
        grades = grader.grade_answers(extraction, corrections)
        applied_corrections = corrections

    if any(extraction.answers):  # Otherwise every grade comes from the input file, and is corrected there.
        graded_rows = [] if graded_rows is None else graded_rows
        earlier_keys = {(question.text, answers is None) for question, answers, _ in graded_rows}
        rows = zip(extraction.questions, extraction.answers, grades, strict=True)
        graded_rows += [row for row in rows if (row[0].text, row[1] is None) not in earlier_keys]
        all_questions, all_answers, all_grades = zip(*graded_rows, strict=True)
        all_rows = replace(extraction, questions=all_questions, answers=all_answers)
        grades_csv.write_grades_table(output_directory, all_rows, all_grades, saved_table, edited_records)
    check_ungraded_fraction(grades)
    return ProbeDataset.from_grades(extraction, grades)


def run_auxiliary_inference(
    extractor: ActivationExtractor,
    dataset: ProbeDataset,
    split: TrainTestSplit | None,
    test_indices: IndexArray,
    sample_size: int,
    kind: TrainingKind,
) -> tuple[dict[str, Predictions], TokenDatasets]:
    """Run all remaining steps that need the model, so that the caller can unload it before fitting.

    Args:
        split: The split for the layer map; None skips the layer map.
        test_indices: The rows from which the prompted baselines are sampled.
        sample_size: The number of test rows for those baselines and for the layer map; 0 skips both.

    Returns:
        The predictions of the baselines that need no fitting, by name, and the layer map's datasets.
    """
    baselines = kind.compute_inference_baselines(extractor, dataset, dataset.sample_rows(test_indices, sample_size))
    if not split or not sample_size:
        return baselines, {}
    layer_map_indices = np.union1d(
        dataset.sample_rows(split[0], LAYER_MAP_TRAIN_ROWS_PER_TEST_ROW * sample_size),
        dataset.sample_rows(split[1], sample_size),
    )
    return baselines, extract_token_datasets(extractor, dataset, layer_map_indices, kind)


def build_run_summary(
    dataset: ProbeDataset, kind: TrainingKind, layer_map: LayerMap, evaluation_data_name: str | None = None
) -> RunSummary:
    """Count the input rows by label and the augmented rows by style. The label names are stored in report.json."""
    unanswerable_names = ["unknowable" if question.is_unknowable else "invented" for question in dataset.questions]
    label_names = np.where(dataset.answerable_mask, kind.get_label_names(dataset), unanswerable_names)
    label_names = np.where(dataset.excluded_mask, "set_aside", label_names)
    augmented_mask = dataset.styles != ""
    return RunSummary(
        label_counts=Counter(label_names[~augmented_mask].tolist()),
        augmentation_counts=Counter(dataset.styles[augmented_mask].tolist()),
        layer_map=layer_map,
        evaluation_data_name=evaluation_data_name,
    )
