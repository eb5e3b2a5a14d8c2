"""Once its model is cached, the demo talks to no other machine, and lets none talk to it."""

import ipaddress
import re
import shutil
import subprocess
import sys

import pytest

from enfilade.runtime.loader.hub import download_weights, locate
from tests.checkpoints import SMOL
from tests.launch.children import ROOT

_CALL = re.compile(r"^\d+ +(?:<\.\.\. )?(?:bind|connect|sendto|sendmsg|sendmmsg)\b")
# Netlink is how a process asks its own kernel for the list of interfaces.
_LOCAL_FAMILIES = {"AF_UNIX", "AF_NETLINK", "AF_UNSPEC"}


def is_local(line):
    """Whether each address in a line of strace's output is on this machine. One that cannot be read is not."""
    for family, rest in re.findall(r"sa_family=(\w+)([^}]*)", line):
        if family not in _LOCAL_FAMILIES:
            quoted = re.search(r'"([\da-f.:]+)"', rest)
            if not (quoted and ipaddress.ip_address(quoted[1].removeprefix("::ffff:")).is_loopback):
                return False
    return True


def outside_calls(trace):
    return [line for line in trace.splitlines() if _CALL.match(line) and not is_local(line)]


def test_the_checker_tells_local_from_outside():
    def v4(call, address):
        return f'71  {call}{{sa_family=AF_INET, sin_port=htons(80), sin_addr=inet_addr("{address}")}}, 16) = 0'

    def v6(call, address):
        where = f'sin6_port=htons(0), sin6_flowinfo=htonl(0), inet_pton(AF_INET6, "{address}", &sin6_addr)'
        return f"71  {call}{{sa_family=AF_INET6, {where}, sin6_scope_id=0}}, 28 <unfinished ...>"

    local = [v4("connect(3, ", "127.0.0.1"), v6("bind(3, ", "::1"), v6("connect(3, ", "::ffff:127.0.0.1")]
    local += ['71  connect(3, {sa_family=AF_UNIX, sun_path="/tmp/s"}, 110) = 0']
    outside = [v4("connect(3, ", "192.0.2.1"), v4("bind(3, ", "0.0.0.0"), v4('sendto(3, "", 0, 0, ', "192.0.2.1")]
    outside += [v6("bind(3, ", "::"), v6("connect(3, ", "::ffff:192.0.2.1"), "71  bind(3, {sa_family=AF_PACKET}) = 0"]
    assert outside_calls("\n".join(local + outside)) == outside


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_demo_stays_on_loopback(tmp_path):
    download_weights(SMOL, locate(SMOL))
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=network", "-s", "64", "-o", tmp_path / "trace"]
    demo = ["make", "--silent", "--no-print-directory", "demo", f"PYTHON={sys.executable}"]
    done = subprocess.run(strace + demo, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "sky" in done.stdout and "drafts accepted" in done.stderr, done.stderr
    trace = (tmp_path / "trace").read_text(errors="replace")
    assert re.search(r'^\d+ +connect\(.*"127\.0\.0\.1"', trace, re.MULTILINE), "the trace missed the ranks' traffic"
    assert outside_calls(trace) == []
