"""Whether a rank's host is getting on with something, as opposed to waiting for its GPU, a peer or a lock."""

import contextlib
import os
import threading
from pathlib import Path

_THREADS = Path("/proc/self/task")
_STATE, _USER_TIME, _SYSTEM_TIME = 0, 11, 12
"""Fields of a thread's `stat` file, counted from the end of its name."""


class Activity:
    """It looks at Python's threads but the caller's. NCCL's own spin while they wait, so they would say nothing."""

    def __init__(self) -> None:
        self._ticks = 0

    def is_working(self) -> bool:
        """Whether a thread has run since the last call, or waits for a core or a disk, or a compiler is running."""
        if not _THREADS.exists():  # Only Linux tells.
            return True
        before, self._ticks, wants_to_run = self._ticks, 0, False
        for thread in threading.enumerate():
            if thread is not threading.current_thread():
                with contextlib.suppress(OSError):
                    fields = (_THREADS / str(thread.native_id) / "stat").read_bytes().rpartition(b")")[2].split()
                    self._ticks += int(fields[_USER_TIME]) + int(fields[_SYSTEM_TIME])
                    wants_to_run |= fields[_STATE] in (b"R", b"D")
        return wants_to_run or self._ticks != before or _has_children()


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
