"""The commands that produce or convert probes: train, evaluate, calibrate, import and export.

Function and parameter names are the command and option names. The parameters of `train`, `evaluate` and `calibrate`
are also passed by name to the workflow's options dataclass.
"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from foreknow.cli.options import DeviceOption, DTypeOption, TrustOption, WorkerCoresOption, WorkersOption
from foreknow.config import DEFAULT_MODEL, DEFAULT_PROBE, ProbeKind
from foreknow.errors import ForeknowError
from foreknow_training.cli.common import (
    GapDaysOption,
    JudgeModelOption,
    JudgeOption,
    OutputDirectoryOption,
    SampleOption,
    require_train_extra,
)
from foreknow_training.cli.summary import print_summary, print_training_summary

_DATA_HELP = "A file, a directory or a dataset name (see docs/reference/datasets.md); repeatable."
_KIND_HELP = (
    "all trains every kind on its default data. With --data: "
    "truth takes statements; scope, texts with an in_scope column; grounded, passages; claim, facts about subjects; "
    "chat-scope, requests with one_fact and unknown_subject columns."
)
DataOption = Annotated[list[str], Option(help=_DATA_HELP)]
LimitOption = Annotated[
    int | None,
    Option(
        min=1,
        help="Maximum number of questions, taken round-robin from the files, or proportionally from the default data.",
    ),
]
ProbesOption = Annotated[
    list[str] | None,
    Option(help="Probe file, directory, hf:// URI or bundled name; repeatable. Default: all bundled probes."),
]
ProbesModelOption = Annotated[str | None, Option(help="Hub model ID or directory. Default: the probe's model.")]
ProbesKindOption = Annotated[ProbeKind | None, Option(help="Kind to select if --probe has several. Default: knows.")]
CutoffOption = Annotated[
    str | None, Option(help="For --kind fact: contrast known facts before this date with missed facts after it.")
]
ShortcutOption = Annotated[
    list[str] | None, Option(help="A column to control for, because it might explain the AUROC; repeatable.")
]


def train(
    model: Annotated[str, Option(help="Hub model ID or directory.")],
    out: OutputDirectoryOption,
    data: Annotated[
        list[str] | None, Option(help=f"{_DATA_HELP} Default: a sample of built-in and public datasets.")
    ] = None,
    kind: Annotated[Literal[ProbeKind, "all"], Option(help=_KIND_HELP)] = "knows",
    quick: Annotated[
        bool,
        Option(
            "--quick",
            help="Skip the prompted baselines and the layer map; without --data, use a small built-in sample.",
        ),
    ] = False,
    limit: LimitOption = None,
    system: Annotated[str | None, Option(help="System prompt that replaces the default.")] = None,
    judge: JudgeOption = None,
    judge_model: JudgeModelOption = None,
    label_by: Annotated[
        Literal["answers", "agreement"], Option(help="agreement labels by self-consistency, without reference answers.")
    ] = "answers",
    recipe: Annotated[
        Literal["network", "plain"], Option(help="network is an MLP; plain, a logistic regression on one hidden state.")
    ] = "network",
    pca: Annotated[
        int | None, Option(min=1, help="Number of PCA components for the linear probe. Default: all.")
    ] = None,
    read_pass: Annotated[int | None, Option(min=1, help="Use only this pass of a looped model.")] = None,
    fit_on: Annotated[
        Literal["all", "clear"], Option(help="clear excludes the rows labeled best_guess from fitting.")
    ] = "all",
    as_given: Annotated[
        bool, Option("--as-given", help="Disable augmentation: no retyped or unknowable rows.")
    ] = False,
    cutoff: CutoffOption = None,
    gap_days: GapDaysOption = 90,
    shortcut: ShortcutOption = None,
    sample: SampleOption = 300,
    device: DeviceOption = "auto",
    dtype: DTypeOption = "auto",
    trust_remote_code: TrustOption = False,
    workers: WorkersOption = None,
    worker_cores: WorkerCoresOption = None,
) -> None:
    """Label questions, fit and audit probes, and write a report."""
    arguments = dict(locals())
    require_train_extra()
    from foreknow_training.workflows.train import TrainingOptions, train_kinds

    if kind == "all":
        del arguments["kind"]
        outcome = train_kinds(TrainingOptions(**arguments).expand_to_all_kinds())
    else:
        outcome = train_kinds([TrainingOptions(**arguments)])
    print_training_summary(outcome, out)
    if outcome.failures:
        raise ForeknowError(f"No probe was written for {', '.join(outcome.failures)}")


def evaluate(
    data: DataOption,
    out: OutputDirectoryOption,
    probe: ProbesOption = None,
    model: ProbesModelOption = None,
    kind: ProbesKindOption = None,
    limit: LimitOption = None,
    judge: JudgeOption = None,
    judge_model: JudgeModelOption = None,
    cutoff: CutoffOption = None,
    gap_days: GapDaysOption = 90,
    shortcut: ShortcutOption = None,
    sample: SampleOption = 300,
    device: DeviceOption = "auto",
    dtype: DTypeOption = "auto",
    trust_remote_code: TrustOption = False,
    workers: WorkersOption = None,
    worker_cores: WorkerCoresOption = None,
) -> None:
    """Evaluate existing probes on new data, and write a report."""
    arguments = dict(locals())
    require_train_extra()
    from foreknow_training.workflows.evaluate import EvaluationOptions, evaluate_probes

    print_summary(evaluate_probes(EvaluationOptions(**arguments)), out, has_report=True, has_probe_files=False)


def calibrate(
    data: DataOption,
    out: OutputDirectoryOption,
    probe: ProbesOption = None,
    model: ProbesModelOption = None,
    kind: ProbesKindOption = None,
    limit: LimitOption = None,
    judge: JudgeOption = None,
    judge_model: JudgeModelOption = None,
    device: DeviceOption = "auto",
    dtype: DTypeOption = "auto",
    trust_remote_code: TrustOption = False,
    workers: WorkersOption = None,
    worker_cores: WorkerCoresOption = None,
) -> None:
    """Refit only the calibration and the error bounds, on new data."""
    arguments = dict(locals())
    require_train_extra()
    from foreknow_training.workflows.evaluate import EvaluationOptions, calibrate_probes

    print_summary(calibrate_probes(EvaluationOptions(**arguments)), out)


def import_(
    file: Annotated[Path, Argument(help="A joblib file. Loading it executes code, so use only a trusted file.")],
    out: Annotated[Path, Option(help="Output directory for the probe.")],
    model: Annotated[str | None, Option(help="Hub model ID or directory. Omit it for an exported probe.")] = None,
    layer: Annotated[
        list[int] | None, Option(help="Layer index; 0 is the embeddings. Repeat it for concatenated hidden states.")
    ] = None,
    token: Annotated[
        Literal["prompt_end", "question_end", "question_mean"], Option(help="Token position of the hidden states.")
    ] = "prompt_end",
    system: Annotated[str, Option(help="System prompt that the pipeline was trained with.", show_default=False)] = "",
    positive: Annotated[str | None, Option(help="The class that means the model knows. Default: 1.")] = None,
    before_final_norm: Annotated[
        bool, Option("--before-final-norm", help="The last layer's hidden states were taken before the final norm.")
    ] = False,
    device: DeviceOption = "auto",
    dtype: DTypeOption = "auto",
    trust_remote_code: TrustOption = False,
) -> None:
    """Convert a scikit-learn pipeline to a probe."""
    require_train_extra()
    from foreknow.core.features import ActivationSite
    from foreknow.core.prompt import PromptConfig
    from foreknow.probe.file import PROBE_FILE_SUFFIX, save_probe
    from foreknow_training.workflows import sklearn_interop

    pipeline = sklearn_interop.load_pipeline(file)
    if probe := sklearn_interop.restore_exported_probe(pipeline):
        if model or layer or system or positive:
            raise ForeknowError(
                f"{file} is an exported probe and specifies its inputs; omit --model, --layer, --system and --positive"
            )
    elif model and layer:
        probe = sklearn_interop.create_probe_from_layers(
            sklearn_interop.extract_dense_layers(pipeline, positive),
            model_name=model,
            prompt=PromptConfig(system=system, examples=(), as_question=False),
            sites=[ActivationSite(token, layer_index) for layer_index in layer],
            before_final_norm=before_final_norm,
            device=device,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
        )
    else:
        raise ForeknowError(f"{file} does not specify its inputs; pass --model and --layer")
    if (out / (probe.name + PROBE_FILE_SUFFIX)).exists():
        raise ForeknowError(f"Output directory {out} already contains a probe named {probe.name!r}; change --out")
    save_probe(probe, out)
    print_summary([probe], out)


def export(
    probe: Annotated[str, Argument(help="A probe file, a directory or hf:// URI with `knows`, or a bundled name.")],
    out: Annotated[Path, Option(help="The joblib file to write.")],
    model: Annotated[str | None, Option(help="The model whose bundled probe to export.")] = None,
) -> None:
    """Convert a probe to a scikit-learn pipeline."""
    require_train_extra()
    from foreknow.probe.sources.loader import load_source_or_bundled_name
    from foreknow_training.workflows.sklearn_interop import export_probe

    candidates = load_source_or_bundled_name(probe, model or DEFAULT_MODEL)
    selected = next((candidate for candidate in candidates if candidate.name == DEFAULT_PROBE), candidates[0])
    export_probe(selected, out)
    print(f"Wrote {selected.name} to {out}. Its input is Gate.features(questions, probe={selected.name!r})")
