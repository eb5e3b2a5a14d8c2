"""Runs the agent on hosts: over SSH, or directly on this machine. All that it is told goes by its standard input."""

import getpass
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from enfilade.launch.cluster.agent import REPLY_MARK
from enfilade.launch.cluster.hostfile import Host
from enfilade.launch.cluster.node import START_TIMEOUT
from enfilade.parallel.errors import EnfiladeError, last_line
from enfilade.parallel.ray.cluster import is_here

_AGENT = "-P", "-m", "enfilade.launch.cluster.agent"
_OPTIONS = "BatchMode=yes", "StrictHostKeyChecking=yes", "ConnectTimeout=10", "ServerAliveInterval=5"
_AT_ONCE = 32
_TIMEOUT = 120


class HostError(EnfiladeError):
    """A host could not be reached, or could not do what it was asked."""


def agent_command(host: Host) -> list[str]:
    python = host.python or sys.executable
    needs_login = host.ssh or host.port or host.user not in (None, getpass.getuser())
    if not needs_login and is_here(host.address):
        return [os.path.expanduser(python), *_AGENT]
    command = ["ssh", "-T", *(f"-o{option}" for option in _OPTIONS)]
    for flag, value in (("-F", host.ssh_config), ("-i", host.identity_file), ("-l", host.user), ("-p", host.port)):
        if value:
            command += [flag, str(value)]
    home = "~/" if python.startswith("~/") else ""
    remote = home + shlex.join([python.removeprefix(home), *_AGENT])
    return [*command, "--", host.ssh or host.name or host.address, remote]


def ask_each(hosts: Sequence[Host], action: str, **fields: Any) -> list[Any]:
    """Each host's reply, or its HostError."""
    children: list[subprocess.Popen[bytes]] = []

    def ask_one(host: Host) -> Any:
        request = {"action": action, "ip": host.address, "slots": host.slots, "env": host.env} | fields
        try:
            return _exchange(host, request, children)
        except (HostError, OSError) as error:
            return HostError(f"{host.address}: {error}")

    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        return list(pool.map(ask_one, hosts))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for child in children:
            child.kill()


def ask_all(hosts: Sequence[Host], action: str, **fields: Any) -> list[Any]:
    """Each host's reply. If any fail, one error names them all."""
    replies = ask_each(hosts, action, **fields)
    if errors := [str(reply) for reply in replies if isinstance(reply, HostError)]:
        raise HostError("; ".join(errors))
    return replies


def _exchange(host: Host, request: dict[str, Any], children: list[subprocess.Popen[bytes]]) -> Any:
    command, env, pipe = agent_command(host), dict(os.environ), subprocess.PIPE
    if command[0] == sys.executable:
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    timeout = _TIMEOUT + (START_TIMEOUT if request["action"] == "start" else 0)
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=env) as child:
        children.append(child)
        try:
            output, errors = child.communicate(json.dumps(request).encode(), timeout)
        except subprocess.TimeoutExpired:
            child.kill()
            raise HostError(f"no answer in {timeout} s") from None
    _, marked, rest = output.decode(errors="replace").rpartition(REPLY_MARK)
    if not (marked and "\n" in rest):
        raise HostError(_explain(host, child.returncode, errors.decode(errors="replace")))
    reply = json.loads(rest.partition("\n")[0])
    if "error" in reply:
        raise HostError(reply["error"])
    return reply["result"]


def _explain(host: Host, code: int, errors: str) -> str:
    last = last_line(errors).rstrip(".") or f"exit code {code}"
    if "Host key verification failed" in errors:
        return "its SSH host key is unknown or has changed (check it, and log in once with ssh)"
    if code in (126, 127):
        return f"cannot run {host.python or sys.executable} (set `python` to one that has Enfilade)"
    if "No module named" in last and "enfilade" in last:
        return f"{host.python or sys.executable} has no Enfilade, or an older one (install it, or set `python`)"
    if "Permission denied (" in last:
        return f"{last} (the login must work with a key and no prompt)"
    return last
