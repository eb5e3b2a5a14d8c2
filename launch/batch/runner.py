"""Runs a file of requests through an engine at full batch, and writes the results in the file's order."""

import contextlib
import logging
import queue
import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import islice

from enfilade.launch.batch.input import InputFile, Line
from enfilade.launch.batch.output import OutputFile
from enfilade.launch.batch.progress import progress
from enfilade.launch.batch.prompter import Prompter
from enfilade.launch.batch.results import failure_line, unfinished_line
from enfilade.runtime.errors import EnfiladeError, EngineClosed, InvalidRequest, RankFailure
from enfilade.runtime.replicas.client import max_running
from enfilade.runtime.results import Output

MAX_HELD_BYTES = 2**28
"""Results wait for slower lines above them. With this much waiting, no new line starts."""
_log = logging.getLogger("enfilade")


@dataclass(slots=True)
class _Line:
    number: int
    request: Line
    answers: dict[tuple[int, str], Output] = field(default_factory=dict)
    make_result: Callable[[Sequence[Output]], bytes] | None = None
    unfinished: int = 0
    result: bytes | None = None


class Batch:
    def __init__(self, prompter: Prompter, source: InputFile, target: OutputFile) -> None:
        self._prompter = prompter
        self._engine = prompter.engine
        self._source = source
        self._target = target
        self._unwritten: deque[_Line] = deque()
        self._ended: queue.SimpleQueue[_Line] = queue.SimpleQueue()  # A line, each time one of its answers ends.
        self._open_answers = self._held_bytes = 0
        self._written = target.earlier.count
        self._done = target.earlier.total
        self._failed = target.earlier.failed

    def run(self) -> int:
        """Returns the number of lines that failed. If the engine stops, what had finished is written all the same."""
        to_terminal = self._target.name == "standard output" and sys.stdout.isatty()
        bar = self._engine.config.options.show_progress and not to_terminal
        tokens = self._tokens()
        # Another thread does the work. Ctrl-C interrupts only this one, and so never cuts a line that is being written.
        with progress(self._source.count, self._done, bar) as show, ThreadPoolExecutor(1, "enfilade-batch") as pool:
            work = pool.submit(self._work)
            try:
                while not wait([work], 0.2).done:
                    show(self._done, self._failed, self._tokens() - tokens)
            except BaseException:
                self._engine.close()
                raise
        work.result()
        return self._failed

    def _tokens(self) -> int:
        return self._engine.stats().generated_tokens

    def _work(self) -> None:
        limit = 2 * max_running(self._engine)  # A full batch runs, and another is ready to take its rows.
        try:
            for index, (number, request) in islice(enumerate(self._source), self._written, None):
                line = _Line(number, request)
                self._unwritten.append(line)
                if saved := self._target.earlier.saved.get(index):
                    self._hold(line, saved)
                else:
                    self._start(line, index)
                self._write_ready()
                while self._open_answers >= limit or self._held_bytes > MAX_HELD_BYTES or not self._ended.empty():
                    self._collect()
            while self._open_answers:
                self._collect()
        except (RankFailure, EngineClosed) as cause:
            self._rescue(cause)
            raise
        self._target.finish()

    def _start(self, line: _Line, index: int) -> None:
        def sink(piece: Output) -> None:
            key = (piece.index, piece.request_id)
            if key in line.answers:
                line.answers[key].extend(piece)
            else:
                line.answers[key] = piece
            if piece.finish_reason:
                self._ended.put(line)

        try:
            requests, line.make_result = self._prompter.job(line.request, index)
            self._engine.submit(requests, sink, bounded=False)
        except InvalidRequest as error:
            self._fail(line, error)
        else:
            line.unfinished = sum(request.params.n for request in requests)
            self._open_answers += line.unfinished

    def _collect(self) -> None:
        """Wait for one answer to end. Raises the engine's failure if that is what ended it."""
        line = self._ended.get()
        self._open_answers -= 1
        line.unfinished -= 1
        if line.unfinished:
            return
        answers = [line.answers.pop(index) for index in sorted(line.answers)]
        error = next((answer.error for answer in answers if answer.error), None)
        if isinstance(error, RankFailure | EngineClosed):
            raise error
        if error:
            self._fail(line, error)
        elif line.make_result:
            self._done += 1
            self._hold(line, line.make_result(answers))
        self._write_ready()

    def _fail(self, line: _Line, error: EnfiladeError) -> None:
        self._done += 1
        self._failed += 1
        _log.warning("%s, line %d: %s", self._source.name, line.number, error)
        self._hold(line, failure_line(line.number, line.request, error))

    def _hold(self, line: _Line, result: bytes) -> None:
        """Keep a result until it is written. Free its request, which `_held_bytes` does not count."""
        line.result = result
        line.request = Line()
        line.make_result = None
        self._held_bytes += len(result)

    def _write_ready(self) -> None:
        while self._unwritten and (result := self._unwritten[0].result):
            self._target.write(result)
            self._unwritten.popleft()
            self._held_bytes -= len(result)
            self._written += 1

    def _rescue(self, cause: EnfiladeError) -> None:
        """Write up to the last line that finished. Unfinished lines above it become errors, to keep the order."""
        while self._open_answers:
            with contextlib.suppress(RankFailure, EngineClosed):
                self._collect()
        while self._unwritten and not self._unwritten[-1].result:
            self._unwritten.pop()
        for line in self._unwritten:
            if not line.result:
                self._hold(line, unfinished_line(line.number, line.request, cause))
        self._write_ready()
        hint = ". The same command will resume" if self._target.can_resume else ""
        _log.warning(
            "Stopped with %d of %d lines written to %s%s", self._written, self._source.count, self._target.name, hint
        )
