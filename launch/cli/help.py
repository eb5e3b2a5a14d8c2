"""Plain `--help` that fits 80 columns: each flag on a line of its own, with its meaning below it."""

import textwrap
from typing import Any

from typer.core import TyperCommand

_INDENT = " " * 6


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or usual, []).append(record)
        for title, records in sections.items():
            formatter.write(f"\n{title}:\n")
            for flags, meaning in records:
                # A flag that the meaning names must not be cut at one of its dashes.
                lines = textwrap.wrap(meaning, formatter.width - len(_INDENT), break_on_hyphens=False)
                formatter.write(f"  {flags}\n" + "".join(f"{_INDENT}{line}\n" for line in lines))


def show_whole_summaries(group: Any) -> None:
    """A group's list of commands would otherwise cut each summary off at the end of its line."""
    for command in group.commands.values():
        command.short_help = (command.help or "").partition("\n\n")[0]
        if hasattr(command, "commands"):
            show_whole_summaries(command)
