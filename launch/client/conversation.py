"""A conversation between standard input and a server. Only answers go to standard output."""

import logging
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from enfilade.launch.client.client import AccessDenied, Client
from enfilade.launch.client.completion import Completion, join
from enfilade.launch.client.http_client import HttpClient
from enfilade.launch.console import write_text
from enfilade.launch.server.limits import MAX_REQUEST_BYTES
from enfilade.runtime.errors import EnfiladeError, InvalidRequest

_log = logging.getLogger("enfilade")


class Conversation:
    """On a terminal, a turn that fails is left out and can be tried again. With piped input it ends the command."""

    def __init__(self, client: Client | HttpClient, system: str | None, **options: Any) -> None:
        self._client = client
        self._options = options
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, Any]] = []

    def run(self) -> None:
        status = self._client.status()  # A wrong address or key is found before anything is typed.
        if not sys.stdin.isatty():
            for line in _piped_lines():
                self._say(line)
            return
        _log.info("%s is %s. /clear starts again, and /exit or Ctrl-D leaves", status["model"], status["state"])
        for line in _typed_lines():
            if line.strip() == "/exit":
                return
            if line.strip() == "/clear":
                self._turns = []
                continue
            try:
                self._say(line)
            except AccessDenied:
                raise
            except EnfiladeError as error:
                _log.error("%s", error)

    def _say(self, text: str) -> None:
        if not text.strip():
            return
        turn = {"role": "user", "content": text}
        with closing(self._client.stream_chat([*self._opening, *self._turns, turn], **self._options)) as pieces:
            answer = join(_shown(pieces))
        self._turns += [turn, answer.message()]
        if answer.finish_reason == "length" and "max_tokens" not in self._options:
            _log.warning("The answer was cut short, because the context is full")


def _shown(pieces: Iterator[Completion]) -> Iterator[Completion]:
    """Passes the pieces on once they are printed. Reasoning goes to standard error."""
    reasoning = started = False
    try:
        for piece in pieces:
            started = True
            reasoning = reasoning or bool(piece.reasoning)
            write_text(piece.reasoning, sys.stderr)
            calls = "".join(f"\n{call.name}({call.arguments})" for call in piece.tool_calls)
            if reasoning and (piece.text or calls or piece.finish_reason):
                write_text("\n\n", sys.stderr)
                reasoning = False
            write_text(piece.text + calls)
            yield piece
    finally:
        if started:
            write_text("\n")


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  It gives `input` line editing and a history.
    while True:
        try:
            if sys.stdout.isatty():
                yield input("> ")
            else:
                write_text("> ", sys.stderr)
                yield input()
        except UnicodeDecodeError:
            _log.error("that line is not valid %s", sys.stdin.encoding)
        except EOFError:
            write_text("\n", sys.stderr)
            return


def _piped_lines() -> Iterator[str]:
    for number, line in enumerate(iter(lambda: sys.stdin.buffer.readline(MAX_REQUEST_BYTES), b""), 1):
        if len(line) == MAX_REQUEST_BYTES:
            raise InvalidRequest(f"line {number} is longer than a request may be, {MAX_REQUEST_BYTES >> 20} MiB")
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise InvalidRequest(f"line {number} is not UTF-8") from None
