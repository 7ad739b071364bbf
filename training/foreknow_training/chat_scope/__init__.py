"""The data, features, outputs and metrics of the `chat-scope` kind."""
