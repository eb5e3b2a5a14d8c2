"""What the command prints. Standard output is kept for results, and all else goes to standard error."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

UNTIMED = "untimed"
"""A log record with this attribute is printed without its time."""
# Control characters but tabs and line feeds, the overrides of text direction, and lone surrogates.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def one_line(text: str) -> str:
    """`text` with line breaks and control characters spelled out, so it cannot forge a line or control a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def plain_text(text: str) -> str:
    """`text` with its line breaks, but with the characters that would control a terminal spelled out."""
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)


def write_text(text: str, stream: TextIO | None = None) -> None:
    """Print another program's text at once, as `plain_text`."""
    write_now(plain_text(text), stream)


def write_now(text: str, stream: TextIO | None = None) -> None:
    """Print at once, in whatever encoding `stream` has. The default is standard output."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", file=stream, flush=True)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        label = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        time = "" if hasattr(record, UNTIMED) else self.formatTime(record, "%Y-%m-%d %H:%M:%S ")
        return time + label + one_line(record.message)


def log_to_stderr() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    log = logging.getLogger("enfilade")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


@contextmanager
def notes_held_back() -> Iterator[None]:
    """While an answer is printed piece by piece, log lines below a warning wait for its end."""
    log, held = logging.getLogger("enfilade"), list[logging.LogRecord]()

    def passes(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            return True
        held.append(record)
        return False

    log.addFilter(passes)
    try:
        yield
    finally:
        log.removeFilter(passes)
        for record in held:
            log.handle(record)
