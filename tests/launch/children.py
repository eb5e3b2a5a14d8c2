"""The command as a child process."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests.waiting import eventually

ROOT = Path(__file__).resolve().parents[2]


class Child:
    """It leads a process group, as a shell's job does. `under` is a command that runs it, such as strace."""

    def __init__(self, folder, *arguments, module="enfilade.launch", under=()):
        self._log = folder / f"{module}.log"
        with self._log.open("wb") as log:
            command = [*under, sys.executable, "-m", module, *map(str, arguments)]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def until(self, condition):
        def met():
            assert self.process.poll() is None, self.log
            return condition()

        return eventually(met, 300)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stop(self, number):
        """Signal the group, and check that it ends with its descendants and without a stack trace."""
        descendants = self.descendants()
        os.killpg(self.process.pid, number)
        assert self.process.wait(60) == 128 + number, self.log
        eventually(lambda: not any(map(alive, descendants)), 30)
        assert "Traceback" not in self.log and "***" not in self.log, self.log

    def close(self):
        self.process.kill()
        self.process.wait()


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
