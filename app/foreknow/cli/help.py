"""Plain-text `--help` output that groups options by topic."""

from enum import StrEnum
from typing import Any

from typer.core import TyperCommand


class HelpPanel(StrEnum):
    """The values of `rich_help_panel`, in display order."""

    MODEL = "Model"
    GATING = "Gating"
    NETWORK = "Network and authentication"
    RETRIEVAL = "Retrieval"
    REMOTE_MODELS = "Remote models"
    DECISION_LOG = "Decision log"
    SCALING = "Scaling"
    LIMITS = "Limits"


class GroupedHelpCommand(TyperCommand):
    """A command whose help has one section for each `HelpPanel`.

    Typer shows panels only in its Rich mode, which imports more slowly, truncates long option names in a narrow
    terminal and draws boxes around usage errors.
    """

    def format_options(self, ctx: Any, formatter: Any) -> None:  # Typer's types for these are private.
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in (*HelpPanel, "Other options")}
        for parameter in self.get_params(ctx):
            if help_record := parameter.get_help_record(ctx):
                sections[getattr(parameter, "rich_help_panel", None) or "Other options"].append(help_record)
        for title, help_records in sections.items():
            if help_records:
                with formatter.section(title):
                    formatter.write_dl(help_records)
