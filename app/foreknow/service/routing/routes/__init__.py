"""One class for each way of answering a question."""
