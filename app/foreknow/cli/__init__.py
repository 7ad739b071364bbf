"""The `foreknow` command. Slow imports stay inside the command functions, so that `--help` is fast."""
