"""Benchmarks of foreknow. Run each from the repository root, as `python -m benchmarks.<group>.<script>`.

The script groups are `speed`, `chat`, `load`, `quality` and `training`. They build on `baselines`, `workloads` and
`harness`. With `--save`, a script stores its tables in `results`, from which `python -m benchmarks.report`
renders docs/results.md.
"""
