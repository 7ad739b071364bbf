"""The on-disk state of a local corpus: its files and its cached index."""
