"""What the command says on standard error. Standard output is kept for results."""

import logging
import sys


def one_line(text: str) -> str:
    """`text` with line breaks and control characters spelled out, so it cannot forge a line or steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        label = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return label + one_line(record.message)


def log_to_stderr() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    log = logging.getLogger("enfilade")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
