"""Copies JSON as it arrives, and gives each value a type that its schema allows.

What needs no change keeps its spelling, so numbers keep their digits. A trailing comma, a raw line break in a string
and Python's `True`, `False` and `None` are mended. Any other fault raises `ValueError`.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from enfilade.runtime.chat.call_format import is_json, quoted
from enfilade.runtime.chat.incoming import Incoming, Malformed, Reading, Write
from enfilade.runtime.chat.markers import TOOL_CALL, TOOL_CALL_END
from enfilade.runtime.chat.messages import MAX_DEPTH
from enfilade.runtime.chat.value_types import Shape, type_of

SPACE = re.compile(r"[ \t\r\n]*")
_WORD = re.compile(r"[-+.\w]*")
_CONTROL = re.compile(r"[\x00-\x1f]")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_CONTAINER = re.compile(r"[\[{].{0,65536}", re.DOTALL)
_CONTAINERS = {"{": ("object", "}"), "[": ("array", "]")}
# A string that was never closed must not swallow the calls after it.
_IN_STRING = ('"', "\\", "\n" + TOOL_CALL, "\n" + TOOL_CALL_END)
_ESCAPES = tuple("\\" + letter for letter in '"\\/bfnrtu')


def read_value(text: Incoming, shape: Shape, write: Write, depth: int = 1) -> Reading[None]:
    first = yield from text.look(1)
    if first == '"' and "string" in shape.types:
        yield from read_string(text, write)
    elif first == '"':
        written = yield from collect(lambda keep: read_string(text, keep))
        literal = as_literal(json.loads(written), shape)
        write(literal if literal and type_of(json.loads(literal)) in shape.types else written)
    elif first in _CONTAINERS:
        kind, closer = _CONTAINERS[first]
        if _should_be_text(kind, shape):
            written = yield from collect(lambda keep: read_value(text, Shape(), keep, depth))
            write(quoted(written))
        else:
            yield from read_container(text, shape, write, depth)
            write(closer)
    else:
        word = yield from text.take(_WORD)
        word = _PYTHON_WORDS.get(word, word)
        kind = type_of(json.loads(word, parse_constant=int))  # `int` refuses NaN and the infinities.
        write(quoted(word) if _should_be_text(kind, shape) else word)


def read_container(text: Incoming, shape: Shape, write: Write, depth: int = 1) -> Reading[None]:
    """An object or an array. Its closing bracket is read, but left for the caller to write."""
    if depth > MAX_DEPTH:
        raise Malformed
    opener = yield from text.accept(*_CONTAINERS)
    kind, closer = _CONTAINERS[opener]
    write(opener)
    separator = yield from text.take(SPACE)
    for index in count():
        if (yield from text.accept(closer)):
            write(separator.replace(",", ""))
            return
        if index and "," not in separator:
            raise Malformed
        write(separator)
        key = (yield from read_key(text, write)) if kind == "object" else index
        yield from read_value(text, shape.inner(key), write, depth + 1)
        separator = yield from text.take(SPACE)
        separator += yield from text.accept(",")
        separator += yield from text.take(SPACE)


def read_key(text: Incoming, write: Write) -> Reading[str]:
    """A member's name, with all that stands before its value."""
    written = yield from collect(lambda keep: read_string(text, keep))
    colon = yield from text.take(SPACE)
    colon += yield from text.expect(":")
    colon += yield from text.take(SPACE)
    write(written + colon)
    return json.loads(written)


def read_string(text: Incoming, write: Write) -> Reading[None]:
    def write_escaped(part: str) -> None:
        write(_CONTROL.sub(lambda found: quoted(found[0])[1:-1], part))

    write((yield from text.expect('"')))
    while (yield from text.until(_IN_STRING, write_escaped)) == "\\":
        escape = yield from text.accept(*_ESCAPES)
        if not escape:
            raise Malformed
        write(escape)
    write((yield from text.expect('"')))


def collect(read: Callable[[Write], Reading[None]]) -> Reading[str]:
    """All that a reader writes."""
    parts: list[str] = []
    yield from read(parts.append)
    return "".join(parts)


def retyped(value: str, shape: Shape) -> str:
    """A whole, valid JSON value, with the types that `shape` means."""
    if not shape.is_described:
        return value
    text = Incoming()
    text.add(value, last=True)
    parts: list[str] = []
    next(read_value(text, shape, parts.append), None)
    return "".join(parts)


def as_literal(text: str, shape: Shape) -> str:
    """A JSON or Python literal as JSON, or "" if `text` is neither. Qwen's templates and models write both."""
    text = text.strip()
    text = _PYTHON_WORDS.get(text, text)
    if "string" not in shape.types and text.lower() in _PYTHON_WORDS.values():
        return text.lower()
    if is_json(text):
        return text
    if _PYTHON_CONTAINER.fullmatch(text):
        with suppress(Exception):
            text = quoted(ast.literal_eval(text))
    return text if is_json(text) else ""


def _should_be_text(kind: str, shape: Shape) -> bool:
    """A null stays: the model means no value, and not the word."""
    return kind != "null" and kind not in shape.types and "string" in shape.types
