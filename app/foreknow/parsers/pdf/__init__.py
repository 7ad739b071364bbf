"""Conversion of PDF files to blocks, from the positions and fonts of their text."""
