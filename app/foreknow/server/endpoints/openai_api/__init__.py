"""The endpoints under `/v1`, which follow OpenAI's API."""
