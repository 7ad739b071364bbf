"""Passage retrievers, and lexical checks that a passage supports an answer. Independent of the model backends."""
