"""Gemma 4's notation of values. It is JSON with bare keys, and with strings that stand unescaped between `<|"|>`.

The readers write JSON as the text arrives, with the types that the schema means. They also take JSON's own strings.
"""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

from enfilade.runtime.chat import json_values
from enfilade.runtime.chat.call_format import quoted
from enfilade.runtime.chat.incoming import BLANK, Incoming, Malformed, Reading, Write
from enfilade.runtime.chat.json_values import as_literal, collect, retyped
from enfilade.runtime.chat.markers import GEMMA_QUOTE as QUOTE
from enfilade.runtime.chat.messages import MAX_DEPTH
from enfilade.runtime.chat.value_types import Shape

_CONTAINERS = {"{": ("object", "}"), "(": ("object", ")"), "[": ("array", "]")}
_BARE_KEY = re.compile(r'[^:,{}()\[\]<"\n]*')
_BARE_VALUE = re.compile(r"[^,{}()\[\]<\n]*")


def read_container(text: Incoming, shape: Shape, write: Write, depth: int = 0) -> Reading[None]:
    """An object or an array. Its closing bracket is read, but left for the caller to write."""
    if depth > MAX_DEPTH:
        raise Malformed
    kind, closer = _CONTAINERS[(yield from text.accept(*_CONTAINERS))]
    write("{" if kind == "object" else "[")
    for index in count():
        yield from text.take(BLANK)
        has_comma = index and (yield from text.accept(","))
        yield from text.take(BLANK)
        if (yield from text.accept(closer)):
            return
        if index and not has_comma:
            raise Malformed
        separator = ", " if index else ""
        key = (yield from _read_key(text)) if kind == "object" else index
        write(f"{separator}{quoted(key)}: " if kind == "object" else separator)
        yield from _read_value(text, shape.inner(key), write, depth + 1)


def _read_key(text: Incoming) -> Reading[str]:
    if (yield from text.peek(QUOTE, '"')):
        key = json.loads((yield from collect(lambda keep: _read_string(text, keep))))
    elif not (key := (yield from text.take(_BARE_KEY)).rstrip()):
        raise Malformed
    yield from text.take(BLANK)
    yield from text.expect(":")
    yield from text.take(BLANK)
    return key


def _read_value(text: Incoming, shape: Shape, write: Write, depth: int) -> Reading[None]:
    first = yield from text.peek(QUOTE, '"', "{", "[")
    kind, closer = _CONTAINERS.get(first, ("string", ""))
    if not first:
        write(_bare_value((yield from text.take(_BARE_VALUE)).rstrip(), shape))
    elif kind not in shape.types:  # It waits for its end, to be converted.
        written = yield from collect(lambda keep: _read_value(text, Shape(), keep, depth))
        write(retyped(written, shape))
    elif closer:
        yield from read_container(text, shape, write, depth)
        write(closer)
    else:
        yield from _read_string(text, write)


def _read_string(text: Incoming, write: Write) -> Reading[None]:
    if not (yield from text.accept(QUOTE)):
        yield from json_values.read_string(text, write)
        return
    write('"')
    yield from text.until((QUOTE,), lambda part: write(quoted(part)[1:-1]))
    yield from text.expect(QUOTE)
    write('"')


def _bare_value(word: str, shape: Shape) -> str:
    """A word that is no literal is a string whose quotes the model left out."""
    if not word:
        raise Malformed
    return retyped(as_literal(word, shape) or quoted(word), shape)


def write_value(value: Any) -> str:
    if isinstance(value, str):
        return quoted(value) if QUOTE in value else QUOTE + value + QUOTE
    if isinstance(value, Mapping):
        return "{" + ",".join(write_key(key) + write_value(value[key]) for key in in_order(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(write_value, value)) + "]"
    return quoted(value)


def write_key(key: str) -> str:
    is_bare = key and key == key.strip() and _BARE_KEY.fullmatch(key)
    return (key if is_bare else quoted(key)) + ":"


def in_order(keys: Iterable[str]) -> list[str]:
    """The template sorts the keys of a tool's declaration and of its calls, so the model writes them sorted."""
    return sorted(keys, key=str.lower)
