"""A private Ray for this process: on loopback, behind a token, and gone when the process is."""

import atexit
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from enfilade.parallel.errors import EnfiladeError

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # Or a head with statistics off still reports that they are off.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It would turn the program's SIGTERM into a stack dump and an abort.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Makes Ray use loopback. It is read when Ray is imported.
    "RAY_ENABLE_AUTO_CONNECT": "0",  # A stray call must never start a Ray with the default settings.
    "RAY_AUTH_MODE": "token",
}
_START_TIMEOUT = 120
_log = logging.getLogger("enfilade")
_lock = threading.Lock()


def connect_ray() -> Any:
    """The `ray` module, connected: to the program's own Ray if it has one, or else to a new private one."""
    with _lock:
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            return sys.modules["ray"]
        home = _make_home()
        os.environ.update(_SETTINGS, RAY_AUTH_TOKEN_PATH=str(home / "token"))
        os.environ.pop("RAY_AUTH_TOKEN", None)
        port, client_port = _free_ports()
        keeper = _start_head(home, port, client_port)
        atexit.register(_stop_head, keeper)
        try:
            import ray

            _await_head(keeper, home)
            _join(ray, port)
        except BaseException:
            _stop_head(keeper)
            raise
        return ray


def _join(ray: Any, port: int) -> None:
    """Connect, and leave the program its standard output and its SIGTERM handler."""
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # The program may have imported Ray before the settings.
    ray._private.worker.print_to_stdstream = lambda data, ignore_prefix: _log.debug("Ray says: %s", data["lines"])
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=f"127.0.0.1:{port}", logging_level=logging.ERROR, log_to_driver=False)
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _make_home() -> Path:
    # Ray makes Unix sockets under this folder, and their paths must be short.
    home = Path(tempfile.mkdtemp(prefix="enfilade-", dir=None if len(tempfile.gettempdir()) < 16 else "/tmp"))
    # Without this file in its HOME, a head asks the cloud metadata addresses about its host.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / "token").touch(mode=0o600)
    (home / "token").write_text(secrets.token_hex(32))
    return home


def _free_ports() -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


def _start_head(home: Path, port: int, client_port: int) -> subprocess.Popen[bytes]:
    head = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", "--disable-usage-stats"]
    head += [f"--port={port}", f"--temp-dir={home}", "--node-ip-address=127.0.0.1", "--include-dashboard=false"]
    head += ["--num-cpus=0", f"--object-store-memory={80 * 2**20}"]
    # No fixed ports, so that it can run beside another Ray. Its client server is unused, but cannot be turned off.
    head += [f"--ray-client-server-port={client_port}"]
    head += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
    # A private HOME hides packages that were installed for the user, so the import path goes along.
    env = os.environ | {"HOME": str(home), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    env |= {"RAY_memory_monitor_refresh_ms": "0"}  # Ray would end ranks when the machine's memory is nearly full.
    for name in ("RAY_ADDRESS", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"):  # A rank must see its own card only.
        env.pop(name, None)
    with (home / "head.log").open("wb") as log:
        keeper = [sys.executable, "-m", "enfilade.parallel.keeper", str(home), *head]
        return subprocess.Popen(keeper, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)


def _await_head(keeper: subprocess.Popen[bytes], home: Path) -> None:
    deadline = time.monotonic() + _START_TIMEOUT
    while not (home / "ray_current_cluster").exists():
        if keeper.poll() is not None or time.monotonic() > deadline:
            last_words = (home / "head.log").read_text(errors="replace").strip().rpartition("\n")[2]
            raise EnfiladeError(f"Ray did not start: {last_words or 'it timed out'}")
        time.sleep(0.05)


def _stop_head(keeper: subprocess.Popen[bytes]) -> None:
    assert keeper.stdin is not None
    if not keeper.stdin.closed:
        if "ray" in sys.modules and hasattr(sys.modules["ray"], "shutdown"):
            sys.modules["ray"].shutdown()
        # A byte, not only the end of the file: a forked child of this process may hold the pipe open.
        keeper.communicate(b"\n")
