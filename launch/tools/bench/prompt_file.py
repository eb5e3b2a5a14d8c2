"""Reads real prompts from text, CSV, JSON or JSON lines, with the field names of the usual data sets."""

import csv
import io
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from enfilade.runtime.errors import ConfigError

_TEXT_FIELDS = ("prompt", "question", "instruction", "problem", "text")
_SEPARATORS = {".csv": ",;", ".tsv": "\t"}
_WANTED = f"text, token ids, or an object with one of: messages, conversations, turns, {', '.join(_TEXT_FIELDS)}"


class Prompt(NamedTuple):
    place: str
    """Where it stands, for an error's message."""
    messages: list[Any] | None = None
    text: str | None = None
    ids: list[int] | None = None


def read_prompts(path: Path, limit: int) -> list[Prompt]:
    """The first `limit` prompts. A bad one would skew a run, so it stops one."""
    found = (_prompt(f"{path}, {place}", record) for place, record in _records(path, _text(path)))
    if not (prompts := list(islice(filter(None, found), limit))):
        raise ConfigError(f"{path} holds no prompts")
    return prompts


def _text(path: Path) -> str:
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ConfigError(f"{path} is not text in UTF-8 or UTF-16; save the prompts as text, CSV or JSON lines")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    suffix = path.suffix.lower()
    if suffix in _SEPARATORS:
        yield from _table_rows(path, text, _SEPARATORS[suffix])
        return
    # Not `splitlines`, which also breaks at separators that JSON leaves inside its strings.
    lines = [(number, line.removeprefix("\ufeff")) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line.strip()]
    first = _parsed(lines[0][1]) if lines else None
    if first is None or len(lines) == 1:
        whole = _parsed(text)
        if isinstance(whole, list) and not _is_ids(whole) and not _is_conversation(whole):
            yield from ((f"item {number}", item) for number, item in enumerate(whole, 1))
            return
        if isinstance(whole, dict):
            yield "line 1", whole
            return
    is_json = suffix in (".json", ".jsonl", ".ndjson") or isinstance(first, dict)
    for number, line in lines:
        if not is_json:
            yield f"line {number}", line
        elif (record := _parsed(line)) is not None:
            yield f"line {number}", record
        else:
            raise ConfigError(f"{path}, line {number}: not JSON; the file must hold one list, or one prompt a line")


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _table_rows(path: Path, text: str, separators: str) -> Iterator[tuple[str, Any]]:
    heading = text.lstrip().partition("\n")[0]
    separator = max(separators, key=heading.count)  # Excel writes semicolons in much of Europe.
    rows = csv.reader(io.StringIO(text), delimiter=separator, strict=True)
    filled = (row for row in rows if any(map(str.strip, row)))
    try:
        names = [name.strip().lower() for name in next(filled, [])]
        if names and set(names).isdisjoint(_TEXT_FIELDS):
            raise ConfigError(f"{path}'s first line must name a column as one of: {', '.join(_TEXT_FIELDS)}")
        for row in filled:
            if len(row) > len(names):
                raise csv.Error(f"it has {len(row)} columns, not {len(names)}; put quotes around the prompt")
            yield f"line {rows.line_num}", dict(zip(names, row, strict=False))
    except csv.Error as error:
        raise ConfigError(f"{path}, line {rows.line_num}: {error}") from None


def _prompt(place: str, record: Any) -> Prompt | None:
    """None is for the many conversations in ShareGPT's files in which no user speaks."""
    if isinstance(record, dict):
        if isinstance(record.get("body"), dict):  # A line of OpenAI's batch format.
            record = record["body"]
        if isinstance(turns := record.get("conversations"), list):
            asked = [turn for turn in turns if isinstance(turn, dict) and turn.get("from") in ("human", "user")]
            if not _is_conversation(turns):
                return _prompt(place, asked[0].get("value")) if asked else None
        record = _content(record)
    if isinstance(record, str) and record.strip():
        return Prompt(place, text=record)
    if _is_ids(record):
        return Prompt(place, ids=record)
    if not _is_conversation(record):
        raise ConfigError(f"{place}: a prompt must be {_WANTED}")
    while record and record[-1]["role"] == "assistant":  # A training set has the answers too.
        record = record[:-1]
    if not record:
        raise ConfigError(f"{place}: it has only the assistant's messages")
    return Prompt(place, messages=record)


def _content(record: dict[str, Any]) -> Any:
    if isinstance(turns := record.get("turns"), list) and turns:  # MT-Bench and Spec-Bench.
        return turns[0]
    instruction, given = record.get("instruction"), record.get("input")
    if isinstance(instruction, str) and isinstance(given, str) and given:  # Alpaca.
        return f"{instruction}\n\n{given}"
    return next(filter(None, map(record.get, ("messages", "conversations", *_TEXT_FIELDS))), None)


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) is int for each in value)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) and "role" in each for each in value)
