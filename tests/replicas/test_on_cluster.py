"""Replicas across hosts: an empty head, and three nodes of two slots. With `-s` it prints how long streams paused."""

import json
import subprocess
import sys

import pytest

from tests.cluster.hosts import network
from tests.waiting import eventually

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]
OURS = "replicas.child", "mask_process", "RankActor", "SlotHolder"


@pytest.fixture
def hosts():
    with network(4) as hosts:
        hosts[0].launch("cluster", "up", hosts.cluster_file(slots=[0, 2, 2, 2]))
        yield hosts


def used_slots(hosts):
    """The command exits with 1 for as long as the node that was cut off has not rejoined."""
    status = json.loads(hosts[0].launch("cluster", "status", "--json", check=False).stdout)
    return sum(node["used"] for node in status["nodes"])


def test_two_replicas_give_one_engines_answers_through_faults_and_leave_nothing_behind(hosts, thinker):
    by_address = {host.address: host for host in hosts}
    command = sys.executable, "-m", "tests.replicas.on_cluster", thinker
    server = hosts[0].start(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def hear():
        while not (line := server.stdout.readline()).startswith("{"):
            assert line, "the server ended"
        return json.loads(line)

    def survives(cause):
        seen = hear()
        pauses = f"noticed after {seen['noticed']:.1f} s, {seen['moved']} streams went on {seen['resumed']:.1f} s later"
        print(f"{seen['trouble'][:60]}: {pauses}")
        assert cause in seen["trouble"] and seen["moved"] >= 8
        return {node for own in seen["nodes"] for node in own}

    started = hear()
    first, second = started["nodes"]
    assert len(first) == len(second) == 2 and len({*first, *second} - {hosts[0].address}) >= 2
    assert started["tokens"][0] == started["tokens"][1] > 0

    survives("the engine died")
    survives("the engine is not responding")
    lost = by_address[hear()["cut"]]
    lost.cut_off()
    try:
        print(file=server.stdin, flush=True)
        assert lost.address not in survives(lost.address)
    finally:
        lost.reconnect()
    assert hear()["restarts"] == [[1, 1], [1, 0]]
    eventually(lambda: used_slots(hosts) == 4)

    server.kill()
    eventually(lambda: used_slots(hosts) == 0)
    eventually(lambda: not [line for line in hosts.processes().values() if any(name in line for name in OURS)])
