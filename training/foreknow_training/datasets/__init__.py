"""Input rows: keys, deduplication, the held-out split and augmentation."""
