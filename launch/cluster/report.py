"""What `launch cluster status` and `up` print."""

import logging
import os
import shlex
from typing import Any

from enfilade.launch.cluster.job_list import list_jobs
from enfilade.launch.cluster.jobs import find_jobs_url
from enfilade.launch.cluster.record import Record, token_path
from enfilade.launch.cluster.ssh import ask_all
from enfilade.launch.cluster.survey import survey
from enfilade.launch.console import one_line
from enfilade.launch.output import table
from enfilade.parallel.errors import EnfiladeError
from enfilade.parallel.ray.cluster import find_cluster, recorded_jobs_url

_LONGEST_TEXT = 100
_log = logging.getLogger("enfilade")


def cluster_status(ray_address: str | None) -> dict[str, Any]:
    """The recorded cluster is asked through its head's login, so its ports need not be open to this machine."""
    record = None if ray_address else Record.load()
    if record and record.hosts:
        address, jobs_url = record.address, record.jobs_url
        nodes = ask_all(record.hosts[:1], "survey", id=record.id, address=address)[0]
        found = {node["address"] for node in nodes}
        gone = {"head": False, "state": "gone", "device": None, "slots": 0, "used": 0}
        nodes += [{"address": host.address} | gone for host in record.hosts if host.address not in found]
    elif address := find_cluster(ray_address):
        jobs_url, nodes = recorded_jobs_url(address), survey(address)
    elif record:
        left = ", ".join(host.address for host in record.leftovers)
        raise EnfiladeError(f"no cluster is up, and `launch cluster down` has yet to reach {left}")
    else:
        raise EnfiladeError("no cluster is up; `launch cluster up` starts one")
    header = {"format": "enfilade-cluster-status", "version": 1}
    return header | {"address": address, "jobs_url": jobs_url, "nodes": nodes}


def find_jobs(ray_address: str | None) -> list[dict[str, Any]] | None:
    """The cluster's jobs, or None with a warning: the rest of a cluster works without its Jobs API."""
    record = None if ray_address else Record.load()
    try:
        if record and record.hosts:
            return ask_all(record.hosts[:1], "jobs", id=record.id, jobs_url=record.jobs_url)[0]
        return list_jobs(find_jobs_url(ray_address))
    except EnfiladeError as error:
        _log.warning("Could not list the jobs: %s", error)
        return None


def describe_job(job: dict[str, Any]) -> str:
    return f"{_as_text(job['id'])} ({job['kind']}, {job['state']}): {_as_text(job['command'])}"


def _as_text(text: str) -> str:
    """A user's text as one short line, which cannot control a terminal."""
    line = one_line(text)
    return line if len(line) <= _LONGEST_TEXT else f"{line[: _LONGEST_TEXT - 3]}..."


def render(status: dict[str, Any]) -> str:
    rows = [["node", "role", "state", "device", "slots", "used"]]
    for node in status["nodes"]:
        role = "head" if node["head"] else "worker"
        device = node["device"] if node["slots"] else "-"
        rows.append([node["address"], role, node["state"], device, str(node["slots"]), f"{node['used']:g}"])
    jobs = f", with its Jobs API at {status['jobs_url']}" if status["jobs_url"] else ""
    lines = [f"The cluster is at {status['address']}{jobs}.", table(rows)]
    if status.get("jobs") is not None:
        lines += [f"Job {describe_job(job)}" for job in status["jobs"]] or ["No job is running."]
    return "\n".join(lines)


def shell_lines(record: Record) -> str:
    """What a shell needs so that Ray's own commands reach the cluster."""
    variables = {"RAY_ADDRESS": record.address, "RAY_API_SERVER_ADDRESS": record.jobs_url}
    variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(token_path())}
    loopback = record.hosts[0].address == "127.0.0.1"
    if loopback or "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" in os.environ:
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = str(int(not loopback))
    lines = [f"export {name}={shlex.quote(str(value))}" for name, value in variables.items()]
    if "RAY_AUTH_TOKEN" in os.environ:
        lines.append("unset RAY_AUTH_TOKEN")
    return "\n".join(lines)
