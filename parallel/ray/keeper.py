"""`python -m enfilade.parallel.ray.keeper FOLDER COMMAND...` runs a command for as long as its own input stays silent.

The input is a pipe from the driver, which closes however the driver ends, SIGKILL included. The keeper then ends the
command's descendants, and no other process, and removes the folder.
"""

import contextlib
import ctypes
import select
import shutil
import subprocess
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """From here on, orphans stay this process's descendants."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.2)


def keep(folder: str, command: list[str]) -> None:
    adopt_orphans()
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    released = False
    while not released and child.poll() is None:
        released = bool(select.select([sys.stdin], [], [], 0.2)[0])
    end_descendants()
    if released:  # If the command failed, its logs stay.
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    keep(sys.argv[1], sys.argv[2:])
