"""One command's flags, and how a command line splits into them.

Click cannot do this split: it knows neither vLLM's ignored flags nor its dotted ones, and its errors repeat a stray
word, which after `--api-key` may be a key.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from enfilade.launch.cli.foreign_flags import INSTEAD, refusal
from enfilade.runtime.config.options import HARMLESS
from enfilade.runtime.errors import ConfigError

SPECULATIVE_CONFIG = "--speculative-config"
SPECULATIVE_CONFIG_FLAGS = SPECULATIVE_CONFIG, "-sc"
_SPECULATIVE_KEYS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": "num_speculative_tokens"}
_GREEDY_FLAGS = "--api-key", "--served-model-name"
"""In vLLM, these take all the words that follow them."""


def _ignored_flags() -> dict[str, tuple[str, ...]]:
    flags: dict[str, tuple[str, ...]] = {
        "--grpc": (),
        "--no-enable-log-requests": (),
        "--no-enable-lora": (),
        "--language-model-only": (),
        "--enable-prompt-tokens-details": (),
        "--disable-uvicorn-access-log": (),
        "-dp": ("1",),
        "--cpu-offload-gb": ("0",),
        "--swap-space": ("0",),
        "--generation-config": ("auto",),
        "--runner": ("auto", "generate"),
        "--task": ("auto", "generate"),
    }
    for name, values in HARMLESS.items():
        dashed = name.replace("_", "-")
        is_switch = values[0] is True
        flags[f"--{dashed}"] = () if is_switch else tuple(map(str, values))
        if False in values:
            flags[f"--no-{dashed}"] = ()
    return flags


IGNORED = _ignored_flags()
"""vLLM's flags that ask for what Enfilade does anyway, with the values that may follow. A switch has none."""


class Argument(NamedTuple):
    """A flag and its value. With no flag it is a positional argument."""

    flag: str | None
    value: str | None = None


def to_words(arguments: Iterable[Argument]) -> list[str]:
    return [word for argument in arguments for word in argument if word is not None]


@dataclass(frozen=True)
class CommandFlags:
    takes_value: Mapping[str, bool]
    """Has every flag of the command."""
    names: Mapping[str, str]
    """The option that each flag sets."""
    repeatable: Collection[str]

    @classmethod
    def of(cls, command: Any) -> "CommandFlags":
        options = [option for option in command.params if option.param_type_name == "option"]
        by_flag = {flag: option for option in options for flag in option.opts + option.secondary_opts}
        return cls(
            takes_value={flag: not option.is_flag for flag, option in by_flag.items()} | {"-h": False, "--help": False},
            names={flag: option.name for flag, option in by_flag.items()},
            repeatable=[flag for flag, option in by_flag.items() if option.multiple],
        )

    def option_name(self, flag: str) -> str:
        """Equal for two flags that set the same thing."""
        if key := self.speculative_key(flag):
            return f"speculative_config.{key}"
        return self.names.get(flag, flag)

    def speculative_key(self, flag: str | None) -> str | None:
        """The key of the speculative config that a flag such as `--spec-model` or `-sc.model` sets."""
        if flag is None or SPECULATIVE_CONFIG not in self.takes_value:
            return None
        stem, _, key = flag.partition(".")
        if stem in SPECULATIVE_CONFIG_FLAGS:
            return key.replace("-", "_") or None
        return _SPECULATIVE_KEYS.get(flag)

    def wants_value(self, flag: str) -> bool:
        """Raises for a flag that is not supported."""
        if flag in self.takes_value:
            return self.takes_value[flag]
        serves_grpc = "--grpc-port" in self.takes_value
        if self.speculative_key(flag) or (flag == "--port" and serves_grpc):
            return True
        if flag in IGNORED:
            return bool(IGNORED[flag])
        supported = [*self.takes_value, *filter(self.speculative_key, _SPECULATIVE_KEYS)]
        if serves_grpc:
            supported.append("--grpc")
        raise refusal(flag, supported)

    def is_ignored(self, flag: str | None) -> bool:
        return flag in IGNORED and flag not in self.takes_value

    def checked(self, flag: str, value: str | None) -> Argument:
        wants_value = self.wants_value(flag)
        if wants_value and value is None:
            raise ConfigError(f"{flag} needs a value")
        if not wants_value and value is not None:
            raise ConfigError(f"{flag} takes no value")
        if self.is_ignored(flag) and wants_value and value not in IGNORED[flag]:
            advice = f"; {INSTEAD[flag]}" if flag in INSTEAD else ""
            raise ConfigError(f"{flag} {value} is not supported; it can only be {' or '.join(IGNORED[flag])}{advice}")
        return Argument(flag, value)

    def split(self, words: Sequence[str], wraps_command: bool) -> tuple[list[Argument], list[str]]:
        """A command line's arguments, and its untouched words from a `--` on."""
        arguments: list[Argument] = []
        rest = iter(words)
        for word in rest:
            if word == "--":
                return arguments, [word, *rest]
            if word.startswith("-"):
                flag, equals, attached = word.partition("=")
                flag = flag.replace("_", "-")
                value = attached if equals else None
                if not equals and self.wants_value(flag):
                    value = next(rest, None)
                arguments.append(self.checked(flag, value))
            elif wraps_command:
                return arguments, ["--", word, *rest]
            else:
                arguments.append(Argument(None, word))
        return arguments, []

    def attach_extra_values(self, arguments: list[Argument], model_follows: bool, model_stored: bool) -> list[Argument]:
        """Read `--api-key A B` as two keys. The second must never be taken for the model, whose name is logged.

        The model may also be given after a `--` (`model_follows`), or in the `--config` file (`model_stored`).
        """
        attached = []
        extra_flags = []  # For each extra value, the flag that it follows.
        has_model = model_follows
        greedy_flag = None
        for flag, value in arguments:
            if flag is None and greedy_flag:
                attached.append(Argument(greedy_flag, value))
                extra_flags.append(greedy_flag)
            else:
                attached.append(Argument(flag, value))
                has_model |= flag in (None, "--model")
                greedy_flag = flag if flag in _GREEDY_FLAGS else None
        if extra_flags and not has_model:
            if len(extra_flags) > 1 or model_stored:
                raise ConfigError(f"a word after {extra_flags[0]} may be its value or the model; give the model first")
            return arguments  # The one extra word is the model.
        for flag in extra_flags:
            if flag not in self.repeatable:
                raise ConfigError(f"{flag} takes one value")
        return attached
