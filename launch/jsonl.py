"""The two files of `launch generate`. Both are checked when they are opened, which is before a model loads."""

import codecs
import io
import json
import os
import shutil
import stat
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import IO, Any

from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError, EnfiladeError
from enfilade.runtime.results import Output, TokenLogprobs
from enfilade.runtime.sampling.params import SamplingParams

MAX_LINE_LENGTH = 2**24
"""In characters."""
_FIELDS = ["prompt", *(field.name for field in fields(SamplingParams))]
# JSON allows these in a string, but some readers take them for the end of a line.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


class InputFile:
    """Iterates over line numbers and requests. The file is read twice, and never held in memory."""

    def __init__(self, path: str) -> None:
        self.name = "standard input" if path == "-" else path
        try:
            file: IO[bytes] = open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-")  # noqa: SIM115
            self.identity = os.fstat(file.fileno())
            if path == "-" or not file.seekable():
                with file as pipe:
                    shutil.copyfileobj(pipe, file := tempfile.TemporaryFile())  # noqa: SIM115
                file.seek(0)
        except OSError as error:
            raise ConfigError(f"cannot read {self.name}: {error.strerror}") from None
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        # Bytes that are not UTF-8 are let through here, so that the error can name their line.
        self._text = io.TextIOWrapper(file, "utf-16" if wide else "utf-8", "strict" if wide else "surrogateescape")
        try:
            self.count = sum(1 for _ in self)
            if not self.count:
                raise ConfigError(f"{self.name} holds no requests")
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        self._text.seek(0)
        try:
            for number, line in enumerate(iter(lambda: self._text.readline(MAX_LINE_LENGTH + 1), ""), 1):
                try:
                    if request := _parse(line):
                        yield number, request
                except ValueError as error:
                    raise ConfigError(f"{self.name}, line {number}: {error}") from None
        except UnicodeDecodeError:
            raise ConfigError(f"{self.name} starts as UTF-16, but is not valid UTF-16 throughout") from None

    def close(self) -> None:
        self._text.close()


def _parse(line: str) -> dict[str, Any] | None:
    """A request with its null fields left out, or None for a blank line."""
    if len(line.removesuffix("\n")) > MAX_LINE_LENGTH:
        raise ValueError(f"it is longer than {MAX_LINE_LENGTH} characters")
    line = line.removeprefix("\ufeff").rstrip()  # Files that were joined have a mark on more than the first line.
    if not line:
        return None
    try:
        line.encode()
        request = json.loads(line, parse_float=_number, object_pairs_hook=_object)
    except UnicodeEncodeError as error:
        raise ValueError(f"column {error.start + 1} is not UTF-8") from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise ValueError(f"not JSON: {cause} at column {error.colno}; each line must hold one whole object") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(request, dict) or "prompt" not in request:
        raise ValueError('it must be an object with a "prompt"')
    Checks(ValueError).known("field", request, _FIELDS)
    return {name: value for name, value in request.items() if value is not None or name == "prompt"}


def _number(text: str) -> float:
    """Data frames write 16 as 16.0 in a column that has gaps."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the key {name[:100]!r} is there twice")
    return content


class OutputFile:
    """A file that is neither made nor emptied until its first line is written."""

    def __init__(self, path: str, source: InputFile) -> None:
        self.name = "standard output" if path == "-" else path
        self._path = path
        self._file: IO[bytes] | None = None
        try:
            try:
                found = os.stat(1 if path == "-" else path)
            except FileNotFoundError:
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT))
                os.remove(os.path.realpath(path))  # The path may be a link to a file that is not there yet.
                return
            if stat.S_ISREG(found.st_mode) and os.path.samestat(found, source.identity):
                raise ConfigError(f"{self.name} is the input too; give another output")
            if path != "-" and not stat.S_ISFIFO(found.st_mode):  # Closing a pipe would end its reader.
                os.close(os.open(path, os.O_WRONLY))
        except OSError as error:
            raise ConfigError(f"cannot write {self.name}: {error.strerror}") from None

    def write(self, line: bytes) -> None:
        try:
            if self._file is None:
                own = self._path != "-"
                self._file = open(self._path if own else 1, "wb", buffering=0, closefd=own)  # noqa: SIM115
            while line:
                line = line[self._file.write(line) :]
        except BrokenPipeError:
            raise  # The reader has had enough, which needs no message.
        except OSError as error:
            raise EnfiladeError(f"cannot write {self.name}: {error.strerror}") from None

    def close(self) -> None:
        if self._file:
            self._file.close()


def result_line(answers: Sequence[Output]) -> bytes:
    """The first answer, with all of them under "outputs" if there are several."""
    records = [_record(answer) for answer in answers]
    line = records[0] | ({"outputs": records} if len(records) > 1 else {})
    if answers[0].prompt_logprobs is not None:
        line["prompt_logprobs"] = _logprobs(answers[0].prompt_logprobs)
    return _encode(line)


def error_line(cause: str) -> bytes:
    return _encode({"error": cause, "finish_reason": "error"})


def _record(answer: Output) -> dict[str, Any]:
    record = {"text": answer.text, "token_ids": answer.token_ids, "finish_reason": answer.finish_reason}
    return record if answer.logprobs is None else record | {"logprobs": _logprobs(answer.logprobs)}


def _logprobs(entries: Sequence[TokenLogprobs]) -> list[dict[str, Any]]:
    return [
        {
            "token_id": entry.token_id,
            "logprob": None if entry.logprob is None else max(_LOWEST_LOGPROB, entry.logprob),
            "top": {token: max(_LOWEST_LOGPROB, value) for token, value in entry.top.items()},
        }
        for entry in entries
    ]


def _encode(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record, ensure_ascii=False).translate(_LINE_BREAKS).encode(errors="backslashreplace") + b"\n"
