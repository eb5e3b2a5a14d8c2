"""`launch cluster` on real hosts, over SSH."""

import json
import os
import re
import shutil
import signal
import sys
import time

import pytest

from tests.cluster.hosts import LAUNCH, network
from tests.launch.test_loopback import outside_calls
from tests.waiting import eventually

pytestmark = pytest.mark.full

JOIN = """
import platform, sys
from enfilade.parallel.errors import ConfigError
from enfilade.parallel.ray.local_ray import connect_ray
if len(sys.argv) > 2:
    platform.python_version = lambda: sys.argv[2]
try:
    print("joined as", connect_ray(sys.argv[1]).util.get_node_ip_address())
except ConfigError as error:
    print(error)
"""


def states(head):
    return [
        node["state"] for node in json.loads(head.launch("cluster", "status", "--json", check=False).stdout)["nodes"]
    ]


def pids_of(host, name):
    return {pid for pid, command in host.processes().items() if name in command.partition(" --")[0]}


def fails(host, message, *arguments, **options):
    done = host.launch(*arguments, check=False, **options)
    assert done.returncode and re.search(f"^error: .*{message}", done.stderr, re.MULTILINE), done.stderr
    assert "Traceback" not in done.stderr


def is_route_lookup(call, trace):
    """Ray finds its own address by connecting a UDP socket to a public DNS address, which sends nothing."""
    if not (found := re.match(r'(\d+) +connect\(.*"(8\.8\.8\.8|2001:4860:4860::8888)"', call)):
        return False
    return re.findall(rf"^{found[1]} +socket\(\w+, (\w+)", trace[: trace.index(call)], re.MULTILINE)[-1] == "SOCK_DGRAM"


def test_a_cluster_from_up_to_down():
    with network(3) as hosts:
        head, worker, desk = hosts
        bystander = worker.start("sleep", "3000")
        file = hosts.cluster_file(slots=[0, 2])
        output = desk.launch("cluster", "up", file)
        nodes = json.loads(desk.launch("cluster", "status", "--json").stdout)["nodes"]
        assert [(node["address"], node["slots"]) for node in nodes] == [(head.address, 0), (worker.address, 2)]

        token = (desk.state / "token").read_text()
        assert token not in output.stdout + output.stderr + str(hosts.processes())
        for host in (head, worker):
            (folder,) = host.state.glob("nodes/*")
            assert (folder / "token").stat().st_mode & 0o777 == 0o600
            logs = json.loads((folder / "node.json").read_text())["temp"], folder / "node.log"
            assert host.run("grep", "-rqFf", folder / "token", *logs, check=False).returncode == 1

        address = f"{head.address}:6379"
        for host, arguments, env, expected in [
            (worker, [address], {}, f"joined as {worker.address}"),
            (desk, [address], {}, "not a node"),
            (worker, [f"{head.address}:8265"], {}, "Jobs API"),
            (worker, [f"{head.address}:6380"], {}, "no Ray cluster answers"),
            (worker, [address, "3.9.0"], {}, "and this is 3.9.0"),
            (worker, [address], {"ENFILADE_STATE_DIR": "none"}, "needs a token"),
            (worker, [address], {"ENFILADE_STATE_DIR": "none", "RAY_AUTH_TOKEN": "wrong"}, "refused the token"),
        ]:
            (line,) = host.run(sys.executable, "-c", JOIN, *arguments, env=env).stdout.splitlines()
            assert expected in line
        fails(worker, "is a node of the cluster", "cluster", "down")

        raylets = pids_of(head, "raylet") | pids_of(worker, "raylet")
        assert desk.launch("cluster", "up", file).stdout == output.stdout
        assert pids_of(head, "raylet") | pids_of(worker, "raylet") == raylets and len(raylets) == 2

        worker.cut_off()
        eventually(lambda: states(desk) == ["alive", "gone"])
        worker.reconnect()
        eventually(lambda: states(desk) == ["alive", "alive"], 240)

        (keeper,) = [pid for pid, command in worker.processes().items() if "node_keeper" in command]
        os.kill(keeper, signal.SIGKILL)
        desk.launch("cluster", "up")
        assert len(pids_of(worker, "raylet")) == 1 and pids_of(head, "raylet") < raylets

        worker.cut_off()
        fails(desk, f"could not stop 1 of 2.*{worker.address}", "cluster", "down")
        assert not head.processes() and pids_of(worker, "node_keeper")
        worker.reconnect()
        desk.launch("cluster", "down")
        assert list(hosts.processes()) == [bystander.pid]
        assert {path.name for host in hosts for path in host.state.rglob("*") if path.is_file()} == {"lock"}


