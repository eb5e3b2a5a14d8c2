"""`python -m enfilade.runtime.replicas.child DESCRIPTOR SERVER_PID MODULE...` is an engine's process."""

import ctypes
import gc
import logging
import os
import pickle
import signal
import sys
import threading
import time
from importlib import import_module

from enfilade.runtime.replicas.link import HEARTBEAT_SECONDS, Link, LogRelay

_PR_SET_PDEATHSIG = 1


def main() -> None:
    descriptor, server_pid, *early_imports = sys.argv[1:]
    _end_with(int(server_pid))
    for number in (signal.SIGINT, signal.SIGTERM):  # A supervisor may signal every process, while the server drains.
        signal.signal(number, lambda *_: None)
    gc.set_threshold(*gc.get_threshold()[:2], 200)  # Imports would set off full collections that free nothing.
    link = Link(int(descriptor))
    serving = threading.Event()
    threading.Thread(target=_beat_until, args=(serving, link), name="enfilade-heartbeat", daemon=True).start()

    from enfilade.runtime.replicas.host import Host

    for module in early_imports:
        import_module(module)
    if not (data := sys.stdin.buffer.read()):
        return
    brief = pickle.loads(data)
    log = logging.getLogger("enfilade")
    log.handlers, log.propagate = [LogRelay(link)], False
    log.setLevel(brief.log_level)
    Host(link, brief).run(serving)
    sys.stdout.flush()
    os._exit(0)  # A rank's thread may be stuck in a step.


def _end_with(server_pid: int) -> None:
    """The connection's end is heard too, but not by a process that is frozen or stuck in native code."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != server_pid:
        sys.exit()


def _beat_until(serving: threading.Event, link: Link) -> None:
    while not serving.is_set():
        link.send("alive")
        time.sleep(HEARTBEAT_SECONDS)


if __name__ == "__main__":
    main()
