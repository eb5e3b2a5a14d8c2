"""Connects to Ray: a cluster, or a private one on loopback, behind a token, and gone when this process is."""

import atexit
import logging
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from enfilade.parallel.errors import ConfigError, EnfiladeError, first_line, last_line
from enfilade.parallel.ray import compat
from enfilade.parallel.ray.cluster import connected_address, recorded_token, resolve, same_address, split_address
from enfilade.parallel.ray.gcs import check_joinable
from enfilade.parallel.ray.handover import ParentRay, parent_ray

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # Or a head with statistics off still reports that they are off.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It would turn the program's SIGTERM into a stack dump and an abort.
    "RAY_ENABLE_AUTO_CONNECT": "0",  # A stray call must never start a Ray with the default settings.
}
NODE_FLAGS = (
    f"--object-store-memory={80 * 2**20}",
    "--dashboard-agent-listen-port=0",
    "--min-worker-port=0",
    "--max-worker-port=0",
)
"""Flags of every `ray start`. Steps bypass the object store, and free ports let a node run beside another Ray."""
_CLUSTER_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # 0 makes Ray use loopback. It is read when Ray is imported.
_START_TIMEOUT = 120
_GRPC_NOTE = re.compile(r"^I\d{4} .*", re.MULTILINE)
"""What gRPC logs as its connections close, which may follow the error that ended Ray."""
_TEMP = "ray"
_log = logging.getLogger("enfilade")
_lock = threading.Lock()


class HeadSize(NamedTuple):
    """What a private Ray needs if it runs the program's own tasks and actors. Ranks need neither."""

    cpus: int
    object_store_bytes: int


def connect_ray(address: str | None = None, size: HeadSize | None = None) -> Any:
    """The `ray` module, connected to the cluster at HOST:PORT.

    With no address it is connected to the program's own Ray, or the one that its parent process handed over, or else
    to a new private one, of that `size`.
    """
    with _lock:
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            if address is not None and not same_address(address, connected := connected_address() or ""):
                raise ConfigError(f"this process already uses the Ray at {connected}, so it cannot join {address}")
            return sys.modules["ray"]
        if (parent := parent_ray()) and (address is None or same_address(address, parent.address)):
            return _join_parent(parent)
        if address is not None:
            return _join_cluster(address)
        home = _make_home()
        os.environ.update(ray_settings("127.0.0.1", home / "token"))
        os.environ.pop("RAY_AUTH_TOKEN", None)
        port, client_port = _free_ports()
        keeper = _start_head(home, port, client_port, size)
        atexit.register(_stop_head, keeper)
        try:
            import ray

            _await_head(keeper, home)
            # Ray's own processes have a private HOME, and the program's workers get the real one.
            workers = {"runtime_env": {"env_vars": {"HOME": str(Path.home())}}} if size else {}
            _join(ray, f"127.0.0.1:{port}", None, **workers)
        except BaseException:
            _stop_head(keeper)
            raise
        return ray


def ray_settings(ip: str, token: Path | None) -> dict[str, str]:
    """The variables of every Ray process whose head is at `ip`. With no token file, authentication is left as set."""
    settings = _SETTINGS | {_CLUSTER_VARIABLE: str(int(ip != "127.0.0.1"))}
    return settings | ({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(token)} if token else {})


