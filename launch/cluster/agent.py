"""`python -m enfilade.launch.cluster.agent` does one thing on a host. The request is JSON on its standard input."""

import json
import os
import platform
import socket
import sys
from importlib import metadata
from typing import Any

from enfilade.launch.cluster.node import Node
from enfilade.launch.cluster.survey import survey
from enfilade.parallel.errors import EnfiladeError
from enfilade.parallel.ray.cluster import GCS_PORT, JOBS_PORT, is_here
from enfilade.parallel.ray.compat import count_gpus
from enfilade.parallel.ray.local_ray import ray_settings
from enfilade.parallel.ray.records import STATE_VARIABLE, state_folder

REPLY_MARK = "enfilade-reply: "  # A login script may print too.


def _version(package: str) -> str:
    try:
        return metadata.version(package).partition("+")[0]  # A head with no GPU may have torch's CPU build.
    except metadata.PackageNotFoundError:
        return "none"


def _free_port(ip: str, wanted: int | None, usual: int) -> int:
    for port in (wanted,) if wanted else (usual, 0):
        try:
            with socket.create_server((ip, port)) as server:
                return server.getsockname()[1]
        except OSError as error:
            cause = os.strerror(error.errno or 0)
    raise EnfiladeError(f"cannot listen on port {wanted or usual}: {cause}")


def _handle(request: dict[str, Any]) -> Any:
    os.environ[STATE_VARIABLE] = str(state_folder())
    os.environ.update(request["env"])
    os.environ.update(ray_settings(request["ip"], None))
    ip, slots, node = request["ip"], request["slots"], Node(request["id"], request["ip"])
    match request["action"]:
        case "check":
            if not is_here(ip):
                raise EnfiladeError("the machine that answered does not have this address (its login goes in `ssh`)")
            if slots and 0 < (gpus := count_gpus()) < slots:
                raise EnfiladeError(f"slots is {slots}, and it has {gpus} GPUs")
            versions = {name: _version(name.lower()) for name in ("Ray", "torch", "Enfilade")}
            return {"versions": {"Python": platform.python_version()} | versions, "running": node.is_running()}
        case "ports":
            node.stop()
            return [_free_port(ip, request["ray_port"], GCS_PORT), _free_port(ip, request["jobs_port"], JOBS_PORT)]
        case "start":
            return node.start(request["address"], request["jobs_url"], request["token"], slots, request["env"])
        case "stop":
            return node.stop()
        case "survey":
            if not node.is_running():
                raise EnfiladeError("the head is not running (`launch cluster up` starts it again)")
            return survey(request["address"])
        case "jobs":
            from enfilade.launch.cluster.job_list import list_jobs  # Its HTTP client is slow to import.

            return list_jobs(request["jobs_url"])
    raise EnfiladeError("it has another version of Enfilade")


def main() -> None:
    try:
        reply = {"result": _handle(json.load(sys.stdin))}
    except (EnfiladeError, OSError) as error:
        reply = {"error": str(error)}
    print(REPLY_MARK + json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
