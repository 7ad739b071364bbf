"""Loads the data of a run: the files, directories and datasets that `--data` names, or the kind's default samples."""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download

from foreknow.config import ProbeKind
from foreknow.datafiles.feedback_files import is_feedback_file
from foreknow.datafiles.questions import Question
from foreknow.datafiles.tables.damaged_logs import is_decision_log
from foreknow.datafiles.tables.reader import Record
from foreknow.errors import DataError
from foreknow_training.datasets.decision_logs.reader import LogReader, LogSample
from foreknow_training.datasets.default_samples import DEFAULT_LIMITS, DEFAULT_SAMPLES, QUICK_SAMPLES
from foreknow_training.datasets.generation.famous_facts import DATA_DIRECTORY, FAMOUS_FACTS_PATH
from foreknow_training.datasets.hub_datasets import HUB_DATASETS
from foreknow_training.datasets.public.catalog import CONVERTED_DATASETS
from foreknow_training.datasets.sampling import compute_row_hash, interleave_proportionally
from foreknow_training.extraction.extractor import ACTIVATIONS_DIRECTORY_NAME
from foreknow_training.grading.question_files import DataFile, FileContents
from foreknow_training.kinds import TRAINING_KINDS
from foreknow_training.metrics.answer_matching import filter_alias_gradable

_BUILT_IN_DATASETS = {
    "famous": FAMOUS_FACTS_PATH,
    "chat-scope": DATA_DIRECTORY / "chat_scope.jsonl",
    **{name: DATA_DIRECTORY / f"{name}.csv" for name in ("example", "claim_facts", "claim_invented")},
    **{
        name: DATA_DIRECTORY / f"{name}.jsonl"
        for name in (
            *("everyday", "casual", "quiz", "long_tail", "invented", "changing", "false_premises"),
            *("scope", "passages", "handbooks", "claim_requests"),
        )
    },
}
_DATASET_NAMES = {*_BUILT_IN_DATASETS, *CONVERTED_DATASETS, *HUB_DATASETS}
_DATA_FILE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")


class LoadedDataset(NamedTuple):
    """The merged content of all sources.

    Attributes:
        correction_records: The rows of any grades tables among the files.
        files: The name and SHA-256 of each file, and under "sources" the URL and SHA-256 of each public file that it
            was converted from. Directories are omitted, because this is stored in shareable probes.
        gating_probes: The probes that gated a decision log among the files, which therefore lacks labels for their
            low scores.
        is_default: Whether the questions are the kind's samples of `files`, which `--data` can't select.
        log_sample: How the rows of decision logs among the files were selected.
    """

    questions: list[Question]
    correction_records: list[Record]
    files: list[dict[str, Any]]
    gating_probes: frozenset[str] = frozenset()
    is_default: bool = False
    log_sample: LogSample = LogSample()

    @property
    def source_names(self) -> list[str]:
        return [file["file"] for file in self.files]

    @property
    def name(self) -> str:
        return "the default data" if self.is_default else ", ".join(self.source_names)


