"""Measures indexing, updating and searching a local corpus, with SQLite's FTS5 as the search baseline.

python -m benchmarks.speed.corpus time DATA MANUAL.pdf [--save]
python -m benchmarks.speed.corpus memory DATA --layout {jsonl,csv,parquet,files} [--save]
"""

import json
import random
import re
import sqlite3
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Annotated, Literal
from unittest.mock import patch

import polars
import pypdfium2
import typer

from benchmarks.harness.results import RunResults, SaveOption, report_results, to_measurement
from benchmarks.harness.timing import measure_seconds
from benchmarks.workloads.retrieval import load_real_dataset
from foreknow.protocol.schemas import Source
from foreknow.retrieval.corpus import CorpusRetriever
from foreknow.text.passages import split_sentences
from foreknow.text.words import STOP_WORDS

type Layout = Literal["jsonl", "csv", "parquet", "files"]

_PASSAGE_COUNTS = (5_000, 50_000)
_PDF_PAGE_COUNTS = (100, 1_000)
_PASSAGES_PER_FILE = 10
_QUESTION_COUNT = 300
_LAYOUT_LABELS = {
    "jsonl": "One JSON Lines table",
    "csv": "One CSV table",
    "parquet": "One Parquet table",
    "files": f"Markdown files of {_PASSAGES_PER_FILE} passages",
}
_FTS5_QUERY = "select text from passages where passages match ? order by rank limit 3"
# Runs in a new process, so that the peak excludes this module's imports and the generation of the corpus.
_MEMORY_SCRIPT = """
import json, pathlib, re, sys
from foreknow.retrieval.corpus import CorpusRetriever

def read_peak_rss_mb():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024 / 1e6

retriever = CorpusRetriever(pathlib.Path(sys.argv[1]))
indexing_mb = read_peak_rss_mb()
for question in json.load(sys.stdin):
    retriever.search_sync(question, 16)
print(json.dumps([len(retriever), indexing_mb, read_peak_rss_mb()]))
retriever.close()
"""

app = typer.Typer(add_completion=False)


def generate_passages(data_directory: Path, passage_count: int) -> Iterator[Source]:
    """Yield passages of five real sentences under a real title, so that term frequencies match real text."""
    rng = random.Random(0)
    real_passages = load_real_dataset(data_directory).passages
    sentences = [
        " ".join(sentence.split())[:200] for passage in real_passages for sentence in split_sentences(passage.text)
    ]
    for _ in range(passage_count):
        yield Source(title=rng.choice(real_passages).title, text=" ".join(rng.choices(sentences, k=5)))


def sample_questions(data_directory: Path) -> list[str]:
    questions = load_real_dataset(data_directory).questions
    return [question.text for question in random.Random(0).sample(questions, _QUESTION_COUNT)]


@contextmanager
def create_corpus_directory() -> Iterator[Path]:
    """Yield an empty directory. The index cache of this process and of its subprocesses is temporary too."""
    with tempfile.TemporaryDirectory() as directory:
        cache_directory = f"{directory}/cache"
        with (
            patch.dict("os.environ", HF_ASSETS_CACHE=cache_directory),
            patch("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", cache_directory),
        ):
            Path(directory, "corpus").mkdir()
            yield Path(directory, "corpus")


def write_corpus(passages: Iterable[Source], layout: Layout, directory: Path) -> Path:
    """Write `passages` into `directory`, and return the path to index."""
    if layout == "files":
        for index, sections in enumerate(batched(passages, _PASSAGES_PER_FILE, strict=False)):
            text = "".join(f"# {section.title}\n\n{section.text}\n\n" for section in sections)
            (directory / f"document_{index:06}.md").write_text(text, encoding="utf-8")
        return directory
    path = directory / f"corpus.{layout}"
    frame = polars.DataFrame({"title": passage.title, "text": passage.text} for passage in passages)
    if layout == "parquet":
        frame.write_parquet(path, row_group_size=2**20)  # as pandas does; smaller row groups need less memory
    else:
        (frame.write_csv if layout == "csv" else frame.write_ndjson)(path)
    return path


def measure_startup_seconds(corpus_path: Path) -> float:
    return measure_seconds(lambda: CorpusRetriever(corpus_path).close())


def measure_indexing(corpus_directory: Path, run_results: RunResults, table_id: str, column: str) -> None:
    """Record the time of a full build, and that of a start after no change and after a change to one file."""
    build_seconds = measure_startup_seconds(corpus_directory)
    reopening_seconds = measure_startup_seconds(corpus_directory)
    with min(corpus_directory.iterdir()).open("ab") as file:  # The first shard is a full one, if any is.
        file.write(b"\n")
    update_seconds = measure_startup_seconds(corpus_directory)
    run_results.add_cell(table_id, "Full build", to_measurement(build_seconds, " s"), column)
    for label, seconds in (("One file changed", update_seconds), ("No file changed", reopening_seconds)):
        run_results.add_cell(table_id, label, to_measurement(seconds, " s", build_seconds), column)


