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
from enfilade.runtime.config.vllm_options import in_one_message
from enfilade.runtime.errors import ConfigError

NO_EFFECT = "--no-effect"
"""A hidden flag that names each ignored one, so that they can be logged once the log's level is known."""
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
    arguments, tail, problems = flags.split(words, wraps_command=False)
    if problems:
        raise ConfigError(in_one_message(problems))
    if not _has(arguments, flag):
        return list(words)
    arguments = flags.attach_extra_values(arguments, len(tail) > 1, model_stored=_has(arguments, "--config"))
    changed = [Argument(flag, change(each.value or "")) if each.flag == flag else each for each in arguments]
    return to_words(changed) + tail


def translate(words: Sequence[str], flags: CommandFlags, wraps_command: bool = False) -> list[str]:
    """One command's line in its own spelling, with the flags of its `--config` file in front.

    If it `wraps_command`, its first word that is no flag begins another command line, which is left as it is.
    """
    typed, tail, problems = flags.split(words, wraps_command)
    model_follows = len(tail) > 1
    stored, stored_problems = _read_config(flags, typed)
    if problems or stored_problems:
        raise ConfigError(in_one_message([*problems, *stored_problems, *_bad_values(flags, [*stored, *typed])]))
    if flags.runs_engine:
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
    arguments = _with_whole_json(flags, arguments)

    ignored = [flag for flag, _ in arguments if flag and flags.ignored(flag)]
    arguments = [each for each in arguments if each.flag not in ("--config", "--grpc", *ignored)]
    if NO_EFFECT in flags.takes_value:
        arguments += [Argument(NO_EFFECT, flag) for flag in ignored]
    return to_words(arguments) + tail


def _bad_values(flags: CommandFlags, arguments: list[Argument]) -> list[str]:
    """Why the engine would refuse any of these values, so that one message can name them with the refused flags."""
    if not flags.runs_engine:
        return []

    from enfilade.launch.cli.flags import bad_option_texts

    return bad_option_texts({flags.option_name(flag): value for flag, value in arguments if flag and value})


def _with_whole_json(flags: CommandFlags, arguments: list[Argument]) -> list[Argument]:
    """Join dotted flags, such as `--override-generation-config.top_p 0.9`, to their flag's JSON object."""
    dotted = [(parts, value or "") for flag, value in arguments if (parts := flags.json_key(flag))]
    if not dotted:
        return arguments

    from enfilade.launch.cli.config_file import TRUTH, json_value

    objects: dict[str, Any] = {}
    for (stem, key), text in dotted:
        whole = [value or "" for flag, value in arguments if flag == stem]
        target = objects.setdefault(stem, json_value(whole[-1]) if whole else {})
        *parents, last = key.split(".")
        for parent in parents:
            target = target.setdefault(parent, {}) if isinstance(target, dict) else None
        if not isinstance(target, dict):
            raise ConfigError(f"{stem}.{key} needs {stem} to be a JSON object, down to that key")
        target[last] = TRUTH[text.lower()] if text.lower() in ("true", "false") else json_value(text)
    others = [each for each in arguments if each.flag not in objects and not flags.json_key(each.flag)]
    return others + [Argument(stem, json.dumps(value)) for stem, value in objects.items()]


def _has(arguments: list[Argument], flag: str) -> bool:
    return any(argument.flag == flag for argument in arguments)


def _read_config(flags: CommandFlags, typed: list[Argument]) -> tuple[list[Argument], list[str]]:
    paths = [value or "" for flag, value in typed if flag == "--config"]
    if not paths:
        return [], []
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
