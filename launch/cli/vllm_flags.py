"""Reads a command line that was written for vLLM. A flag is taken, known to change nothing, or refused by name."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from enfilade.launch.cli.foreign_flags import INSTEAD, refusal
from enfilade.runtime.config.options import HARMLESS
from enfilade.runtime.errors import ConfigError

# Flags that ask for what happens anyway, with the values for which that is so. A switch has none.
_HARMLESS: dict[str, tuple[str, ...]] = {
    "--" + name.replace("_", "-"): () if values[0] is True else tuple(map(str, values))
    for name, values in HARMLESS.items()
}
_HARMLESS |= {"--no-" + name.replace("_", "-"): () for name, values in HARMLESS.items() if False in values}
_HARMLESS |= dict.fromkeys(("--grpc", "--no-enable-log-requests", "--no-enable-lora", "--language-model-only"), ())
_HARMLESS |= dict.fromkeys(("--enable-prompt-tokens-details", "--disable-uvicorn-access-log"), ())
_HARMLESS |= {"-dp": ("1",), "--cpu-offload-gb": ("0",), "--swap-space": ("0",), "--generation-config": ("auto",)}
_HARMLESS |= dict.fromkeys(("--runner", "--task"), ("auto", "generate"))
_DRAFTS = "--speculative-config", "-sc"
_DRAFT_KEYS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": "num_speculative_tokens"}
_SEVERAL = "--api-key", "--served-model-name"
"""vLLM takes all the words that follow these."""
_VLLM_PORT = "8000"


class _Word(NamedTuple):
    """A flag and its value. With no flag it is a positional argument."""

    flag: str | None
    value: str | None = None


def respell(command: Any, arguments: Sequence[str]) -> list[str]:
    """The arguments of a command, or of a group of them, in its own spelling."""
    if hasattr(command, "commands"):
        pair = " ".join(arguments[:2])
        # `bench shard` is a command, unless `shard` is the folder of a model to time.
        if arguments[1:] and pair in command.commands and not Path(arguments[1], "config.json").exists():
            arguments = [pair, *arguments[2:]]
        if arguments and (chosen := command.commands.get(arguments[0])):
            return [arguments[0], *respell(chosen, arguments[1:])]
        return list(arguments) or ["--help"]
    flags = _Flags.of(command)
    return translate(
        arguments,
        flags.takes_value,
        wraps_command=command.name == "submit",
        names=flags.names,
        repeatable=flags.repeatable,
    )


def change_values(command: Any, arguments: Sequence[str], flag: str, change: Callable[[str], str]) -> list[str]:
    """A command's arguments with `change` applied to each value of `flag`. No `--config` file is read."""
    flags = _Flags.of(command)
    words, tail = flags.split(arguments, wraps_command=False)
    if all(word.flag != flag for word in words):
        return list(arguments)
    words = flags.gather(words, bool(tail[1:]), model_stored=any(word.flag == "--config" for word in words))
    words = [_Word(flag, change(word.value or "")) if word.flag == flag else word for word in words]
    return [part for word in words for part in word if part is not None] + tail


def translate(
    arguments: Sequence[str],
    takes_value: Mapping[str, bool],
    wraps_command: bool = False,
    *,
    names: Mapping[str, str] | None = None,
    repeatable: Collection[str] = (),
) -> list[str]:
    """A command's arguments in its own spelling, after those of its `--config` file. `takes_value` holds its flags.

    If it `wraps_command`, its first word that is no flag begins another command line, which is left as it is. Flags
    with the same entry in `names` are one option.
    """
    flags = _Flags(takes_value, names or {}, repeatable)
    typed, tail = flags.split(arguments, wraps_command)
    if len(paths := [value for flag, value in typed if flag == "--config"]) > 1:
        raise ConfigError("--config can be given once")
    stored = list(flags.read(paths[0] or "")) if paths else []
    if "--config" in takes_value:
        typed = flags.gather(typed, bool(tail[1:]), any(flag == "--model" for flag, _ in stored))
    given = {flags.name(flag or "--model") for flag, _ in typed} | ({flags.name("--model")} if tail[1:] else set())
    words = [word for word in stored if flags.name(word.flag or "") not in given] + typed
    if any(flags.draft_key(flag or "") for flag, _ in words):
        drafts = _merge_drafts(flags, [stored, typed])
        words = [word for word in words if word.flag not in _DRAFTS and not flags.draft_key(word.flag or "")]
        words.append(_Word(_DRAFTS[0], json.dumps(drafts)))
    used = {flag for flag, _ in words}
    if "--grpc" in used and "--grpc-port" in takes_value and "--grpc-port" not in used:  # As `vllm serve --grpc`.
        words = [_Word("--grpc-port", value) if flag == "--port" else _Word(flag, value) for flag, value in words]
        words += [] if "--port" in used else [_Word("--grpc-port", _VLLM_PORT)]
    kept = [
        word for word in words if word.flag != "--config" and (word.flag in takes_value or word.flag not in _HARMLESS)
    ]
    return [part for word in kept for part in word if part is not None] + tail


