"""The systems that foreknow is compared with."""
