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

_FORMAT = "enfilade-resume"
_VERSION = 2
_CONTEXT = "context"
_FIRST_RESULT = "first result"
"""The hash under this key ties a record to its output file, which someone may have replaced."""
_log = logging.getLogger("enfilade")
REPLACE = "give another output, or --no-resume to replace it"


@dataclass
class Earlier:
    """The results that need not be made again."""

    count: int = 0
    """The finished results at the top of the output, which stay where they are."""
    size: int = 0
    """Their bytes."""
    saved: dict[int, bytes] = field(default_factory=dict)
    """The finished results below a request that did not finish, by their index in the output."""
    failed: int = 0

    @property
    def total(self) -> int:
        return self.count + len(self.saved)


class Record:
    """The `.resume` file, which exists from a run's first result to its last.

    It identifies the run. It also keeps the results that a resumed run cuts from the output, to write them in order.
    """

    def __init__(self, output: Path, source: InputFile) -> None:
        self._output = output
        self._source = source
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

    def identify(self, parts: Mapping[str, str], unrecorded: Mapping[str, str]) -> None:
        """Add the hashes from `run_identity`, and refuse to resume a run whose hashes differ.

        `unrecorded` stand in for those that the earlier record lacks.
        """
        if self._earlier_run is not None:
            self._earlier_run = {**unrecorded, **self._earlier_run}
        self._run |= parts
        self._compare()

    def identify_context(self, tokens: int) -> None:
        """Answers are cut at the context, which an engine may shorten to fit its memory."""
        self._run[_CONTEXT] = str(tokens)
        earlier = (self._earlier_run or {}).get(_CONTEXT, str(tokens))
        if earlier != str(tokens):
            raise self._refusal(f"its unfinished run had --max-model-len {earlier}, and this one has {tokens}")

    def write(self, saved: dict[int, bytes], new_line: bytes) -> None:
        """Save the record. `new_line` is about to be written, and is hashed if it is the output's first."""
        self._run.setdefault(_FIRST_RESULT, _line_digest(new_line))
        results = {index: result.decode(errors="replace") for index, result in saved.items()}
        record = {"format": _FORMAT, "version": _VERSION, "run": self._run, "results": results}
        write_atomically(self._path, json.dumps(record), stat.S_IMODE(self._output.stat().st_mode))

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()

    def _read(self) -> tuple[Mapping[str, str] | str | None, dict[int, bytes]]:
        """The run's hashes and the saved results. Version 1 has a single hash, and no record gives None."""
        if not os.path.isfile(self._path):
            return None, {}
        with contextlib.suppress(ValueError, RecursionError, LookupError, AttributeError, TypeError):
            record = json.loads(self._path.read_bytes())
            run_type = {1: str, 2: dict}[record["version"]]
            if record["format"] == _FORMAT and isinstance(record["run"], run_type):
                return record["run"], {int(index): result.encode() for index, result in record["results"].items()}
        raise self._refusal(f"{self._path.name} is not a record that this version reads")

    def _compare(self) -> None:
        earlier = self._earlier_run or {}
        if changed := [name for name, digest in self._run.items() if earlier.get(name, digest) != digest]:
            raise self._refusal(f"its unfinished run differs in its {', '.join(changed)}")

    def _check_version_1(self, run: str, resume: bool | None, settings: str) -> None:
        """Version 1 records the model's name but not its weights, so the user must vouch for them with --resume."""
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
        """Match the output's lines with the input's requests, and find the results that can be kept.

        A kill can leave a torn line, which has no newline, and a machine's crash a line of zeros. After either, the
        lines can no longer be matched by position, so the rest of the output is ignored.
        """
        found = Earlier()
        in_step = True
        source = self._source
        with self._output.open("rb") as file:
            for index, (_, line) in enumerate(source):
                written = file.readline() if in_step else b""
                verdict = judge(written, line) if written.endswith(b"\n") else None
                in_step = verdict is not None
                is_torn = b'{"'.startswith(written[:2]) and not written.endswith(b"\n")
                is_zeroed = is_known and b"\0" in written
                if not (verdict or is_torn or is_zeroed):
                    raise self._refusal(f"its line {index + 1} is no result of this input")
                if index == 0 and verdict in ("done", "failed"):
                    self._run[_FIRST_RESULT] = _line_digest(written)
                    self._compare()
                if verdict not in ("done", "failed"):
                    verdict = judge(saved.get(index, b""), line)
                    if not verdict:
                        continue
                    found.saved[index] = saved[index]
                elif index == found.count:
                    found.count = index + 1
                    found.size += len(written)
                else:
                    found.saved[index] = written
                if verdict == "failed":
                    found.failed += 1
            if in_step and file.read(2**16).strip():
                raise self._refusal(f"it has more lines than {source.name} has requests")
        return found


def _line_digest(lines: bytes) -> str:
    return hashlib.sha256(lines.partition(b"\n")[0].rstrip()).hexdigest()
