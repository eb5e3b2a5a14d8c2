"""What ranks print, such as NCCL's messages or the trace of a crash, brought to the driver's log."""

import logging
import os
import sys
from pathlib import Path

_log = logging.getLogger("enfilade")


def print_to(path: Path) -> None:
    """In a rank: send all output, native code's too, to a file."""
    sys.stdout = sys.stderr = file = path.open("a", buffering=1, errors="backslashreplace")
    for descriptor in (1, 2):
        os.dup2(file.fileno(), descriptor)


class RankLog:
    """In the driver: follows that file."""

    def __init__(self, rank: int, folder: str) -> None:
        self.path, self._rank, self._read = Path(folder, f"rank-{rank}.log"), rank, 0
        self.path.touch()

    def relay(self) -> None:
        """Log the whole lines that are new."""
        try:
            with self.path.open("rb") as file:
                file.seek(self._read)
                text, newline, _ = file.read().rpartition(b"\n")
        except OSError:  # A cleaner of temporary files may have taken it.
            return
        self._read += len(text + newline)
        for line in text.decode(errors="replace").splitlines():
            if line.strip() and "is connected to" not in line:  # Gloo greets each communicator so.
                _log.warning("Rank %d printed: %s", self._rank, line)
