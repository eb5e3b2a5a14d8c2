"""Finding a cluster, and what `up` and `down` decide, with no Ray."""

import json
import os
import socket
import subprocess
import sys

import pytest

from enfilade.launch.cluster import lifecycle
from enfilade.launch.cluster.hostfile import Host, HostFile
from enfilade.launch.cluster.node import Node
from enfilade.launch.cluster.record import Record, locked, token_path
from enfilade.launch.cluster.ssh import HostError
from enfilade.parallel.errors import ConfigError, EnfiladeError
from enfilade.parallel.ray.cluster import find_cluster, find_token, restore_home
from enfilade.parallel.ray.gcs import speaks_http
from enfilade.parallel.ray.records import NODE, process_identity, write_record

A, B, C = "192.0.2.1", "192.0.2.2", "192.0.2.3"


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("ENFILADE_STATE_DIR", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delitem(sys.modules, "ray", raising=False)  # Another test may have connected this process.
    for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "RAY_AUTH_MODE"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


class Fleet:
    """Stands in for the agents."""

    def __init__(self):
        self.running, self.started, self.failing, self.torch = set(), [], set(), {}

    def exchange(self, host, request, children):
        action, ip = request["action"], host.address
        if (action, ip) in self.failing:
            raise HostError("it broke")
        if action == "start":
            self.running.add(ip)
            self.started.append(ip)
        elif action in ("stop", "ports"):
            self.running.discard(ip)
        return {
            "check": {"versions": {"torch": self.torch.get(ip, "2.13.0")}, "running": ip in self.running},
            "ports": [6379, 8265],
            "survey": [{"address": address} for address in self.running],
            "jobs": [{"id": "night\nly", "kind": "submitted", "state": "running", "command": "launch serve a/b ..."}],
        }.get(action)

    def up(self, *addresses):
        self.started.clear()
        lifecycle.bring_up(HostFile([Host(address) for address in addresses]) if addresses else None)
        return sorted(self.started)


@pytest.fixture
def fleet(monkeypatch):
    fleet = Fleet()
    monkeypatch.setattr("enfilade.launch.cluster.ssh._exchange", fleet.exchange)
    return fleet


def test_which_cluster_is_found(fleet, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", f"{B}:1")
    assert find_cluster(None) is None
    fleet.up(A)
    assert find_cluster(None) == f"{A}:6379"
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert [find_cluster(given) for given in (None, "local", C, f"{C}:2")] == [f"{B}:1", None, f"{C}:6379", f"{C}:2"]
    monkeypatch.setattr("enfilade.parallel.ray.cluster.connected_address", lambda: f"{C}:3")
    assert find_cluster(None) is None


@pytest.mark.parametrize(
    ("address", "message"),
    [(f"http://{A}:8265", "Jobs API"), (f"ray://{A}:10001", "Ray Client"), ("auto", "auto"), (f"{A}:x", "HOST:PORT")],
)
def test_a_wrong_kind_of_address_is_named(address, message):
    with pytest.raises(ConfigError, match=message):
        find_cluster(address)


def test_a_closed_port_fails_at_once():
    with socket.socket() as closed, pytest.raises(ConfigError, match="no Ray cluster answers"):
        closed.bind(("127.0.0.1", 0))
        speaks_http(f"127.0.0.1:{closed.getsockname()[1]}")


def test_the_recorded_token_goes_only_to_its_own_cluster(fleet, state):
    fleet.up(A)
    assert find_token(f"{A}:6379") == find_token(f"{A}:8265") == token_path().read_text()
    assert find_token(f"{A}:6380") is find_token(f"{B}:6379") is None
    assert {(state / name).stat().st_mode & 0o777 for name in ("token", "cluster.json")} == {0o600}


@pytest.mark.parametrize(
    ("text", "message"), [("{", "not a cluster record"), ('{"format": "enfilade-cluster", "version": 2}', "version 2")]
)
def test_an_unreadable_record_is_named(state, text, message):
    (state / "cluster.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        find_cluster(None)


def test_version_1_of_the_record_is_read(state):
    fields = {"id": "ab", "address": f"{A}:1", "jobs_url": f"http://{A}:2", "hosts": [{"address": A}], "leftovers": []}
    (state / "cluster.json").write_text(json.dumps({"format": "enfilade-cluster", "version": 1} | fields))
    assert Record.load() == Record("ab", f"{A}:1", f"http://{A}:2", [Host(A)])


def test_home_is_restored(monkeypatch):
    monkeypatch.setenv("ENFILADE_REAL_HOME", "/home/real")
    restore_home()
    restore_home()
    assert os.environ["HOME"] == "/home/real"


def test_up_starts_only_what_is_missing(fleet):
    assert fleet.up(A, B) == [A, B]
    assert fleet.up(A, B) == fleet.up() == []
    fleet.running.remove(B)
    assert fleet.up() == [B]
    assert fleet.up(A, C) == [C] and fleet.running == {A, C}
    fleet.running.remove(A)
    assert fleet.up() == [A, C]
    with pytest.raises(ConfigError, match="cluster down"):
        fleet.up(B)
    with locked(), pytest.raises(EnfiladeError, match="another"):
        fleet.up()


def test_different_versions_start_nothing(fleet):
    fleet.torch[B] = "2.11.0"
    with pytest.raises(ConfigError, match=f"{B} has torch 2.11.0, and the head has 2.13.0"):
        fleet.up(A, B)
    assert not fleet.started and Record.load() is None


def test_a_failed_up_takes_back_only_what_it_added(fleet):
    fleet.failing = {("start", C)}
    with pytest.raises(HostError, match=f"{C}: it broke"):
        fleet.up(A, B, C)
    assert not fleet.running and Record.load() is None and not token_path().exists()
    fleet.up(A)
    with pytest.raises(HostError):
        fleet.up(A, B, C)
    assert fleet.running == {A} and Record.load().hosts == [Host(A)]


def test_down_keeps_the_record_of_a_host_that_it_could_not_reach(fleet):
    fleet.up(A, B)
    fleet.failing = {("stop", B)}
    with pytest.raises(HostError, match=B):
        lifecycle.bring_down()
    assert fleet.running == {B} and find_cluster(None) is None
    assert fleet.up(C) == [C]
    fleet.failing = set()
    assert lifecycle.bring_down() == 2 and not fleet.running
    assert lifecycle.bring_down() == 0


def test_down_names_the_jobs_and_goes_on_without_the_jobs_api(fleet, caplog):
    caplog.set_level("INFO", "enfilade")
    fleet.up(A)
    lifecycle.bring_down()
    assert r"Ending job night\nly (submitted, running): launch serve a/b ..." in caplog.messages
    fleet.up(A)
    fleet.failing = {("jobs", A)}
    assert lifecycle.bring_down() == 1 and not fleet.running and "Could not list the jobs" in caplog.text


def test_stopping_spares_a_process_that_reused_the_id_and_ends_a_marked_orphan(state):
    folder, sleep = state / "nodes" / f"{state.name}-{A}", ["sleep", "600"]
    with subprocess.Popen(sleep) as other, subprocess.Popen(sleep, env={"ENFILADE_NODE": folder.name}) as orphan:
        try:
            fields = {"id": state.name, "address": f"{A}:1", "jobs_url": "", "temp": str(state / "temp")}
            write_record(folder, NODE, fields | {"pid": other.pid, "process": process_identity(other.pid) + "0"})
            assert find_cluster(None) is None
            Node(state.name, A).stop()
            assert other.poll() is None and orphan.poll() == -9 and not folder.exists()
        finally:
            other.kill()
            orphan.kill()
