"""The public request and response schemas: foreknow's and OpenAI's."""
