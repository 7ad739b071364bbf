"""Locations of the files that the benchmarks read from the repository."""

from benchmarks.report.schema import REPOSITORY_ROOT

BENCHMARK_DATA_DIRECTORY = REPOSITORY_ROOT / "benchmarks" / "data"