def measure_search_latency(search: Callable[[str], object], questions: Sequence[str]) -> tuple[float, float]:
    """Return the median and the 99th percentile of the latency of `search`, in milliseconds."""
    latencies = [1000 * measure_seconds(partial(search, question)) for question in questions]
    return statistics.median(latencies), statistics.quantiles(latencies, n=100)[-1]


def search_fts5(database: sqlite3.Connection, question: str) -> object:
    terms = [f'"{word}"' for word in re.findall(r"\w+", question.lower()) if word not in STOP_WORDS]
    return database.execute(_FTS5_QUERY, [" OR ".join(terms) or "a"]).fetchall()


def benchmark_markdown(passages: Sequence[Source], questions: Sequence[str], run_results: RunResults) -> None:
    """Measure indexing and searching `passages` as Markdown files."""
    column = f"{len(passages):,} passages"
    with create_corpus_directory() as directory:
        measure_indexing(write_corpus(passages, "files", directory), run_results, "corpus", column)
        with closing(CorpusRetriever(directory)) as retriever:
            median_ms, p99_ms = measure_search_latency(lambda question: retriever.search_sync(question, 3), questions)
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("create virtual table passages using fts5(title, text, tokenize=porter)")
        database.executemany("insert into passages values (?, ?)", ((row.title, row.text) for row in passages))
        fts5_median_ms, _ = measure_search_latency(partial(search_fts5, database), questions)
    for label, value, unit in (
        ("Search latency, median", median_ms, " ms"),
        ("Search latency, 99th percentile", p99_ms, " ms"),
        ("FTS5's median latency, as a multiple of that median", fts5_median_ms / median_ms, "x"),
    ):
        run_results.add_cell("corpus", label, to_measurement(value, unit), column)


def benchmark_pdf(pdf_path: Path, min_page_count: int, run_results: RunResults) -> None:
    """Measure indexing as many copies of `pdf_path` as have `min_page_count` pages."""
    with closing(pypdfium2.PdfDocument(pdf_path)) as document:
        page_count = len(document)
    copy_count = -(-min_page_count // page_count)
    with create_corpus_directory() as directory:
        for index in range(copy_count):
            pdf_path.copy(directory / f"manual_{index}.pdf")
        measure_indexing(directory, run_results, "pdf", f"{copy_count * page_count:,} pages")


@app.command("time")
def benchmark_time(data_directory: Path, pdf_path: Path, save: SaveOption = False) -> None:
    """Time the indexing of copies of PDF_PATH, and of a corpus generated from the datasets in DATA_DIRECTORY."""
    run_results = RunResults("corpus_speed", "Time")
    questions = sample_questions(data_directory)
    with create_corpus_directory() as directory:  # Excludes one-time imports and loading from the first measurement.
        pdf_path.copy(directory / "manual.pdf")
        measure_startup_seconds(write_corpus(generate_passages(data_directory, 100), "files", directory))
    for passage_count in _PASSAGE_COUNTS:
        benchmark_markdown(list(generate_passages(data_directory, passage_count)), questions, run_results)
    for page_count in _PDF_PAGE_COUNTS:
        benchmark_pdf(pdf_path, page_count, run_results)
    report_results(run_results, save=save)


@app.command("memory")
def benchmark_memory(
    data_directory: Path,
    layout: Annotated[Layout, typer.Option(help="How the corpus is stored.")] = "files",
    size: Annotated[int, typer.Option(help="Passage count.")] = 1_000_000,
    save: SaveOption = False,
) -> None:
    """Measure the peak memory of indexing and searching a corpus generated from the datasets in DATA_DIRECTORY."""
    with create_corpus_directory() as directory:
        corpus_path = write_corpus(generate_passages(data_directory, size), layout, directory)
        questions = json.dumps(sample_questions(data_directory))
        output = subprocess.check_output(
            [sys.executable, "-c", _MEMORY_SCRIPT, corpus_path], input=questions, text=True
        )
    chunk_count, indexing_mb, searching_mb = json.loads(output)
    run_results = RunResults("corpus_speed", _LAYOUT_LABELS[layout])
    run_results.add_cell("memory", "Indexed chunks", to_measurement(chunk_count))
    run_results.add_cell("memory", "Peak after indexing", to_measurement(indexing_mb, " MB"))
    run_results.add_cell("memory", f"Peak after {_QUESTION_COUNT} searches", to_measurement(searching_mb, " MB"))
    report_results(run_results, save=save)


if __name__ == "__main__":
    app()
