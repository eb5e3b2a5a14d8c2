"""What an interrupted run has left: its output, and beside it the record that says which run that was."""

import contextlib
import json
import logging
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from enfilade.launch.jsonl.input import InputFile
from enfilade.launch.jsonl.results import judge
from enfilade.runtime.errors import ConfigError

_HEAD = {"format": "enfilade-resume", "version": 1}
_log = logging.getLogger("enfilade")


@dataclass
class Earlier:
    """The results that need not be made again."""

    count: int = 0
    """Those at the top of the output, which stay where they are."""
    size: int = 0
    """Their bytes."""
    saved: dict[int, bytes] = field(default_factory=dict)
    """Those below a request that did not finish, by their place in the output."""
    failed: int = 0

    @property
    def total(self) -> int:
        return self.count + len(self.saved)


class Record:
    """It is there from a run's first result to its last, and holds those that had to leave the output for a while."""

    def __init__(self, output: Path, run: str) -> None:
        self._output, self._run = output, run
        self._path = output.with_name(output.name + ".resume")

    def earlier(self, source: InputFile, resume: bool | None) -> Earlier:
        """With `resume`, the output is carried on or refused. With None, only if the record shows the same run."""
        try:
            saved = {} if resume is False else self._read()
        except ValueError as error:
            if resume:
                raise ConfigError(f"cannot resume {self._output}: {error}") from None
            _log.warning("%s will be replaced, not resumed: %s", self._output, error)
            return Earlier()
        if resume is False or (saved is None and not resume):
            return Earlier()
        return self._scan(source, saved or {}, is_known=saved is not None)

    def write(self, saved: dict[int, bytes]) -> None:
        results = {place: result.decode(errors="replace") for place, result in saved.items()}
        draft = self._path.with_name(self._path.name + "~")
        with draft.open("w") as file:
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                shutil.copymode(self._output, draft)
            json.dump(_HEAD | {"run": self._run, "results": results}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()

    def _read(self) -> dict[int, bytes] | None:
        if not os.path.isfile(self._path):
            return None
        try:
            record = json.loads(self._path.read_bytes())
            known = _HEAD.items() <= record.items()
            saved = {int(place): result.encode() for place, result in record["results"].items()}
        except (ValueError, RecursionError, LookupError, AttributeError):
            known = False
        if not known:
            raise ValueError(f"{self._path.name} is not a record that this version wrote")
        if record.get("run") != self._run:
            raise ValueError("its unfinished run had another input, model or flags")
        return saved

    def _scan(self, source: InputFile, saved: dict[int, bytes], is_known: bool) -> Earlier:
        """A line with no end is torn. A crash of the machine can also leave one of zeros, and then places are lost."""
        found, in_step = Earlier(), True
        with self._output.open("rb") as file:
            for place, (_, line) in enumerate(source):
                written = file.readline() if in_step else b""
                verdict = judge(written, line) if written.endswith(b"\n") else None
                in_step = verdict is not None
                if not (verdict or is_known or (b'{"'.startswith(written[:2]) and not written.endswith(b"\n"))):
                    raise ConfigError(f"cannot resume {self._output}: its line {place + 1} is no result of this input")
                if verdict not in ("done", "failed"):
                    if not (verdict := judge(saved.get(place, b""), line)):
                        continue
                    found.saved[place] = saved[place]
                elif place == found.count:
                    found.count, found.size = place + 1, found.size + len(written)
                else:
                    found.saved[place] = written
                found.failed += verdict == "failed"
            if in_step and file.read(2**16).strip():
                raise ConfigError(f"cannot resume {self._output}: it has more lines than {source.name} has requests")
        return found
