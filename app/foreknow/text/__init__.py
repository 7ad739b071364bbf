"""Model-independent text processing: normalization, stemming, entity and date extraction, and chunking."""
