"""An engine across hosts: an empty head, and three nodes of two slots."""

import json
import os
import signal
import subprocess
import sys

import pytest

from enfilade import LLM
from tests.cluster.hosts import LAUNCH, network
from tests.launch.certificates import write_certificates
from tests.runtime.helpers import greedy_params
from tests.runtime.outages import NOTICED_WITHIN
from tests.waiting import eventually

pytestmark = pytest.mark.full
CLIENT = """
import json, sys
from enfilade import Client
pieces = Client(sys.argv[1], ssl_ca_certs=sys.argv[2]).stream("Hello", temperature=0, max_tokens=24, ignore_eos=True)
print(json.dumps([piece.token_ids for piece in pieces]))
"""


@pytest.fixture(scope="module")
def hosts():
    with network(4) as hosts:
        hosts[0].launch("cluster", "up", hosts.cluster_file(slots=[0, 2, 2, 2]))
        yield hosts
        hosts[0].launch("cluster", "down")
        eventually(lambda: not hosts.processes())


def rank_processes(hosts):
    return [pid for pid, command in hosts.processes().items() if "RankActor" in command]


@pytest.mark.parametrize(
    ("layout", "cause"),
    [("--pp 4 --tp 2", "need 8 CPU slots, and Ray has 6 free of 6"), ("--tp 3", "3 shards of a stage must be on one")],
)
def test_too_few_slots_fail_soon(hosts, tiny_qwen3, layout, cause):
    done = hosts[0].launch("generate", tiny_qwen3, "--prompt", "a", *layout.split(), check=False, timeout=120)
    assert done.returncode == 2 and cause in done.stderr


def test_a_client_on_another_host_streams_over_tls(hosts, tiny_qwen3, tmp_path):
    with LLM(tiny_qwen3, device="cpu", show_progress=False) as plain:
        wanted = plain.generate("Hello", greedy_params(24))[0].token_ids
    head, pki, key = hosts[0], write_certificates(tmp_path, hosts[0].address), {"ENFILADE_API_KEY": "secret"}
    tls = "--ssl-certfile", pki / "server.pem", "--ssl-keyfile", pki / "server.key"
    flags = "--pp", 2, "--tp", 2, "--host", head.address, "--grpc-port", 50051, *tls
    with (log := tmp_path / "log").open("w") as output:
        server = head.start(*LAUNCH, "serve", tiny_qwen3, *flags, env=key, stderr=output)
    eventually(lambda: "Serving" in log.read_text() or server.poll() is not None, 400)
    assert server.poll() is None and "warning" not in log.read_text(), log.read_text()

    reach = "--address", f"{head.address}:50051", "--ssl-ca-certs", pki / "ca.pem"
    pieces = json.loads(hosts[3].run(sys.executable, "-c", CLIENT, reach[1], reach[3], env=key).stdout)
    assert len(pieces) == 24 and [token for piece in pieces for token in piece] == wanted
    ranks = json.loads(hosts[3].launch("status", *reach, "--json", env=key).stdout)["ranks"]
    assert [(rank["stage"], rank["node"]) for rank in ranks] == [(i // 2, hosts[1 + i // 2].address) for i in range(4)]
    assert "API key" in hosts[3].launch("status", *reach, check=False).stderr
    server.terminate()
    assert server.wait(60) == 143
    eventually(lambda: not rank_processes(hosts))


def test_streams_outlive_dead_frozen_and_cut_off_ranks_and_ranks_end_with_their_driver(hosts, tiny_qwen3):
    by_address = {host.address: host for host in hosts}
    driver = hosts[0].start(
        sys.executable, "-m", "tests.cluster.driver", tiny_qwen3, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )

    def hear():
        while not (line := driver.stdout.readline()).startswith("{"):
            assert line, "the driver ended"
        return json.loads(line)

    def survive(fault):
        """Returns the trouble, and the ranks that got new processes."""
        before = hear()["ranks"]
        fault(before)
        print(file=driver.stdin, flush=True)
        seen = hear()
        print(f"{seen['trouble'][:40]}: noticed after {seen['noticed']:.1f} s, resumed after {seen['resumed']:.1f} s")
        nodes = [rank["node"] for rank in seen["ranks"]]
        assert nodes[0] == nodes[1] != nodes[2] == nodes[3] and hosts[0].address not in nodes
        assert all(rank["pid"] in by_address[rank["node"]].processes() for rank in seen["ranks"])
        assert seen["noticed"] < NOTICED_WITHIN
        return seen["trouble"], [
            new["rank"] for old, new in zip(before, seen["ranks"], strict=True) if old["pid"] != new["pid"]
        ]

    for rank, number, word in ((0, signal.SIGKILL, "died"), (3, signal.SIGKILL, "died"), (1, signal.SIGSTOP, "is not")):
        trouble, replaced = survive(lambda ranks, rank=rank, number=number: os.kill(ranks[rank]["pid"], number))
        assert trouble.startswith(f"rank {rank} {word}") and replaced == [rank]

    lost = []
    try:
        trouble, replaced = survive(lambda ranks: (lost.append(by_address[ranks[2]["node"]]), lost[0].cut_off()))
    finally:
        lost[0].reconnect()
    assert lost[0].address in trouble and replaced == [2, 3]
    eventually(lambda: len(rank_processes(hosts)) == 4 + 2)  # Each of the two nodes has a spare.

    driver.kill()
    eventually(lambda: not rank_processes(hosts))
