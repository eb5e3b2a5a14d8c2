"""The driver's end of the mask process. It starts one when it is first needed, and another whenever one ends."""

import logging
import os
import queue
import select
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import msgpack

PATIENCE = 10.0
"""The seconds that a compile, or the masks of one round, may take."""
_SILENCE = 60.0
"""A process that has jobs and says nothing for this long is stuck."""
_COMMAND = (sys.executable, "-P", "-m", "enfilade.runtime.sampling.mask_process")
_log = logging.getLogger("enfilade")


class Rules(NamedTuple):
    """What decides an answer's masks, apart from its tokens."""

    kind: str
    text: str
    after: str | None
    stop_ids: Sequence[int]
    min_tokens: int
    prefix: str | None = None


@dataclass(slots=True)
class Job:
    """The masks of one answer's next round. It has all that a new process needs to catch up."""

    rules: Rules
    tokens: list[int]
    start: int
    """Where the answer begins in `tokens`."""
    drafts: Sequence[int]
    on_done: Callable[[list[bytes], str | None], object]
    """Gets the masks and why the grammar failed, on another thread. With no masks, it has failed already."""
    suspect: bool = False
    """It was open when a process crashed. The next process runs it alone, so that a second crash has one cause."""


class MaskClient:
    """No method blocks. A key, from 1 up, names an answer, which has one job open at most."""

    def __init__(self, tokenizer_json: Callable[[], str], vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._lock = threading.Lock()
        self._open: dict[int, Job] = {}
        self._outbox: queue.SimpleQueue[tuple[int, Job | None] | None] | None = None  # None with no process.
        self._closed = False
        self.process: subprocess.Popen[bytes] | None = None

    def ask(self, key: int, job: Job) -> None:
        with self._lock:
            self._open[key] = job
            if self._outbox:
                self._outbox.put((key, job))
            else:
                self._start()

    def forget(self, key: int) -> None:
        with self._lock:
            if self._outbox:
                self._outbox.put((key, None))

    def close(self) -> None:
        """Open jobs fail, and so do later ones."""
        with self._lock:
            self._closed = True
            if self.process:
                self.process.kill()

    def _start(self) -> None:
        self._outbox = queue.SimpleQueue()
        for entry in self._open.items():
            self._outbox.put(entry)
        threading.Thread(target=self._serve, args=(self._outbox,), name="enfilade-masks", daemon=True).start()

    def _serve(self, outbox: queue.SimpleQueue[Any]) -> None:
        """Run one process until it ends. Then fail the jobs that are to blame, and start another for the rest."""
        try:
            fatal, crashed = self._run_process(outbox)
        except Exception as error:
            fatal, crashed = f"the mask process failed: {error}", False
        with self._lock:
            fatal = "the engine is shut down" if self._closed else fatal
            jobs = list(self._open.items())
            failed = []
            if fatal:
                failed = jobs
            elif crashed and jobs and jobs[0][1].suspect:
                failed = jobs[:1]  # Suspects run alone and in order, so the first one was running.
            for key, _ in failed:
                del self._open[key]
            for job in self._open.values():
                job.suspect |= crashed
            self._outbox = self.process = None
            if self._open:
                self._start()
        for _, job in failed:
            job.on_done([], fatal or "it crashes llguidance")

    def _run_process(self, outbox: queue.SimpleQueue[Any]) -> tuple[str | None, bool]:
        """Returns why no process can serve, if so, and whether this one crashed."""
        settings = self._tokenizer_json(), self._vocab_size, self._eos_ids, PATIENCE
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        pipe = subprocess.PIPE
        # In a session of its own, so that Ctrl-C leaves it to finish the answers of a server that drains.
        process = subprocess.Popen(_COMMAND, stdin=pipe, stdout=pipe, env=environment, start_new_session=True)
        assert process.stdin and process.stdout
        try:
            with self._lock:
                self.process = process
            threading.Thread(target=_write, args=(process.stdin, settings, outbox), daemon=True).start()
            fatal = None if self._closed else self._read(process.stdout.fileno())
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
        finally:
            process.kill()
            process.stdout.close()
            outbox.put(None)
        if (status := process.wait()) and not self._closed:
            _log.warning("The process that computes grammars' masks ended with status %d", status)
        return fatal, status != 0

    def _read(self, source: int) -> str | None:
        replies, poll = msgpack.Unpacker(), select.poll()
        poll.register(source, select.POLLIN)
        fatal: str | None = "the mask process did not start"
        while True:
            owed = bool(self._open)
            if not poll.poll(_SILENCE * 1000):
                if owed:
                    return fatal
            elif data := os.read(source, 2**16):
                replies.feed(data)
            else:
                return fatal
            for key, masks, failure in replies:
                if key == 0:
                    fatal = failure
                    continue
                with self._lock:
                    job = self._open.pop(key)
                job.on_done(masks, failure)


def _write(target: IO[bytes], settings: Any, outbox: queue.SimpleQueue[tuple[int, Job | None] | None]) -> None:
    """A process is told an answer's rules once, and after that only its new tokens."""
    told: dict[int, int] = {}  # How many of each answer's tokens the process has.
    with suppress(OSError), target:
        target.write(msgpack.packb(settings))
        while entry := outbox.get():
            key, job = entry
            if job:
                rules = None if key in told else job.rules
                tokens = job.tokens[told.get(key, job.start) :]
                told[key] = len(job.tokens)
                target.write(msgpack.packb((key, (job.suspect, rules, tokens, job.drafts))))
            elif told.pop(key, None) is not None:
                target.write(msgpack.packb((key, None)))
            if outbox.empty():
                target.flush()
