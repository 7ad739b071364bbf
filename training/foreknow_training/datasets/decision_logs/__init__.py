"""Training data from decision logs and their feedback."""
