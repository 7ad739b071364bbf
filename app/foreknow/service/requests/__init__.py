"""The state of validated requests."""
