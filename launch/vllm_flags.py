"""Reads a command line that was written for vLLM. A flag is taken, known to change nothing, or refused by name."""

import difflib
from collections.abc import Mapping, Sequence

from enfilade.runtime.errors import ConfigError
from enfilade.runtime.options import HARMLESS

# Flags that ask for what happens anyway, with the values for which that is so. A switch has none.
_HARMLESS: dict[str, tuple[str, ...]] = {
    "--" + name.replace("_", "-"): () if values[0] is True else tuple(map(str, values))
    for name, values in HARMLESS.items()
} | {"--grpc": (), "--no-enable-log-requests": (), "-dp": ("1",)}
_INSTEAD = {
    "--port": "--grpc-port",
    "--spec-method": "--speculative-config",
    "--spec-model": "--speculative-config",
    "--spec-tokens": "--speculative-config",
}


def translate(arguments: Sequence[str], takes_value: Mapping[str, bool], wraps_command: bool = False) -> list[str]:
    """A command's arguments in its own spelling. `takes_value` holds each of its flags.

    If it `wraps_command`, its first word that is no flag begins another command line, which is left as it is.
    """
    kept: list[str] = []
    rest = iter(arguments)
    for argument in rest:
        if argument == "--":
            return [*kept, argument, *rest]
        if not argument.startswith("-"):
            if wraps_command:
                return [*kept, "--", argument, *rest]
            kept.append(argument)
            continue
        flag, equals, attached = argument.partition("=")
        flag = flag.replace("_", "-")
        if flag == "--port" and "--grpc" in arguments and "--grpc-port" in takes_value:
            flag = "--grpc-port"  # What `vllm serve --grpc` means by it.
        if flag not in takes_value and flag not in _HARMLESS:
            near = _INSTEAD.get(flag) or "".join(difflib.get_close_matches(flag[:100], takes_value, 1, 0.85))
            raise ConfigError(f"{flag} is not supported" + (f"; did you mean {near}?" if near in takes_value else ""))
        wants_value = takes_value[flag] if flag in takes_value else bool(_HARMLESS[flag])
        value = attached if equals else next(rest, None) if wants_value else None
        if wants_value != (value is not None):
            raise ConfigError(f"{flag} {'needs a' if wants_value else 'takes no'} value")
        if flag in takes_value:
            kept += [flag] if value is None else [flag, value]
        elif wants_value and value not in _HARMLESS[flag]:
            raise ConfigError(f"{flag} {value} is not supported; it can only be {' or '.join(_HARMLESS[flag])}")
    return kept