def test_an_up_that_fails_leaves_nothing():
    with network(2) as hosts:
        head, worker = hosts

        def up_fails(message, **settings):
            entries = [{"address": head.address}, {"address": worker.address} | settings]
            fails(head, message, "cluster", "up", hosts.cluster_file([], hosts=entries))
            assert not hosts.processes() and not (head.state / "cluster.json").exists()

        other = hosts.folder / "other" / "torch-1.0.dist-info"
        other.mkdir(parents=True)
        (other / "METADATA").write_text("Name: torch\nVersion: 1.0\n")
        (python := other.parent / "python").write_text(
            f'#!/bin/sh\nPYTHONPATH={other.parent}:$PYTHONPATH exec {sys.executable} "$@"\n'
        )
        python.chmod(0o700)
        (stranger := hosts.folder / "stranger").write_text(
            "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n" + hosts.ssh_config.read_text()
        )
        up_fails(f"{worker.address} has torch 1.0", python=str(python))
        up_fails("cannot run /absent", python="/absent")
        up_fails("host key", ssh_config=str(stranger))
        up_fails("does not have this address", ssh=head.address)
        up_fails(f"{worker.address}: Ray did not start", env={"RAY_OVERRIDE_RESOURCES": "{"})

        up = head.start(*LAUNCH, "cluster", "up", hosts.cluster_file([0, 1]))
        eventually(lambda: pids_of(head, "gcs_server"))
        up.send_signal(signal.SIGINT)
        assert up.wait(60) == 130
        head.launch("cluster", "down")  # On a busy machine, the interrupted `up` may not have had time to.
        assert not hosts.processes()


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize("count", [1, 2])
def test_a_cluster_calls_no_other_host(count):
    with network(count) as hosts:
        head, strace = hosts[0], ["strace", "-f", "--seccomp-bpf", "-e", "trace=network", "-s", "64", "-o"]
        # The tracer outlives the login, so it must not hold the login's output open.
        (python := hosts.folder / "python").write_text(
            f"#!/bin/sh\n{shutil.which('strace')} -DDD {' '.join(strace[1:])} {hosts.folder}/trace.$$ "
            f'{sys.executable} "$@" >reply 2>&1\ncat reply\n'
        )
        file = [hosts.cluster_file([0, 1])] if count == 2 else []
        if file:
            python.chmod(0o700)
            hosts.cluster_file([], hosts=[head.address, {"address": hosts[1].address, "python": str(python)}])
        script = 'set -e; "$@" cluster up $FILE; "$@" submit -- --version; sleep 20; "$@" cluster down'
        env = {"FILE": str(file[0]) if file else ""}
        done = head.run(*strace, hosts.folder / "trace.head", "sh", "-c", script, "sh", *LAUNCH, env=env, timeout=800)
        assert "enfilade 0." in done.stdout
        time.sleep(1)
        trace = "".join(path.read_text(errors="replace") for path in hosts.folder.glob("trace.*"))
        assert "htons(8265)" in trace, "the trace missed the dashboard"
        calls = outside_calls(trace)
        if count == 2:
            own = "|".join(re.escape(host.address) for host in hosts)
            calls = [call for call in calls if " bind(" not in call and not re.search(f'[":]({own})"', call)]
            calls = [call for call in calls if not is_route_lookup(call, trace)]
        assert calls == []
