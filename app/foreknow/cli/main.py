"""The CLI entry point: registers the commands, and prints a `ForeknowError` as a message without a traceback."""

import io
import os
import sys
from importlib.metadata import entry_points, version
from typing import Annotated

from typer import Exit, Option, Typer

from foreknow.cli.commands.ask import ask
from foreknow.cli.commands.inspect import inspect
from foreknow.cli.commands.score import score
from foreknow.cli.commands.serve import serve
from foreknow.cli.commands.verify import verify
from foreknow.cli.garbage_collection import skip_teardown_on_success
from foreknow.cli.help import GroupedHelpCommand
from foreknow.errors import ForeknowError


def create_cli() -> Typer:
    """Create the Typer app with the inference commands and those of the `foreknow.commands` entry points."""
    cli = Typer(
        help="Predict from a language model's hidden states whether it can answer a question, before it generates.",
        callback=_declare_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    cli.command(cls=GroupedHelpCommand, context_settings={"auto_envvar_prefix": "FOREKNOW"})(serve)
    for command in (ask, verify, score, inspect):
        cli.command()(command)
    # The training commands register through entry points, so that this package never imports `foreknow_training`.
    for entry_point in entry_points(group="foreknow.commands"):
        cli.command(entry_point.name)(entry_point.load())
    return cli


def main() -> None:
    """Run the CLI. A `ForeknowError` exits with status 1."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # An answer may have characters that the terminal can't encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with skip_teardown_on_success():
            create_cli()()
    except ForeknowError as error:
        sys.exit(f"Error: {error}")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"foreknow {version('foreknow')}")
        raise Exit


def _declare_global_options(
    show_version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declare the options that precede the command name. Their callbacks handle them."""