@dataclass(frozen=True)
class _Flags:
    """Those of one command."""

    takes_value: Mapping[str, bool]
    names: Mapping[str, str]
    repeatable: Collection[str]

    @classmethod
    def of(cls, command: Any) -> "_Flags":
        options = [option for option in command.params if option.param_type_name == "option"]
        by_flag = {flag: option for option in options for flag in option.opts + option.secondary_opts}
        return cls(
            takes_value={flag: not option.is_flag for flag, option in by_flag.items()} | {"-h": False, "--help": False},
            names={flag: option.name for flag, option in by_flag.items()},
            repeatable=[flag for flag, option in by_flag.items() if option.multiple],
        )

    def name(self, flag: str) -> str:
        return self.draft_key(flag) or self.names.get(flag, flag)

    def draft_key(self, flag: str) -> str | None:
        """If the flag sets one key of the speculative config, that key after a dot."""
        whole, _, key = flag.partition(".")
        key = key.replace("-", "_") if whole in _DRAFTS else _DRAFT_KEYS.get(flag, "")
        return f".{key}" if key and _DRAFTS[0] in self.takes_value else None

    def wants_value(self, flag: str) -> bool:
        if flag in self.takes_value:
            return self.takes_value[flag]
        if self.draft_key(flag) or (flag == "--port" and "--grpc-port" in self.takes_value):
            return True
        if flag not in _HARMLESS:
            ours = [*self.takes_value, *filter(self.draft_key, _DRAFT_KEYS)]
            raise refusal(flag, ours + ["--grpc"] * ("--grpc-port" in ours))
        return bool(_HARMLESS[flag])

    def checked(self, flag: str, value: str | None) -> _Word:
        if (wants_value := self.wants_value(flag)) != (value is not None):
            raise ConfigError(f"{flag} {'needs a' if wants_value else 'takes no'} value")
        if flag not in self.takes_value and (allowed := _HARMLESS.get(flag)) and value not in allowed:
            advice = f"; {INSTEAD[flag]}" if flag in INSTEAD else ""
            raise ConfigError(f"{flag} {value} is not supported; it can only be {' or '.join(allowed)}{advice}")
        return _Word(flag, value)

    def split(self, arguments: Sequence[str], wraps_command: bool) -> tuple[list[_Word], list[str]]:
        """The words of a command line, and what is left as it is, from a `--` on."""
        words: list[_Word] = []
        rest = iter(arguments)
        for argument in rest:
            if argument == "--":
                return words, [argument, *rest]
            if argument.startswith("-"):
                flag, equals, attached = argument.partition("=")
                flag = flag.replace("_", "-")
                value = attached if equals else next(rest, None) if self.wants_value(flag) else None
                words.append(self.checked(flag, value))
            elif wraps_command:
                return words, ["--", argument, *rest]
            else:
                words.append(_Word(None, argument))
        return words, []

    def gather(self, words: list[_Word], model_follows: bool, model_stored: bool) -> list[_Word]:
        """Give `--api-key A B` its second value, which must never be taken for the model and logged as one."""
        owners: list[str | None] = []
        for before, word in zip([_Word(None), *words], words, strict=False):
            owner = before.flag if before.flag in _SEVERAL else owners[-1] if owners else None
            owners.append(None if word.flag else owner)
        if not (loose := [owner for owner in owners if owner]):
            return words
        others = (word for word, owner in zip(words, owners, strict=True) if not owner)
        if not (model_follows or any(flag in (None, "--model") for flag, _ in others)):
            if len(loose) > 1 or model_stored:
                raise ConfigError(f"a word after {loose[0]} may be its value or the model; give the model first")
            return words
        if single := [flag for flag in loose if flag not in self.repeatable]:
            raise ConfigError(f"{single[0]} takes one value")
        return [_Word(owner or word.flag, word.value) for word, owner in zip(words, owners, strict=True)]

    def read(self, path: str) -> Iterator[_Word]:
        from enfilade.launch.cli.config_file import TRUTH, read_config

        seen: set[str] = set()
        for where, key, values in read_config(path):
            flag = "--" + key.replace("_", "-")
            truth = TRUTH.get(values[0].lower()) if len(values) == 1 else None
            try:
                if flag in ("--config", "--help"):
                    raise ConfigError(f"{key} belongs on the command line")
                if self.name(flag) in seen:
                    raise ConfigError(f"{key} is given twice, under two names")
                seen.add(self.name(flag))
                yield from self._stored(flag, values, truth)
            except ConfigError as error:
                raise ConfigError(f"{where}: {error}") from None

    def _stored(self, flag: str, values: list[str], truth: bool | None) -> list[_Word]:
        opposite = "--" + flag[5:] if flag.startswith("--no-") else "--no-" + flag[2:]
        if truth is False and (opposite in self.takes_value or opposite in _HARMLESS or opposite in INSTEAD):
            return [self.checked(opposite, None)]
        if not self.wants_value(flag):
            if truth is None:
                raise ConfigError(f"{flag[2:]} must be true or false")
            if not truth and flag[2:].replace("-", "_") in HARMLESS:  # It cannot be turned off.
                raise refusal(opposite, ())
            return [_Word(flag)] if truth else []
        if flag not in self.repeatable and len(values) > 1:
            if not all(map(str.isdigit, values)):
                raise ConfigError(f"{flag[2:]} takes one value")
            values = [",".join(values)]
        return [self.checked(flag, value) for value in values]


def _merge_drafts(flags: _Flags, sources: list[list[_Word]]) -> dict[str, Any]:
    """A later source's whole config replaces what came before, and its single keys are added to that."""
    from enfilade.launch.cli.config_file import json_value

    config: dict[str, Any] = {}
    for words in sources:
        own: dict[str, Any] = {}
        if wholes := [value or "" for flag, value in words if flag in _DRAFTS]:
            config, own = {}, json_value(wholes[-1])
            if not isinstance(own, dict):
                raise ConfigError(f"{_DRAFTS[0]} must be a JSON object")
        for flag, text in words:
            if key := (flags.draft_key(flag or "") or "")[1:]:
                value = text if key in ("method", "model", "revision") else json_value(text or "")
                if own.setdefault(key, value) != value:
                    raise ConfigError(f"{flag} sets the speculative config's {key}, which already has another value")
        config |= own
    return config
