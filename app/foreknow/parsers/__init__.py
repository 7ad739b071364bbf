"""Parsers that convert corpus files (PDF, Word, HTML, Markdown, reStructuredText, text and tables) to passages."""
