"""Structure-aware chunking: every format is parsed into blocks, and one chunker turns blocks into passages."""
