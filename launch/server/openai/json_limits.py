"""Parses a request's JSON. One with too many values is refused by counting bytes, before any value is made."""

import json
from itertools import chain
from typing import Any, NoReturn

from enfilade.launch.server.limits import MAX_CONTAINERS, MAX_NESTING, MAX_STRINGS
from enfilade.runtime.checks import longest_id_list
from enfilade.runtime.errors import InvalidRequest

_MANY_VALUES = 2**17
_CONTAINERS = {dict, list}
_TOO_DEEP = f"the body is nested more than {MAX_NESTING} levels deep"


def parse_json(data: bytes, max_model_len: int = 0) -> Any:
    def no_constant(name: str) -> NoReturn:
        raise ValueError(f"it has no {name}")

    hooks: dict[str, Any] = {"parse_constant": no_constant}
    if sum(map(data.count, b",[{")) > _MANY_VALUES:
        _count_values(data, longest_id_list(max_model_len))
        # The parser in C holds the GIL. These hooks change no value, but let other threads run at each call.
        hooks |= {"parse_int": lambda text: int(text), "parse_float": lambda text: float(text)}
        hooks |= {"object_hook": lambda fields: fields}
    try:
        return json.loads(data.decode("utf-8-sig"), **hooks)
    except RecursionError:
        raise InvalidRequest(_TOO_DEEP) from None
    except ValueError as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from None


def _count_values(data: bytes, longest_list: int) -> None:
    """Refuse a body with too many strings, containers or values, from counts of its quotes, brackets and commas."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 2 * MAX_STRINGS:
        raise InvalidRequest(f"the body has more than {MAX_STRINGS} strings")
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    opened = outside_strings.count(b"[") + outside_strings.count(b"{")
    closed = outside_strings.count(b"]") + outside_strings.count(b"}")
    if max(opened, closed) > MAX_CONTAINERS:
        raise InvalidRequest(f"the body has more than {MAX_CONTAINERS} objects and arrays")
    commas = [part.count(b",") for part in outside_strings.replace(b"[", b"]").split(b"]")]
    if max(commas) >= longest_list:
        raise InvalidRequest(f"the body has a list of {max(commas) + 1} values, and {longest_list} are read at most")
    if sum(commas) >= 4 * longest_list:
        raise InvalidRequest(f"the body has more than {4 * longest_list} values")


def check_nesting(body: dict[str, Any]) -> None:
    containers: list[Any] = [body]
    for _ in range(MAX_NESTING):
        families = (each.values() if type(each) is dict else each for each in containers)
        nested = (family for family in families if not _CONTAINERS.isdisjoint(map(type, family)))  # Not lists of ids.
        containers = [child for child in chain.from_iterable(nested) if type(child) in _CONTAINERS]
        if not containers:
            return
    raise InvalidRequest(_TOO_DEEP)


def weigh(value: Any) -> int:
    """The size of a JSON value: the characters of its strings and keys, plus one for each other value."""
    total = 0
    level = [value]
    while level:
        total += sum([len(item) if type(item) is str else 1 for item in level])
        containers = [item for item in level if type(item) in _CONTAINERS]
        level = list(chain.from_iterable(containers))
        level += chain.from_iterable(item.values() for item in containers if type(item) is dict)
    return total
