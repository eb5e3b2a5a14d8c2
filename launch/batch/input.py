"""Reads a file of requests. A line that is bad spoils no other."""

import hashlib
import io
import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields
from typing import IO, Any

from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.sampling.params import SamplingParams

MAX_LINE_LENGTH = 2**24
"""In characters."""
CHAT_FIELDS = (
    "messages",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "thinking",
    "reasoning_effort",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
)
_FIELDS = ["custom_id", *(field.name for field in fields(SamplingParams))]
_NUMERIC_FIELDS = {"prompt", *_FIELDS} - {"custom_id"}
_check = Checks(ValueError)


class Line(dict[str, Any]):
    """A request's fields, without those that are null."""

    fault = ""
    """Why it cannot be run."""
    is_openai = False
    """Whether its result takes the form of OpenAI's batch output."""

    @property
    def custom_id(self) -> str | int | float | None:
        given = self.get("custom_id")
        return given if type(given) in (str, int) or (type(given) is float and given.is_integer()) else None


class InputFile:
    """Iterates over line numbers and requests. The file is read more than once, and never held in memory."""

    def __init__(self, path: str) -> None:
        self.name = "standard input" if path == "-" else path
        try:
            file: IO[bytes] = open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-")  # noqa: SIM115
            self.identity = os.fstat(file.fileno())
            if path == "-" or not file.seekable():
                file = _spooled(file)
        except OSError as error:
            raise ConfigError(f"cannot read {self.name}: {error.strerror}") from None
        encoding = json.detect_encoding(file.read(4))
        # Bytes that are not UTF-8 are let through here, so that the error can name their line.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
        self._text = io.TextIOWrapper(file, encoding, errors)
        self.count = 0
        self.bad = 0
        self.first_fault = ""
        self.has_chat = False
        self.digest = hashlib.sha256()
        """The hash of the lines' text. It is the same for any encoding and line ending."""
        self._is_openai: bool | None = None
        try:
            self._survey()
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[tuple[int, Line]]:
        return ((number, line) for number, _, line in self._lines())

    def close(self) -> None:
        self._text.close()

    def _survey(self) -> None:
        for number, text, line in self._lines():
            self.count += 1
            self.digest.update(text.encode(errors="surrogatepass") + b"\n")
            if line.fault:
                self.bad += 1
                self.first_fault = self.first_fault or f"line {number}: {line.fault}"
            elif self._is_openai is None:
                self._is_openai = line.is_openai
            self.has_chat |= line.is_openai or "messages" in line
        if not self.count:
            raise ConfigError(f"{self.name} holds no requests")
        if self.bad == self.count:
            raise ConfigError(f"{self.name}, {self.first_fault}")

    def _lines(self) -> Iterator[tuple[int, str, Line]]:
        taken: dict[str | int | float | None, int] = {}
        for number, text in enumerate(self._texts(), 1):
            if not text:
                continue
            line = Line()
            try:
                _read(text, line)
                if line.is_openai:
                    first = taken.setdefault(line.custom_id, number)
                    if first != number:
                        raise ValueError(f"line {first} has the same custom_id")
            except ValueError as error:
                line.fault = str(error)
                line.is_openai |= bool(self._is_openai)
            yield number, text, line

    def _texts(self) -> Iterator[str]:
        """The text of each line. One that is too long is cut just past the limit, and the rest of it is skipped."""
        self._text.seek(0)
        try:
            while text := self._text.readline(MAX_LINE_LENGTH + 1):
                part = text
                while part and not part.endswith("\n"):
                    part = self._text.readline(MAX_LINE_LENGTH)
                if len(text.removesuffix("\n")) <= MAX_LINE_LENGTH:
                    text = text.removeprefix("\ufeff").rstrip()  # Concatenated files have a byte order mark each.
                yield text
        except UnicodeDecodeError:
            encoding = self._text.encoding.upper()
            raise ConfigError(f"{self.name} starts as {encoding}, but is not valid {encoding} throughout") from None


def _spooled(pipe: IO[bytes]) -> IO[bytes]:
    """Copy a pipe to a temporary file, which can be read more than once."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    with pipe:
        shutil.copyfileobj(pipe, copy)
    copy.seek(0)
    return copy


def read_line(text: str) -> Line:
    """The request in one line of JSON, or a `ValueError`."""
    _read(text, line := Line())
    return line


def _read(text: str, line: Line) -> None:
    """Fill `line` from `text`, and only then check it, so that the result of a bad line still has its `custom_id`."""
    given = _parse(text)
    if not isinstance(given, dict):
        given = {}
    line.update((name, value) for name, value in given.items() if value is not None)
    _restore_integers(line)
    line.is_openai = bool(line.keys() & {"method", "url", "body"})
    if line.custom_id is None and (line.is_openai or "custom_id" in line):
        _check.refuse("custom_id", "a string", line.get("custom_id"))
    if line.is_openai:
        if str(line.get("method", "POST")).upper() != "POST":
            _check.refuse("method", "POST", line["method"])
        if not isinstance(line.get("body"), dict):
            _check.refuse("body", "an object", line.get("body"))
        _restore_integers(line["body"])
    elif "messages" in line:
        if "prompt" in line:
            raise ValueError('it has both a "prompt" and "messages"')
        _check.known("field", line, [*CHAT_FIELDS, *_FIELDS])
    elif "prompt" in given:
        line.setdefault("prompt", None)
        _check.known("field", line, ["prompt", *_FIELDS])
    else:
        raise ValueError('it must be an object with a "prompt", "messages" or a "body"')


def _parse(text: str) -> Any:
    if len(text) > MAX_LINE_LENGTH:
        raise ValueError(f"it is longer than {MAX_LINE_LENGTH} characters")
    try:
        text.encode()
        return json.loads(text, object_pairs_hook=_object)
    except UnicodeEncodeError as error:
        raise ValueError(f"column {error.start + 1} is not UTF-8") from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise ValueError(f"not JSON: {cause} at column {error.colno}; each line must hold one whole object") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _restore_integers(fields: dict[str, Any]) -> None:
    """Data frames write 16 as 16.0 in a column that has gaps. Any number that the model may see stays as typed."""

    def whole(value: Any, levels: int) -> Any:
        if isinstance(value, list) and levels:
            return [whole(each, levels - 1) for each in value]
        return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value

    for name in fields.keys() & _NUMERIC_FIELDS:
        fields[name] = whole(fields[name], levels=2)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the key {name[:100]!r} is there twice")
    return content
