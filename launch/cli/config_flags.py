"""Turns the settings of a `--config` file into a command's flags."""

from enfilade.launch.cli.command_flags import Argument, CommandFlags, dashed
from enfilade.launch.cli.config_file import TRUTH, read_config
from enfilade.launch.cli.foreign_flags import INSTEAD
from enfilade.runtime.errors import ConfigError


def read_config_flags(flags: CommandFlags, path: str) -> tuple[list[Argument], list[str]]:
    """The file's flags, and why any of its settings are refused."""
    arguments: list[Argument] = []
    problems: list[str] = []
    seen: set[str] = set()
    for where, key, values in read_config(path):
        flag = dashed(f"--{key}")
        try:
            if flag in ("--config", "--help"):
                raise ConfigError(f"{key} belongs on the command line")
            if flags.option_name(flag) in seen:
                raise ConfigError(f"{key} is given twice, under two names")
            seen.add(flags.option_name(flag))
            arguments += _arguments(flags, flag, values)
        except ConfigError as error:
            problems.append(f"{where}: {error}")
    return arguments, problems


def _arguments(flags: CommandFlags, flag: str, values: list[str]) -> list[Argument]:
    key = flag.removeprefix("--")
    truth = TRUTH.get(values[0].lower()) if len(values) == 1 else None
    opposite = "--" + key.removeprefix("no-") if key.startswith("no-") else f"--no-{key}"
    if truth is False and (flags.knows(opposite) or opposite in INSTEAD):
        return [flags.checked(opposite, None)]

    if not flags.wants_value(flag):
        if truth is None:
            raise ConfigError(f"{key} must be true or false")
        if truth:
            return [Argument(flag)]
        return []

    if len(values) > 1 and flag not in flags.repeatable:
        if not all(value.isdigit() for value in values):
            raise ConfigError(f"{key} takes one value")
        values = [",".join(values)]  # A list of numbers, such as the layer partition.
    return [flags.checked(flag, value) for value in values]
