"""Starts and stops one node of a cluster on this machine."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from enfilade.parallel.errors import EnfiladeError, last_line
from enfilade.parallel.ray.cluster import REAL_HOME_VARIABLE, is_loopback, split_address
from enfilade.parallel.ray.compat import CLI_MODULE, READY_FILE, count_gpus
from enfilade.parallel.ray.local_ray import (
    NODE_FLAGS,
    make_temp_folder,
    node_environment,
    remove_temp_folder,
)
from enfilade.parallel.ray.records import (
    NODE,
    is_running,
    process_identity,
    read_record,
    state_folder,
    write_private,
    write_record,
)

START_TIMEOUT = 240
_STOP_TIMEOUT = 20
_MARK = "ENFILADE_NODE"
_DEFAULTS = {
    # A silent node is dropped after about 20 s, and learns of it within 5 s of coming back.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_raylet_liveness_self_check_interval_ms": "5000",
    # Otherwise Ray starts an idle Python process for each CPU.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_JOB_STOP_WAIT_TIME_S": "60",  # Time for a server to drain. Ray's default is 3 s.
}


def adjust_start(parameters: Any, head: bool) -> None:
    """`ray start` calls this, to set what it has no flag for."""
    parameters.ray_client_server_port = None
    # These go to the raylet, and so to jobs and ranks. The dashboard keeps the private HOME, which it alone needs.
    parameters.env_vars = (parameters.env_vars or {}) | {"HOME": os.environ[REAL_HOME_VARIABLE]}


class Node:
    """Its folder holds its record, token and log, and is Ray's HOME. Hosts may share a state folder."""

    def __init__(self, cluster_id: str, ip: str) -> None:
        self._cluster_id, self._ip, self._name = cluster_id, ip, f"{cluster_id}-{ip}"
        self._folder = state_folder() / "nodes" / self._name

    def is_running(self) -> bool:
        return bool((record := read_record(self._folder, NODE)) and is_running(record))

    def start(self, address: str, jobs_url: str, token: str, slots: int | None, env: dict[str, str]) -> None:
        """Start afresh, and return once Ray is up. The node is the head if `address` is its own."""
        self.stop()
        flags = self._flags(address, jobs_url, slots)
        write_private(self._folder / "token", token)
        temp, log = make_temp_folder(), self._folder / "node.log"
        command = [sys.executable, "-P", "-m", "enfilade.launch.cluster.node_keeper", str(temp), address]
        command += [sys.executable, "-P", "-m", CLI_MODULE, "start", f"--temp-dir={temp}", *flags]
        with log.open("ab") as output:
            keeper = subprocess.Popen(
                command,
                env=self._environment(env),
                cwd=home if os.path.isdir(home := Path.home()) else "/",
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        record = {"id": self._cluster_id, "address": address, "jobs_url": jobs_url, "temp": str(temp)}
        write_record(self._folder, NODE, record | {"pid": keeper.pid, "process": process_identity(keeper.pid) or ""})
        deadline = time.monotonic() + START_TIMEOUT
        while not (temp / READY_FILE).exists():
            if keeper.poll() is not None:
                last_words = last_line(log.read_text(errors="replace")) if log.exists() else "stopped"
                raise EnfiladeError(f"Ray did not start: {last_words}")
            if time.monotonic() > deadline:
                raise EnfiladeError(f"Ray did not start in {START_TIMEOUT} s")
            time.sleep(0.1)

    def stop(self) -> None:
        """End the keeper's descendants. If the keeper was killed, they are known by the mark in their environment."""
        if not self._folder.exists():
            return
        record, deadline = read_record(self._folder, NODE), time.monotonic() + _STOP_TIMEOUT
        with contextlib.suppress(psutil.NoSuchProcess):
            if record and is_running(record):
                keeper = psutil.Process(record["pid"])
                keeper.terminate()
                keeper.resume()
                while is_running(record) and time.monotonic() < deadline - _STOP_TIMEOUT / 2:
                    time.sleep(0.05)
        while left := self._marked():
            if time.monotonic() > deadline:
                raise EnfiladeError(f"process {min(process.pid for process in left)} does not end")
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.1)
        if record:
            remove_temp_folder(Path(record["temp"]))
        shutil.rmtree(self._folder, ignore_errors=True)

    def _marked(self) -> set[psutil.Process]:
        found = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == self._name:
                    found |= {process, *process.children(recursive=True)}
        return {process for process in found if process.pid != os.getpid() and process_identity(process.pid)}

    def _flags(self, address: str, jobs_url: str, slots: int | None) -> list[str]:
        cpus = max(8, len(os.sched_getaffinity(0)))
        if slots != 0 and (present := count_gpus()):
            gpus = slots or present
        else:
            gpus = 0
            cpus = cpus if slots is None else slots
        flags = ["--block", f"--node-ip-address={self._ip}", f"--num-cpus={cpus}", f"--num-gpus={gpus}", *NODE_FLAGS]
        head, port = split_address(address)
        if head != self._ip:
            return [*flags, f"--address={address}"]
        flags += ["--head", f"--port={port}", "--disable-usage-stats", "--include-dashboard=true"]
        return [*flags, f"--dashboard-host={self._ip}", f"--dashboard-port={jobs_url.rpartition(':')[2]}"]

    def _environment(self, given: dict[str, str]) -> dict[str, str]:
        launch = self._folder / "bin" / "launch"
        write_private(launch, f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m enfilade.launch "$@"\n')
        launch.chmod(0o700)
        env = _DEFAULTS | ({"GLOO_SOCKET_IFNAME": "lo"} if is_loopback(self._ip) else {})
        env |= node_environment(self._folder, self._ip)
        env["PATH"] = os.pathsep.join([str(launch.parent), os.path.dirname(sys.executable), *os.get_exec_path()])
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [given.get("PYTHONPATH"), env["PYTHONPATH"]]))
        return env | {
            _MARK: self._name,
            REAL_HOME_VARIABLE: str(Path.home()),
            "RAY_START_HOOK": f"{__name__}.{adjust_start.__name__}",
            "SPT_NOENV": "1",  # A worker's new process title would overwrite its environment, and so _MARK.
        }
