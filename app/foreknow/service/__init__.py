"""The gating logic under `Gate`, the HTTP server and the CLI."""
