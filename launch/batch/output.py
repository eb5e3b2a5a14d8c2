"""Writes results, to a new file or to the end of what an interrupted run wrote."""

import contextlib
import fcntl
import logging
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from enfilade.launch.batch.input import InputFile
from enfilade.launch.batch.resume import REPLACE, Earlier, Record
from enfilade.runtime.errors import ConfigError, EnfiladeError

_log = logging.getLogger("enfilade")


class OutputFile:
    """A file that is neither made nor changed until its first line is written."""

    def __init__(self, path: str, source: InputFile, resume: bool | None = None, version_1_settings: str = "") -> None:
        """`resume` and `version_1_settings` decide, in `Record.earlier`, whether earlier results are kept."""
        self.name = "standard output" if path == "-" else path
        self.earlier = Earlier()
        self.record: Record | None = None
        """What lets the run be resumed. Only a regular file has one."""
        self._path = path
        self._may_replace = resume is False
        self._file: int | None = None
        self._begun = self._is_new = False
        try:
            with self._errors(ConfigError):
                self._check(source, resume)
                if self.record:
                    self.earlier = self.record.earlier(resume, version_1_settings)
        except BaseException:
            self.close()
            raise

    @property
    def can_resume(self) -> bool:
        return self.record is not None and (self._begun or self.earlier.total > 0)

    def write(self, line: bytes) -> None:
        with self._errors(EnfiladeError):
            file = self._begin(line)
            while line:
                line = line[os.write(file, line) :]

    def finish(self) -> None:
        """Every result is written, so there is nothing to resume."""
        if self.record:
            with self._errors(EnfiladeError):
                os.fsync(self._open())
            self.record.remove()

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _check(self, source: InputFile, resume: bool | None) -> None:
        record = Record(Path(os.path.realpath(self._path)), source)
        try:
            found = os.stat(1 if self._path == "-" else self._path)
        except FileNotFoundError:
            os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT))
            os.remove(os.path.realpath(self._path))  # The path may be a link to a file that is not there yet.
            self.record = record
            self._is_new = True
            return
        if stat.S_ISREG(found.st_mode) and os.path.samestat(found, source.identity):
            raise ConfigError(f"{self.name} is the input too; give another output")
        if self._path != "-" and stat.S_ISREG(found.st_mode):
            self.record = record
            self._open()
        elif resume:
            raise ConfigError(f"--resume needs --output to be a file, and {self.name} is not")
        elif not stat.S_ISFIFO(found.st_mode):  # Opening a pipe would block until it has a reader.
            self._open()

    def _open(self) -> int:
        if self._file is None:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            self._file = os.dup(1) if self._path == "-" else os.open(self._path, flags, 0o666)
            if self.record:
                _lock(self._file, self.name)
        return self._file

    def _begin(self, line: bytes) -> int:
        """Open the file. Before the first line, also write the record, and cut off what an earlier run left unfinished.

        In this order, a kill between any two steps leaves the record true and every finished result on the disk.
        """
        file = self._open()
        if self.record and not self._begun:
            if self._is_new and not self._may_replace and os.fstat(file).st_size:
                raise ConfigError(f"{self.name} was written by another program while the model loaded; {REPLACE}")
            if not self.earlier.total:
                self.record.remove()
                os.ftruncate(file, 0)
            try:
                self.record.write(self.earlier.saved, line)
            except ConfigError as error:
                if self.earlier.saved:
                    raise EnfiladeError(str(error)) from None
                _log.warning("%s; if this run is interrupted, it will need --resume", error)
            os.ftruncate(file, self.earlier.size)
        self._begun = True
        return file

    @contextlib.contextmanager
    def _errors(self, kind: type[EnfiladeError]) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise  # The reader has had enough, which needs no message.
        except OSError as error:
            raise kind(f"cannot write {self.name}: {error.strerror}") from None


def _lock(file: int, name: str) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(f"another run is writing {name}") from None
    except OSError:
        _log.debug("The file system of %s has no locks", name)
