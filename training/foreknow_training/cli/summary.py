"""What the training commands print when they finish."""

import shlex
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from foreknow.config import DEFAULT_PROBE

if TYPE_CHECKING:
    from foreknow.probe.probe import Probe
    from foreknow_training.workflows.train import TrainingOutcome

_GATING_PROBE_FILE_NAME = f"{DEFAULT_PROBE}.safetensors"


def print_summary(
    probes: list[Probe], output_directory: Path, has_report: bool = False, has_probe_files: bool = True
) -> None:
    """Print each probe's description, the paths of the run's outputs, and the command that serves the probes."""
    from foreknow.cli.describe import format_probe

    print(*map(format_probe, probes), sep="\n\n", end="\n\n")
    _print_outputs(probes, output_directory, has_report, has_probe_files)


def print_training_summary(outcome: TrainingOutcome, output_directory: Path) -> None:
    """Print each kind's verdict or failure, and the run's outputs. The probes of a single kind are also described."""
    from foreknow.cli.describe import format_probe, format_verdicts

    probes = outcome.probes
    if len({probe.header.kind for probe in probes}) == 1 and not outcome.failures:
        print(*map(format_probe, probes), sep="\n\n")
    elif probes:
        print(format_verdicts(probes))
    for kind, message in outcome.failures.items():
        print(f"  {kind:<12} not written\n{textwrap.indent(message, ' ' * 26)}")
    for warning in outcome.warnings:
        print(warning)
    for dtype, consequence in ("int8", "without int8 weights"), ("fp32", "only with int8 weights, on a CPU"):
        if names := [probe.name for probe in probes if probe.header.int8 and not probe.supports_dtype(dtype)]:
            print(f"The int8 check failed for {', '.join(names)}, which can be served {consequence}")
    print()
    has_report = (output_directory / "report.html").exists()
    lacks_gating_probe = DEFAULT_PROBE in outcome.failures and not (output_directory / _GATING_PROBE_FILE_NAME).exists()
    _print_outputs(probes, output_directory, has_report, has_probe_files=not lacks_gating_probe)
    if lacks_gating_probe:
        print("To serve, first train a `knows` probe into the same directory")


def _print_outputs(probes: list[Probe], output_directory: Path, has_report: bool, has_probe_files: bool) -> None:
    from foreknow.probe.kinds.base import ProbeRole
    from foreknow_training.kinds import TRAINING_KINDS

    if has_report:
        print(f"Report: {output_directory / 'report.html'}")
    kinds = [TRAINING_KINDS[probe.header.kind] for probe in probes]
    review_names = {kind.review_file_name for kind in kinds if kind.requires_grading or kind.has_judged_labels}
    for name in sorted(review_names):
        if (output_directory / name).exists():
            print(f"Answers and grades: {output_directory / name}")
    if has_probe_files:
        command = f"foreknow serve --probe {shlex.quote(str(output_directory))}"
        auxiliary_roles = ProbeRole.AUXILIARY, ProbeRole.CHAT_ROUTING, ProbeRole.CLAIM_CHECK
        is_auxiliary = any(probe.serving_kind.role in auxiliary_roles for probe in probes)
        if is_auxiliary and not (output_directory / _GATING_PROBE_FILE_NAME).exists():
            command += " --probe knows"  # An auxiliary probe cannot be served without a gating probe.
        print(f"To serve: {command}")