def load_dataset(
    sources: Sequence[str | Path] | None,
    limit: int | None = None,
    kind: ProbeKind = "knows",
    by_alias: bool = True,
    extra_columns: Collection[str] = (),
    model: str | None = None,
    quick: bool = False,
) -> LoadedDataset:
    """Download and read `sources`, and merge and deduplicate their questions.

    Args:
        sources: Paths and dataset names. None or empty selects the default samples of `kind`.
        limit: The maximum number of questions. They are taken round-robin from `sources`, and proportionally from
            the default samples.
        by_alias: Whether answers will be graded by alias matching, which requires short references.
        extra_columns: Further columns to keep in `Question.extra_columns`.
        model: The model to train for. A decision log's labels on the answers of other models are ignored.
        quick: Whether the default samples are the small ones that need no download. No effect with `sources`.

    Raises:
        DataError: A download failed, or a file is unreadable or malformed.
    """
    training_kind = TRAINING_KINDS[kind]
    samples = () if sources else (QUICK_SAMPLES if quick else DEFAULT_SAMPLES)[kind]
    sampled_names = list(dict.fromkeys(sample.dataset_name for sample in samples))
    file_contents: list[FileContents] = []
    files = []
    with TemporaryDirectory() as directory_name:
        paths = [entry for source in sources or () for entry in _resolve_source(str(source), Path(directory_name))]
        paths += [(name, _fetch_dataset(name, Path(directory_name))) for name in sampled_names]
        log_reader = LogReader((path for _, path in paths), by_alias)
        paths = [(name, path) for name, path in paths if not is_feedback_file(path)]
        if sources and not paths:
            raise DataError("--data names only feedback files, which have no questions; add the decision logs")
        for name, path in paths:
            file_contents.append(training_kind.read_file(DataFile(name, path, extra_columns, model, log_reader)))
            files.append(_describe_file(name, path))
    log_sample = log_reader.check_sample(has_questions=any(contents.questions for contents in file_contents))

    if samples:
        rows_by_name = {
            name: training_kind.merge_questions([contents.questions], None)
            for name, contents in zip(sampled_names, file_contents, strict=True)
        }
        question_lists = [sample.select_rows(rows_by_name[sample.dataset_name]) for sample in samples]
    else:
        # Published files are sorted by topic, and `limit` takes the first rows.
        question_lists = [
            sorted(contents.questions, key=compute_row_hash) if name in CONVERTED_DATASETS else contents.questions
            for (name, _), contents in zip(paths, file_contents, strict=True)
        ]
    if by_alias:
        question_lists = list(map(filter_alias_gradable, question_lists))
    if samples:
        question_lists = [interleave_proportionally(question_lists)]
        limit = min(filter(None, (limit, DEFAULT_LIMITS.get(kind))), default=None)
    return LoadedDataset(
        training_kind.merge_questions(question_lists, limit),
        [record for contents in file_contents for record in contents.correction_records],
        files,
        frozenset(probe for contents in file_contents for probe in contents.gating_probes),
        is_default=bool(samples),
        log_sample=log_sample,
    )


def _resolve_source(source: str, temporary_directory: Path) -> Iterator[tuple[str, Path]]:
    """Yield the display name and local path of each data file that `source` names."""
    path = Path(source).expanduser()
    if source in _DATASET_NAMES and not _is_local_data(path):
        yield source, _fetch_dataset(source, temporary_directory)
    elif path.is_dir():
        data_files = sorted(filter(_is_data_file, path.iterdir()))
        if not data_files:
            raise DataError(f"Directory {path} contains no data file ({', '.join(_DATA_FILE_SUFFIXES)})")
        yield from ((file.name, file) for file in data_files)
    elif path.name in _DATASET_NAMES:
        yield f"./{path.name}", path
    else:
        yield path.name, path


def _is_local_data(path: Path) -> bool:
    """Return whether `path` takes precedence over a dataset of the same name. A run's output directory does not."""
    if not path.is_dir():
        return path.is_file()
    is_output_directory = any((path / name).exists() for name in (ACTIVATIONS_DIRECTORY_NAME, "report.json"))
    return not is_output_directory and any(map(_is_data_file, path.iterdir()))


def _is_data_file(path: Path) -> bool:
    """Return whether to read `path` as part of its directory."""
    if path.name.startswith((".", "~$")):  # Excel's lock files start with "~$".
        return False
    if path.is_file() and not path.stat().st_size:  # such as a log that was just rotated
        return False
    return path.suffix.lower() in _DATA_FILE_SUFFIXES or is_decision_log(path)


def _fetch_dataset(name: str, temporary_directory: Path) -> Path:
    """Return the path of the dataset `name`. A converted dataset is written to `temporary_directory`."""
    if name in _BUILT_IN_DATASETS:
        return _BUILT_IN_DATASETS[name]
    if name in HUB_DATASETS:
        return _download_hub_dataset(name)
    path = temporary_directory / f"{name}.jsonl"
    path.write_bytes("".join(f"{json.dumps(row)}\n" for row in CONVERTED_DATASETS[name].load_rows()).encode())
    return path


def _describe_file(name: str, path: Path) -> dict[str, Any]:
    """Return the entry of `LoadedDataset.files`. Its URLs are the publishers', even if a mirror is set."""
    with path.open("rb") as file:
        description: dict[str, Any] = {"file": name, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
    if name in CONVERTED_DATASETS and (source_files := CONVERTED_DATASETS[name].source_files):
        description["sources"] = [{"url": source.get_url(), "sha256": source.sha256} for source in source_files]
    return description


def _download_hub_dataset(name: str) -> Path:
    repository, file_name = HUB_DATASETS[name]
    try:
        return Path(hf_hub_download(repository, file_name, repo_type="dataset"))
    except Exception as error:  # huggingface_hub's exceptions have no common base class.
        raise DataError(
            f"Can't download {name} from the Hugging Face Hub ({repository}): {str(error).splitlines()[0]}\n"
            "Pass a local file to --data, or use --data example, which needs no download"
        ) from error
