"""What an interrupted run has left: its output, and beside it the record that says which run that was."""

import contextlib
import hashlib
import json
import logging
import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from enfilade.launch.batch.input import InputFile
from enfilade.launch.batch.results import judge
from enfilade.launch.output import write_atomically
from enfilade.runtime.errors import ConfigError

_FORMAT, _VERSION = "enfilade-resume", 2
_CONTEXT, _FIRST_RESULT = "context", "first result"
"""The second ties a record to its output, which someone may have replaced."""
_log = logging.getLogger("enfilade")
REPLACE = "give another output, or --no-resume to replace it"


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

    def __init__(self, output: Path, source: InputFile) -> None:
        self._output, self._source = output, source
        self._path = output.with_name(output.name + ".resume")
        self._run = {"input": source.digest.hexdigest()}
        self._earlier_run: Mapping[str, str] | None = None

    @property
    def needs_identity(self) -> bool:
        """Whether the earlier results count only once `identify` has found them to be this run's."""
        return self._earlier_run is not None

    def earlier(self, resume: bool | None, version_1_settings: str) -> Earlier:
        """What the output holds. Unless `resume` is False, one that cannot be carried on is refused."""
        if resume is False:
            return Earlier()
        run, saved = self._read()
        is_empty = not (self._output.exists() and self._output.stat().st_size)
        if is_empty and not (saved and self._output.exists()):
            return Earlier()
        if run is None and not resume:
            raise ConfigError(f"{self._output} is there already, and is no unfinished run's; {REPLACE}")
        if isinstance(run, str):
            self._check_version_1(run, resume, version_1_settings)
        elif run is not None:
            self._earlier_run = run
            self._compare()
        else:
            _log.warning("%s has no record, so nothing shows that these weights and flags made it", self._output)
        return self._scan(saved, is_known=run is not None)

    def identify(self, parts: Mapping[str, str]) -> None:
        """Take all else that decides the results, and refuse earlier ones that were made otherwise."""
        self._run |= parts
        self._compare()

    def identify_context(self, tokens: int) -> None:
        """Answers are cut at the context, which an engine may shorten to fit its memory."""
        self._run[_CONTEXT] = str(tokens)
        if (earlier := (self._earlier_run or {}).get(_CONTEXT, str(tokens))) != str(tokens):
            raise self._refusal(f"its unfinished run had --max-model-len {earlier}, and this one has {tokens}")

    def write(self, saved: dict[int, bytes], new_line: bytes) -> None:
        """`new_line` is the next of the output, and perhaps its first."""
        self._run.setdefault(_FIRST_RESULT, _line_digest(new_line))
        results = {place: result.decode(errors="replace") for place, result in saved.items()}
        record = {"format": _FORMAT, "version": _VERSION, "run": self._run, "results": results}
        write_atomically(self._path, json.dumps(record), stat.S_IMODE(self._output.stat().st_mode))

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()

    def _read(self) -> tuple[Mapping[str, str] | str | None, dict[int, bytes]]:
        """The run, which version 1 has as one hash, and the saved results. With no record there is no run."""
        if not os.path.isfile(self._path):
            return None, {}
        with contextlib.suppress(ValueError, RecursionError, LookupError, AttributeError, TypeError):
            record = json.loads(self._path.read_bytes())
            if record["format"] == _FORMAT and isinstance(record["run"], {1: str, 2: dict}[record["version"]]):
                return record["run"], {int(place): result.encode() for place, result in record["results"].items()}
        raise self._refusal(f"{self._path.name} is not a record that this version reads")

    def _compare(self) -> None:
        earlier = self._earlier_run or {}
        if changed := [name for name, digest in self._run.items() if earlier.get(name, digest) != digest]:
            raise self._refusal(f"its unfinished run differs in its {', '.join(changed)}")

    def _check_version_1(self, run: str, resume: bool | None, settings: str) -> None:
        """Such a record knows the model only by how it was spelt, so it is for the user to vouch for the weights."""
        if run != hashlib.sha256(self._source.digest.digest() + ascii(settings).encode()).hexdigest():
            raise self._refusal("its unfinished run had another input or flags, or spelt the model otherwise")
        if not resume:
            raise ConfigError(
                f"{self._path.name} does not say which weights made {self._output}; "
                "give --resume if they and the flags are the same, or --no-resume to replace it"
            )

    def _refusal(self, cause: str) -> ConfigError:
        return ConfigError(f"cannot resume {self._output}: {cause}; {REPLACE}")

    def _scan(self, saved: dict[int, bytes], is_known: bool) -> Earlier:
        """A line with no end is torn. A crash of the machine can also leave one of zeros, and then places are lost."""
        found, in_step, source = Earlier(), True, self._source
        with self._output.open("rb") as file:
            for place, (_, line) in enumerate(source):
                written = file.readline() if in_step else b""
                verdict = judge(written, line) if written.endswith(b"\n") else None
                in_step = verdict is not None
                is_torn = b'{"'.startswith(written[:2]) and not written.endswith(b"\n")
                if not (verdict or is_torn or (is_known and b"\0" in written)):
                    raise self._refusal(f"its line {place + 1} is no result of this input")
                if place == 0 and verdict in ("done", "failed"):
                    self._run[_FIRST_RESULT] = _line_digest(written)
                    self._compare()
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
                raise self._refusal(f"it has more lines than {source.name} has requests")
        return found


def _line_digest(lines: bytes) -> str:
    return hashlib.sha256(lines.partition(b"\n")[0].rstrip()).hexdigest()
