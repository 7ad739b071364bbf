"""Tokenization and prompt construction, shared by training and serving."""
