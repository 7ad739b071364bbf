"""File I/O shared by serving and training: question files, tables, text decoding and atomic appends."""
