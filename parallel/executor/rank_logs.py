"""What ranks print, such as NCCL's messages or the trace of a crash, brought to the driver's log."""

import logging
import os
import sys
from collections.abc import Iterable
from pathlib import Path

_EXPECTED = "is connected to", "Setting the SM carveout", "An unbatched P2P op"
"""What Gloo and PyTorch print at every healthy start."""
_log = logging.getLogger("enfilade")


def print_to(path: Path) -> None:
    """In a rank: send all output, native code's too, to a file."""
    sys.stdout = sys.stderr = file = path.open("a", buffering=1, errors="backslashreplace")
    for descriptor in (1, 2):
        os.dup2(file.fileno(), descriptor)


class LogFile:
    """Reads the lines that are appended to a rank's log file."""

    def __init__(self, path: Path) -> None:
        self.path, self._read = path, 0
        path.touch()

    def new_lines(self) -> list[str]:
        try:
            with self.path.open("rb") as file:
                file.seek(self._read)
                text, newline, _ = file.read().rpartition(b"\n")
        except OSError:  # A cleaner of temporary files may have taken it.
            return []
        self._read += len(text + newline)
        return text.decode(errors="replace").splitlines()


class RankLog(LogFile):
    """A rank's log in the driver. A rank on the same machine prints here, so even the output of a crash arrives."""

    def __init__(self, rank: int, folder: str) -> None:
        super().__init__(Path(folder, f"rank-{rank}.log"))
        self._rank = rank

    def relay(self) -> None:
        self.show(self.new_lines())

    def show(self, lines: Iterable[str]) -> None:
        for line in lines:
            if line.strip() and not any(words in line for words in _EXPECTED):
                _log.warning("Rank %d printed: %s", self._rank, line)
