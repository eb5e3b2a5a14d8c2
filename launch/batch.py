"""Runs a file of requests through an engine at full batch, and writes the results in the file's order."""

import contextlib
import logging
import queue
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from enfilade.launch.jsonl import InputFile, OutputFile, error_line, result_line
from enfilade.launch.prompter import Prompter
from enfilade.runtime.errors import EnfiladeError, EngineClosed, InvalidRequest, RankFailure
from enfilade.runtime.results import Output

MAX_HELD_BYTES = 2**28
"""Results wait for slower lines above them. With this much waiting, no new line starts."""
_PROGRESS_INTERVAL = 10.0
_log = logging.getLogger("enfilade")


@dataclass(slots=True)
class _Line:
    number: int
    answers: dict[int, Output] = field(default_factory=dict)
    unfinished: int = 0
    result: bytes | None = None


class Batch:
    def __init__(self, prompter: Prompter, source: InputFile, target: OutputFile) -> None:
        self._prompter, self._engine, self._source, self._target = prompter, prompter.engine, source, target
        self._unwritten: deque[_Line] = deque()
        self._ended: queue.SimpleQueue[_Line] = queue.SimpleQueue()  # A line, each time one of its answers ends.
        self._open_answers = self._held_bytes = self._written = self._failed = 0

    def run(self) -> int:
        """Returns the number of lines that failed. If the engine stops, what had finished is written all the same."""
        # An interrupt lands on this thread, and so never in the middle of a line.
        with ThreadPoolExecutor(1, "enfilade-batch") as pool:
            work, reported = pool.submit(self._work), time.monotonic()
            try:
                while not wait([work], 0.2).done:
                    if time.monotonic() > reported + _PROGRESS_INTERVAL:
                        _log.info("%d of %d results written", self._written, self._source.count)
                        reported = time.monotonic()
            except BaseException:
                self._engine.close()
                raise
        work.result()
        return self._failed

    def _work(self) -> None:
        limit = 2 * self._engine.capacity.max_num_seqs  # A full batch runs, and another is ready to take its rows.
        try:
            for number, request in self._source:
                self._start(number, request)
                self._write_ready()
                while self._open_answers >= limit or self._held_bytes > MAX_HELD_BYTES or not self._ended.empty():
                    self._collect()
            while self._open_answers:
                self._collect()
        except (RankFailure, EngineClosed) as cause:
            self._rescue(cause)
            raise

    def _start(self, number: int, fields: dict[str, Any]) -> None:
        line = _Line(number)

        def sink(piece: Output) -> None:
            if line.answers.setdefault(piece.index, piece) is not piece:
                line.answers[piece.index].extend(piece)
            if piece.finish_reason:
                self._ended.put(line)

        self._unwritten.append(line)
        try:
            request = self._prompter.request(**fields)
            self._engine.submit([request], sink, bounded=False)
        except InvalidRequest as error:
            self._fail(line, error)
        else:
            line.unfinished = request.params.n
            self._open_answers += line.unfinished

    def _collect(self) -> None:
        """Wait for one answer to end. Raises the engine's failure if that is what ended it."""
        line = self._ended.get()
        self._open_answers -= 1
        line.unfinished -= 1
        if line.unfinished:
            return
        answers = [line.answers.pop(index) for index in range(len(line.answers))]
        error = next((answer.error for answer in answers if answer.error), None)
        if isinstance(error, RankFailure | EngineClosed):
            raise error
        if error:
            self._fail(line, error)
        else:
            self._hold(line, result_line(answers))
        self._write_ready()

    def _fail(self, line: _Line, error: EnfiladeError) -> None:
        self._failed += 1
        _log.warning("%s, line %d: %s", self._source.name, line.number, error)
        self._hold(line, error_line(f"line {line.number}: {error}"))

    def _hold(self, line: _Line, result: bytes) -> None:
        line.result = result
        self._held_bytes += len(result)

    def _write_ready(self) -> None:
        while self._unwritten and (result := self._unwritten[0].result):
            self._target.write(result)
            self._unwritten.popleft()
            self._held_bytes -= len(result)
            self._written += 1

    def _rescue(self, cause: EnfiladeError) -> None:
        """Write up to the last line that finished. Those above it that did not keep their places, as errors."""
        while self._open_answers:
            with contextlib.suppress(RankFailure, EngineClosed):
                self._collect()
        while self._unwritten and not self._unwritten[-1].result:
            self._unwritten.pop()
        for line in self._unwritten:
            if not line.result:
                self._hold(line, error_line(f"line {line.number}: not finished: {cause}"))
        self._write_ready()
        _log.warning("Stopped with %d of %d lines written to %s", self._written, self._source.count, self._target.name)
