"""Plain `--help` that fits 80 columns: each flag on a line of its own, with its meaning below it."""

from typing import Any

from typer.core import TyperCommand

_INDENT = 2


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or usual, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=_INDENT)


def show_whole_summaries(group: Any) -> None:
    """A group's list of commands would otherwise cut each summary off at the end of its line."""
    for command in group.commands.values():
        command.short_help = (command.help or "").partition("\n\n")[0]
        if hasattr(command, "commands"):
            show_whole_summaries(command)
