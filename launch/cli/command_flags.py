"""One command's flags, and how a command line splits into them.

Click cannot do this split: it knows neither vLLM's ignored flags nor its dotted ones, and its errors repeat a stray
word, which after `--api-key` may be a key.
"""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from enfilade.launch.cli.foreign_flags import INSTEAD, refusal
from enfilade.launch.cli.ignored_flags import IgnoredFlag
from enfilade.runtime.errors import ConfigError

SPECULATIVE_CONFIG = "--speculative-config"
SPECULATIVE_CONFIG_FLAGS = SPECULATIVE_CONFIG, "-sc"
_SPECULATIVE_KEYS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": "num_speculative_tokens"}
_JSON_FLAGS = "--default-chat-template-kwargs", "--hf-overrides", "--override-generation-config"
"""Like the speculative config, these may be given a key at a time, after a dot."""
_GREEDY_FLAGS = "--api-key", "--served-model-name"
"""In vLLM, these take all the words that follow them."""


class Argument(NamedTuple):
    """A flag and its value. With no flag it is a positional argument."""

    flag: str | None
    value: str | None = None


def dashed(flag: str) -> str:
    """Underscores stand for dashes, but not in the key after a dot."""
    stem, dot, key = flag.partition(".")
    return stem.replace("_", "-") + dot + key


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

    def json_key(self, flag: str | None) -> tuple[str, str] | None:
        """The flag and the key that a flag such as `--override-generation-config.top_p` names."""
        stem, _, key = (flag or "").partition(".")
        return (stem, key) if key and stem in _JSON_FLAGS and stem in self.takes_value else None

    @property
    def runs_engine(self) -> bool:
        return "--config" in self.takes_value

    def ignored(self, flag: str | None) -> IgnoredFlag | None:
        if flag is None or flag in self.takes_value:
            return None
        return IgnoredFlag.find(flag, self.runs_engine)

    def knows(self, flag: str) -> bool:
        try:
            self.wants_value(flag)
        except ConfigError:
            return False
        return True

    def wants_value(self, flag: str) -> bool:
        """Raises for a flag that is not supported."""
        if flag in self.takes_value:
            return self.takes_value[flag]
        serves_grpc = "--grpc-port" in self.takes_value
        if self.speculative_key(flag) or self.json_key(flag) or (flag == "--port" and serves_grpc):
            return True
        if flag == "--grpc":
            return False
        if ignored := self.ignored(flag):
            return ignored.takes_value
        supported = [*self.takes_value, *filter(self.speculative_key, _SPECULATIVE_KEYS)]
        if serves_grpc:
            supported.append("--grpc")
        raise refusal(flag, supported)

    def checked(self, flag: str, value: str | None) -> Argument:
        wants_value = self.wants_value(flag)
        if wants_value and value is None:
            raise ConfigError(f"{flag} needs a value")
        if not wants_value and value is not None:
            raise ConfigError(f"{flag} takes no value")
        if value is not None and (ignored := self.ignored(flag)) and (cause := ignored.refusal(flag, value)):
            raise ConfigError(f"{cause}; {INSTEAD[flag]}" if flag in INSTEAD else cause)
        return Argument(flag, value)

    def split(self, words: Sequence[str], wraps_command: bool) -> tuple[list[Argument], list[str], list[str]]:
        """A command line's arguments, its untouched words from a `--` on, and why any flags are refused."""
        arguments: list[Argument] = []
        problems: list[str] = []
        rest = deque(words)
        while rest and rest[0] != "--":
            word = rest.popleft()
            if word.startswith("-"):
                try:
                    arguments.append(self._read_flag(word, rest))
                except ConfigError as error:
                    if wraps_command:  # There is no telling where the other command begins.
                        raise
                    problems.append(str(error))
                    self._skip_values(rest)
            elif wraps_command:
                return arguments, ["--", word, *rest], problems
            else:
                arguments.append(Argument(None, word))
        return arguments, list(rest), problems

    def _read_flag(self, word: str, rest: deque[str]) -> Argument:
        """Takes the flag's value from `rest`."""
        name, equals, attached = word.partition("=")
        flag = dashed(name)
        if equals or not self.wants_value(flag):
            return self.checked(flag, attached if equals else None)
        ignored = self.ignored(flag)
        if not rest or (ignored and rest[0].startswith("--")):  # An ignored flag must not swallow one that matters.
            return self.checked(flag, None)
        value = rest.popleft()
        while ignored and ignored.takes_numbers and rest and rest[0].isdigit():
            value += "," + rest.popleft()
        return self.checked(flag, value)

    def _skip_values(self, rest: deque[str]) -> None:
        """What follows a refused flag may be a secret, even if it starts with a dash. So it must not be reported."""
        while rest and not rest[0].startswith("--") and not self.knows(rest[0].partition("=")[0]):
            rest.popleft()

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