def node_environment(home: Path, ip: str) -> dict[str, str]:
    """Make `home`, which holds the token, fit to be the HOME of `ray start`, and return that command's variables."""
    # Without this file in its HOME, a head asks the cloud metadata addresses about its host.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    # A private HOME hides packages that were installed for the user, so the import path goes along.
    env = os.environ | {"HOME": str(home), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    env |= ray_settings(ip, home / "token")
    env |= {"RAY_memory_monitor_refresh_ms": "0"}  # Ray would end ranks when the machine's memory is nearly full.
    return {name: value for name, value in env.items() if name not in ("RAY_ADDRESS", "RAY_AUTH_TOKEN")}


def make_temp_folder() -> Path:
    """A path for Ray's `--temp-dir`. Ray opens that folder to every user, so its parent is new and private."""
    # Ray makes Unix sockets under this folder, and their paths must be short.
    private = tempfile.mkdtemp(prefix="enfilade-", dir=None if len(tempfile.gettempdir()) < 12 else "/tmp")
    (temp := Path(private, _TEMP)).mkdir()
    return temp


def remove_temp_folder(temp: Path) -> None:
    """Remove it with its private parent. A stored node record may name a folder that has no such parent."""
    shutil.rmtree(temp.parent if temp.name == _TEMP else temp, ignore_errors=True)


def _join_cluster(address: str) -> Any:
    host, port = split_address(address)
    ip = resolve(host)
    token = recorded_token(f"{host}:{port}")
    os.environ.update(ray_settings(ip, token))
    if token:
        os.environ.pop("RAY_AUTH_TOKEN", None)
    node = check_joinable(f"{host}:{port}")
    import ray

    try:
        _join(ray, f"{ip}:{port}", node)
    except (ConnectionError, RuntimeError) as error:
        cause = first_line(error.__cause__ or error)
        raise ConfigError(f"could not join the Ray cluster at {address}: {cause}") from error
    return ray


def _join_parent(parent: ParentRay) -> Any:
    os.environ.update(_SETTINGS | {_CLUSTER_VARIABLE: str(int(parent.multi_node))})
    import ray

    _join(ray, parent.address, parent.node_ip, runtime_env=parent.runtime_env)
    return ray


def _join(ray: Any, address: str, node_ip: str | None = None, **options: Any) -> None:
    """Connect, without letting Ray take over the program's standard output or its SIGTERM handler."""
    compat.reload_settings(ray, multi_node=os.environ[_CLUSTER_VARIABLE] == "1")
    compat.redirect_messages(ray, lambda lines: _log.debug("Ray says: %s", lines))
    options |= compat.node_options(node_ip)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False, **options)
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _make_home() -> Path:
    home = make_temp_folder().parent
    (home / "token").touch(mode=0o600)
    (home / "token").write_text(secrets.token_hex(32))
    return home


def _free_ports() -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


def _start_head(home: Path, port: int, client_port: int, size: HeadSize | None) -> subprocess.Popen[bytes]:
    head = [sys.executable, "-m", compat.CLI_MODULE, "start", "--head", "--block", "--disable-usage-stats"]
    head += [f"--port={port}", f"--temp-dir={home / _TEMP}", "--node-ip-address=127.0.0.1", "--include-dashboard=false"]
    head += ["--num-cpus=0", *NODE_FLAGS]
    if size:  # The later flags win.
        head += [f"--num-cpus={size.cpus}", f"--object-store-memory={size.object_store_bytes}"]
    head += [f"--ray-client-server-port={client_port}"]  # That server is unused, but cannot be turned off.
    env = node_environment(home, "127.0.0.1")
    with (home / "head.log").open("wb") as log:
        keeper = [sys.executable, "-m", "enfilade.parallel.ray.keeper", str(home), *head]
        return subprocess.Popen(keeper, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)


def _await_head(keeper: subprocess.Popen[bytes], home: Path) -> None:
    deadline = time.monotonic() + _START_TIMEOUT
    while not (home / _TEMP / compat.READY_FILE).exists():
        if keeper.poll() is not None or time.monotonic() > deadline:
            last_words = last_line(_GRPC_NOTE.sub("", (home / "head.log").read_text(errors="replace")))
            raise EnfiladeError(f"Ray did not start: {last_words or 'it timed out'}")
        time.sleep(0.05)


def _stop_head(keeper: subprocess.Popen[bytes]) -> None:
    assert keeper.stdin is not None
    if not keeper.stdin.closed:
        if "ray" in sys.modules and hasattr(sys.modules["ray"], "shutdown"):
            sys.modules["ray"].shutdown()
        # A byte, not only the end of the file: a forked child of this process may hold the pipe open.
        keeper.communicate(b"\n")
