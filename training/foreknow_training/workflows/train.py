"""The training workflow, from question files to probe files and their report."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from foreknow.config import ProbeKind
from foreknow.errors import ForeknowError, ModelError
from foreknow.loading import open_checkpoint
from foreknow.models.checkpoint import Checkpoint
from foreknow.probe.probe import Probe
from foreknow_training.extraction.engines import LazyEngine
from foreknow_training.workflows.common import GradedRows, lock_output_directory
from foreknow_training.workflows.quantization_check import check_int8, create_comparison_engine, select_training_dtype
from foreknow_training.workflows.stages.kind_run import KindRun, TrainingResult
from foreknow_training.workflows.stages.options import TrainingOptions
from foreknow_training.workflows.stages.schedule import RunSchedule

__all__ = [
    "TrainingOptions",
    "TrainingOutcome",
    "TrainingResult",
    "train_kinds",
    "train_probes",
    "train_without_saving",
]

logger = logging.getLogger(__name__)


@dataclass
class TrainingOutcome:
    """What a run wrote.

    Attributes:
        failures: The cause for each kind whose probes were not written.
        warnings: The stages that were skipped or that failed after a kind's probes were written.
    """

    probes: list[Probe] = field(default_factory=list)
    failures: dict[ProbeKind, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def train_probes(options: TrainingOptions) -> list[Probe]:
    """Train the probes of `options.kind`, and write them and their report to `options.out`.

    Raises:
        AuditError: The audit failed. The report is written, but no probe is.
        TooFewRowsError: A class has too few rows or subjects.
    """
    return train_kinds([options]).probes


def train_kinds(kind_options: Sequence[TrainingOptions]) -> TrainingOutcome:
    """Train several kinds on one loaded model. `kind_options` share the model, its placement and the output directory.

    All probes are written before the costly baselines and the int8 check, which then update the files. If there is
    only one kind, its error is raised. Otherwise it is recorded, and the other kinds continue.
    """
    return _Pipeline(kind_options).run_stages()


def train_without_saving(options: TrainingOptions) -> TrainingResult:
    """Train like `train_probes`, but write the report and no probe files, and do not raise if the audit fails.

    The linear baseline selects among all layers, as in the published studies.
    """
    run = KindRun(options, stores_all_layers=True)
    with lock_output_directory(options.out):
        run.create_grader()
        checkpoint = open_checkpoint(options.model, options.trust_remote_code)
        with closing(LazyEngine(options.cluster, checkpoint, options.device, options.dtype)) as lazy_engine:
            run.label_rows(checkpoint, lazy_engine, [])
            run.fit_probes()
            if run.needs_costly_baselines:
                run.add_costly_baselines()
        result = run.evaluate_probes()
        result.report.write_files(options.out, run.probes)
    return result


class _Pipeline:
    def __init__(self, kind_options: Sequence[TrainingOptions]) -> None:
        self._kind_options = kind_options
        self._options = kind_options[0]
        self._outcome = TrainingOutcome()
        self._written_runs: list[KindRun] = []

    def run_stages(self) -> TrainingOutcome:
        options, runs = self._options, []
        for kind_options in self._kind_options:  # All downloads and data errors precede the loading of the model.
            with self._isolate_failure(kind_options.kind):
                runs.append(KindRun(kind_options))
        if not runs:
            return self._outcome
        with lock_output_directory(options.out):
            for run in runs:
                run.create_grader()
            checkpoint = open_checkpoint(options.model, options.trust_remote_code)
            dtype = select_training_dtype(checkpoint, options)
            with closing(LazyEngine(options.cluster, checkpoint, options.device, dtype)) as lazy_engine:
                self._schedule = RunSchedule(runs, lazy_engine)
                self._write_probes(runs, checkpoint, lazy_engine)
                self._add_costly_baselines()
            self._check_int8(checkpoint)
        self._outcome.probes = [probe for run in self._written_runs for probe in run.probes]
        return self._outcome

    def _write_probes(self, runs: Sequence[KindRun], checkpoint: Checkpoint, lazy_engine: LazyEngine) -> None:
        graded_rows: GradedRows = []
        for run in runs:
            with self._isolate_failure(run.kind.name):
                with self._schedule.track_step(run, "labeling"):
                    run.label_rows(checkpoint, lazy_engine, graded_rows)
                if run is runs[-1] and not run.options.sample_size:
                    lazy_engine.close()  # No later stage needs this model.
                with self._schedule.track_step(run, "fitting"):
                    run.fit_probes()
                    run.write_files()
                self._written_runs.append(run)
            if run not in self._written_runs:
                self._schedule.cancel_steps(run)
            elif not run.needs_costly_baselines:
                self._schedule.cancel_steps(run, "baselines")

    def _add_costly_baselines(self) -> None:
        for run in self._written_runs:
            if run.needs_costly_baselines:
                with self._isolate_failure(run.kind.name, "baselines"), self._schedule.track_step(run, "baselines"):
                    run.add_costly_baselines()
                    run.write_files()

    def _check_int8(self, checkpoint: Checkpoint) -> None:
        runs = [run for run in self._written_runs if not run.probes[0].header.int8]
        if not runs:
            return
        try:
            engine = create_comparison_engine(checkpoint, self._options, runs[0].dataset.dtype)
        except ModelError as error:
            self._outcome.warnings.append(f"Skipped the int8 check. {error}")
            logger.warning("%s", self._outcome.warnings[-1])
            return
        with closing(engine):
            for run in runs:
                with self._isolate_failure(run.kind.name, "int8 check"), self._schedule.track_step(run, "int8 check"):
                    run.add_int8_checks(check_int8(run.fit_result.fitted_probes, run.dataset, checkpoint, engine))
                    run.write_files()

    @contextmanager
    def _isolate_failure(self, kind_name: ProbeKind, later_stage: str | None = None) -> Iterator[None]:
        """Record an exception of the block as a failure of the kind, or as a warning if it is in `later_stage`."""
        try:
            yield
        except Exception as error:
            # An error of the output directory, or one of the model as a whole, would recur for every kind.
            is_model_error = isinstance(error, ModelError) and not later_stage and not self._written_runs
            if len(self._kind_options) == 1 or isinstance(error, OSError) or is_model_error:
                raise
            is_expected = isinstance(error, ForeknowError)
            message = str(error) if is_expected else f"{type(error).__name__}: {error}"
            logger.error("%s failed: %s", kind_name, message, exc_info=not is_expected)
            if later_stage:
                self._outcome.warnings.append(f"{kind_name}: the {later_stage} stage failed. {message}")
            else:
                self._outcome.failures[kind_name] = message
