"""The `study` command."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from foreknow.cli.options import DeviceOption, DTypeOption, TrustOption
from foreknow.config import DEFAULT_MODEL
from foreknow_training.cli.common import (
    GapDaysOption,
    JudgeModelOption,
    JudgeOption,
    OutputDirectoryOption,
    SampleOption,
    require_train_extra,
)


def study(
    name: Annotated[Literal["football", "truth"], Argument()],
    data: Annotated[Path, Option(help="Directory with the study's files, or with football/ and statements/.")],
    out: OutputDirectoryOption,
    model: Annotated[str, Option(help="Hub model ID or directory.")] = DEFAULT_MODEL,
    players: Annotated[int, Option(min=1, help="football: number of players, most valuable first.")] = 500,
    cutoff: Annotated[str, Option(help="football: the model's knowledge cutoff date.")] = "2024-09",
    gap_days: GapDaysOption = 150,
    pairs: Annotated[int, Option(min=30, help="truth: number of minimal pairs.")] = 240,
    judge: JudgeOption = None,
    judge_model: JudgeModelOption = None,
    sample: SampleOption = 300,
    device: DeviceOption = "auto",
    dtype: DTypeOption = "auto",
    trust_remote_code: TrustOption = False,
) -> None:
    """Reproduce one of the two studies on a model, and compare the results with the published ones."""
    require_train_extra()
    from foreknow_training.studies.football import run_football_study
    from foreknow_training.studies.truth import run_truth_study
    from foreknow_training.workflows.train import TrainingOptions

    options = TrainingOptions(
        model=model,
        out=out,
        as_given=True,
        judge=judge,
        judge_model=judge_model,
        sample=sample,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
    )
    subdirectory = data / ("football" if name == "football" else "statements")
    data_directory = subdirectory if subdirectory.is_dir() else data
    if name == "football":
        run_football_study(data_directory, replace(options, cutoff=cutoff, gap_days=gap_days), players)
    else:
        run_truth_study(data_directory, options, pairs)
