"""The training commands, registered through the `foreknow.commands` entry points."""
