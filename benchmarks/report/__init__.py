"""The schema of the files in benchmarks/results, and the generator of docs/results.md."""
