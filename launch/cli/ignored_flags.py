"""How the options of `vllm_options` are spelt as flags, and which values each may have."""

import re

from enfilade.runtime.config import vllm_options
from enfilade.runtime.config.vllm_options import HARMLESS, TUNING, TUNING_MAPPINGS, TUNING_NUMBER_LISTS, TUNING_SWITCHES

_SHORT = {
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dcp": "decode_context_parallel_size",
    "-dpb": "data_parallel_backend",
    "-O": "optimization_level",
    "-pcp": "prefill_context_parallel_size",
}
_LEVEL = re.compile(r"-O[0-3]")


class IgnoredFlag:
    """A flag of vLLM's that has no effect, such as `--swap-space`, `-O3` or `--attention-config.backend`."""

    def __init__(self, name: str, key: str = "", takes_value: bool = True) -> None:
        self.name = name
        self.key = key
        self.takes_value = takes_value

    @classmethod
    def find(cls, flag: str, runs_engine: bool) -> "IgnoredFlag | None":
        """A command that runs no engine takes only the harmless flags, and none that tunes one."""
        found = cls._parse(flag)
        return found if found and (runs_engine or found.name in HARMLESS) else None

    @classmethod
    def _parse(cls, flag: str) -> "IgnoredFlag | None":
        if _LEVEL.fullmatch(flag):
            return cls("optimization_level", takes_value=False)
        stem, _, key = flag.partition(".")
        name = stem[2:].replace("-", "_") if stem.startswith("--") else _SHORT.get(stem, "")
        if key:
            name = "compilation_config" if stem == "-O" else name
            return cls(name, key.replace("-", "_")) if name in TUNING_MAPPINGS else None

        switch = name.removeprefix("no_")
        if switch in TUNING_SWITCHES:
            return cls(switch, takes_value=False)
        if switch in HARMLESS and isinstance(HARMLESS[switch][0], bool):
            is_on = switch == name
            return cls(switch, takes_value=False) if is_on in HARMLESS[switch] else None
        return cls(name) if name in TUNING or name in HARMLESS else None

    @property
    def takes_numbers(self) -> bool:
        """Whether it takes all the numbers that follow it."""
        return self.name in TUNING_NUMBER_LISTS

    def refusal(self, flag: str, value: str) -> str | None:
        """Why it cannot have this value, or None if it can."""
        if self.name in HARMLESS:
            allowed = [str(each) for each in HARMLESS[self.name]]
            if value.removesuffix(".0") in allowed:
                return None
            return f"{flag} {value[:100]} is not supported; it can only be {' or '.join(allowed)}"
        given = {self.key: value.lower() != "false"} if self.key else value
        return vllm_options.refusal_of(self.name, given)
