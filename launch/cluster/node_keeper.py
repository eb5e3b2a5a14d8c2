"""`python -m enfilade.launch.cluster.node_keeper TEMP ADDRESS COMMAND...` keeps one node's `ray start` running.

Ray never takes back a node that it has dropped. So when Ray ends on a node that had joined, the keeper ends what is
left of it, waits until the head at ADDRESS answers, and starts it again. A head is not restarted. On SIGTERM the keeper
ends its descendants, and no other process.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from enfilade.parallel.ray.cluster import split_address
from enfilade.parallel.ray.compat import READY_FILE
from enfilade.parallel.ray.keeper import adopt_orphans, end_descendants
from enfilade.parallel.ray.records import process_identity

_POLL = 0.25
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0


def _unreachable(address: str) -> OSError | None:
    try:
        socket.create_connection(split_address(address), 5).close()
    except OSError as error:
        return error
    return None


def _reap(child: subprocess.Popen[bytes]) -> None:
    """Wait for the adopted orphans that have ended, or they would pile up as zombies."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid != child.pid:
            os.waitpid(ended.si_pid, 0)


def _run(command: list[str], ready: Path) -> bool:
    """Run Ray until it ends, and say whether it had come up."""
    ready.unlink(missing_ok=True)
    child, vital = subprocess.Popen(command), []
    while child.poll() is None and not ready.exists():
        time.sleep(_POLL)
    # `ray start --block` stays on when the raylet or the GCS exits cleanly, so they are watched too.
    with contextlib.suppress(psutil.Error):
        vital = [each.pid for each in psutil.Process(child.pid).children() if each.name() in ("raylet", "gcs_server")]
    while child.poll() is None and all(map(process_identity, vital)):
        _reap(child)
        time.sleep(_POLL)
    end_descendants()
    return ready.exists()


def keep_node(temp: str, address: str, command: list[str]) -> None:
    ready, head = Path(temp, READY_FILE), "--head" in command
    if not head and (error := _unreachable(address)):
        sys.exit(f"it cannot reach the head at {address} ({error.strerror or error})")
    adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        if not _run(command, ready) or head:
            return
        pause = _FIRST_PAUSE
        while True:
            print(f"{time.ctime()}: Ray has ended, and will rejoin {address} when it answers", flush=True)
            time.sleep(pause)
            while _unreachable(address):
                time.sleep(_FIRST_PAUSE)
            pause = _FIRST_PAUSE if _run(command, ready) else min(2 * pause, _LONGEST_PAUSE)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        end_descendants()


if __name__ == "__main__":
    keep_node(sys.argv[1], sys.argv[2], sys.argv[3:])
