"""Rewrites a command line that was written for vLLM into the flags that Typer knows."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from enfilade.launch.cli.command_flags import (
    SPECULATIVE_CONFIG,
    SPECULATIVE_CONFIG_FLAGS,
    Argument,
    CommandFlags,
    to_words,
)
from enfilade.runtime.errors import ConfigError

_VLLM_PORT = "8000"
_TEXT_KEYS = "method", "model", "revision"
"""The keys of the speculative config whose values are never read as JSON."""


def respell(command: Any, words: Sequence[str]) -> list[str]:
    """The command line of a command, or of a group of them, in its own spelling."""
    if not hasattr(command, "commands"):
        return translate(words, CommandFlags.of(command), wraps_command=command.name == "submit")
    two_words = " ".join(words[:2])
    # `bench shard` is a command, unless `shard` is the folder of a model to time.
    if len(words) > 1 and two_words in command.commands and not Path(words[1], "config.json").exists():
        words = [two_words, *words[2:]]
    if words and (chosen := command.commands.get(words[0])):
        return [words[0], *respell(chosen, words[1:])]
    return list(words) or ["--help"]


def change_values(command: Any, words: Sequence[str], flag: str, change: Callable[[str], str]) -> list[str]:
    """A command line with `change` applied to each value of `flag`. No `--config` file is read."""
    flags = CommandFlags.of(command)
    arguments, tail = flags.split(words, wraps_command=False)
    if not _has(arguments, flag):
        return list(words)
    arguments = flags.attach_extra_values(arguments, len(tail) > 1, model_stored=_has(arguments, "--config"))
    changed = [Argument(flag, change(each.value or "")) if each.flag == flag else each for each in arguments]
    return to_words(changed) + tail


def translate(words: Sequence[str], flags: CommandFlags, wraps_command: bool = False) -> list[str]:
    """One command's line in its own spelling, with the flags of its `--config` file in front.

    If it `wraps_command`, its first word that is no flag begins another command line, which is left as it is.
    """
    typed, tail = flags.split(words, wraps_command)
    model_follows = len(tail) > 1
    stored = _read_config(flags, typed)
    if "--config" in flags.takes_value:
        typed = flags.attach_extra_values(typed, model_follows, model_stored=_has(stored, "--model"))

    # The command line wins, and its positional model counts as --model.
    given = {flags.option_name(flag or "--model") for flag, _ in typed}
    if model_follows:
        given.add(flags.option_name("--model"))
    arguments = [each for each in stored if flags.option_name(each.flag or "") not in given] + typed

    if any(flags.speculative_key(flag) for flag, _ in arguments):
        arguments = [
            each
            for each in arguments
            if each.flag not in SPECULATIVE_CONFIG_FLAGS and not flags.speculative_key(each.flag)
        ]
        arguments.append(Argument(SPECULATIVE_CONFIG, json.dumps(_speculative_config(flags, [stored, typed]))))
    if "--grpc-port" in flags.takes_value:
        arguments = _with_grpc_port(arguments)
    return to_words(each for each in arguments if each.flag != "--config" and not flags.is_ignored(each.flag)) + tail


def _has(arguments: list[Argument], flag: str) -> bool:
    return any(argument.flag == flag for argument in arguments)


def _read_config(flags: CommandFlags, typed: list[Argument]) -> list[Argument]:
    paths = [value or "" for flag, value in typed if flag == "--config"]
    if not paths:
        return []
    if len(paths) > 1:
        raise ConfigError("--config can be given once")

    from enfilade.launch.cli.config_flags import read_config_flags

    return read_config_flags(flags, paths[0])


def _with_grpc_port(arguments: list[Argument]) -> list[Argument]:
    """As in vLLM, `--grpc` serves gRPC on the one port, in place of HTTP."""
    if not _has(arguments, "--grpc") or _has(arguments, "--grpc-port"):
        return arguments
    if not _has(arguments, "--port"):
        return [*arguments, Argument("--grpc-port", _VLLM_PORT)]
    return [Argument("--grpc-port" if flag == "--port" else flag, value) for flag, value in arguments]


def _speculative_config(flags: CommandFlags, sources: list[list[Argument]]) -> dict[str, Any]:
    """A later source's whole config replaces what came before, and its single keys are added to that."""
    from enfilade.launch.cli.config_file import json_value

    merged: dict[str, Any] = {}
    for arguments in sources:
        config: dict[str, Any] = {}
        if whole_configs := [value or "" for flag, value in arguments if flag in SPECULATIVE_CONFIG_FLAGS]:
            merged = {}
            config = json_value(whole_configs[-1])
            if not isinstance(config, dict):
                raise ConfigError(f"{SPECULATIVE_CONFIG} must be a JSON object")
        for flag, text in arguments:
            if key := flags.speculative_key(flag):
                value = text if key in _TEXT_KEYS else json_value(text or "")
                if config.setdefault(key, value) != value:
                    raise ConfigError(f"{flag} sets the speculative config's {key}, which already has another value")
        merged |= config
    return merged
