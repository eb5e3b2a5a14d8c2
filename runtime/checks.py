"""Checks of values that users type. Each returns the value as a plain Python type, or raises an error that names it."""

import math
import numbers
import reprlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from enfilade.runtime.validation import unknown_name


@dataclass(frozen=True)
class Checks:
    error: type[Exception]

    def refuse(self, name: str, wanted: str, value: Any) -> NoReturn:
        raise self.error(f"{name} must be {wanted}, not {reprlib.repr(value)}")

    def integer(self, name: str, value: Any, low: int, high: int = 2**31 - 1) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
            self.refuse(name, f"an integer from {low} to {high}", value)
        return int(value)

    def real(self, name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False) -> float:
        """A finite number from `low` (or above it) to `high`."""
        is_number = not isinstance(value, bool) and isinstance(value, numbers.Real)
        if not is_number or not low <= value <= min(high, 1e38) or (above and value == low):
            upper = f" and at most {high:g}" if high < math.inf else ""
            self.refuse(name, f"a number {'above' if above else 'of at least'} {low:g}{upper}", value)
        return float(value)

    def switch(self, name: str, value: Any) -> bool:
        if not isinstance(value, bool):
            self.refuse(name, "true or false", value)
        return value

    def choice(self, name: str, value: Any, choices: Collection[str]) -> str:
        if not isinstance(value, str) or value not in choices:
            self.refuse(name, f"one of {', '.join(choices)}", value)
        return value

    def ids(self, name: str, values: Any, vocab_size: int = 2**31) -> list[int]:
        """A list of token ids. Tuples, arrays and tensors will do."""
        ids = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(ids, list | tuple | range):
            self.refuse(name, "a list of token ids", values)
        # A prompt may have a million ids, so plain lists skip the check of each one.
        if not isinstance(ids, range) and set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size:
            return list(ids)
        return [self.integer(f"each id in {name}", token, 0, vocab_size - 1) for token in ids]

    def file(self, name: str, path: str | Path, limit: int) -> bytes:
        """The content of a file of at most `limit` bytes."""
        try:
            with open(path, "rb") as file:
                data = file.read(limit + 1)
        except (OSError, ValueError) as error:
            raise self.error(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None
        if len(data) > limit:
            size = f"{limit // 2**20} MiB" if limit >= 2**20 else f"{limit // 2**10} KiB"
            raise self.error(f"{name} is larger than {size}")
        return data

    def known(self, kind: str, names: Iterable[Any], known: Collection[str]) -> None:
        """Refuse the first name that is not known, and suggest the nearest that is."""
        for name in names:
            if name not in known:
                raise self.error(unknown_name(kind, name, known))


def longest_text(max_model_len: int) -> int:
    """The size beyond which a prompt or a conversation is refused before it is tokenised."""
    return max(2**20, 32 * max_model_len)


def longest_id_list(max_model_len: int) -> int:
    """The same for a prompt of ids. It may pass the context, since it can be truncated."""
    return max(2**19, 2 * max_model_len)
