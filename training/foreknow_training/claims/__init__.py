"""Training data for the `claim` probe: prompts, the model's replies, and the labels of their spans."""
