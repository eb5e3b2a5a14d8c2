"""The header of a safetensors file, with the place of each tensor's bytes. The library does not give those."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from enfilade.runtime.errors import ConfigError

_LENGTH_BYTES = 8
_LONGEST = 100_000_000
"""The format's own limit."""


class Entry(NamedTuple):
    dtype: str
    shape: list[int]
    start: int
    """From the start of the file."""
    stop: int


def parse_header(read: Callable[[int, int], bytes], source: object) -> dict[str, Entry]:
    """`read(start, stop)` gives bytes of the file, and `source` names it in an error."""
    length = int.from_bytes(read(0, _LENGTH_BYTES), "little")
    data = _LENGTH_BYTES + length
    not_safetensors = ConfigError(f"cannot read {source}: it has no valid safetensors header")
    if not 0 < length <= _LONGEST:
        raise not_safetensors
    text = read(_LENGTH_BYTES, data)
    try:
        tensors = {name: about for name, about in json.loads(text).items() if name != "__metadata__"}
        return {name: _entry(about, data) for name, about in tensors.items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise not_safetensors from None


def _entry(about: dict[str, Any], data: int) -> Entry:
    start, stop = about["data_offsets"]
    return Entry(about["dtype"], about["shape"], data + start, data + stop)


def read_header(path: Path) -> dict[str, Entry]:
    with path.open("rb") as file:

        def read(start: int, stop: int) -> bytes:
            file.seek(start)
            return file.read(stop - start)

        return parse_header(read, path)
