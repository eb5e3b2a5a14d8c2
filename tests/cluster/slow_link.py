"""A slow cable between a host and the switch. A relay between two TAP devices delays frames, and tbf limits the rate.

Run as a script, in the switch's namespace, this is the relay.
"""

import contextlib
import fcntl
import os
import select
import shutil
import struct
import subprocess
import sys
import time
from collections import deque

_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x0002 | 0x1000
_PATH = os.environ.get("PATH", "") + ":/usr/sbin:/sbin"
_ENDS = "near", "far"


@contextlib.contextmanager
def slow_link(hosts, index, delay_ms, megabits):
    """Meanwhile, all traffic to and from one host is delayed each way, and limited."""
    import pytest

    ip, tc = shutil.which("ip", path=_PATH), shutil.which("tc", path=_PATH)
    if not (tc and os.path.exists("/dev/net/tun")):
        pytest.skip("needs tc and /dev/net/tun")

    def in_switch(tool, line):
        subprocess.run([tool, "-n", hosts.name, *line.split()], check=True)

    command = [ip, "netns", "exec", hosts.name, sys.executable, "-P", __file__, str(delay_ms / 1000)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as relay:
        try:
            assert relay.stdout.readline(), "the relay did not start"
            in_switch(ip, "link add spur up type bridge")
            for end, bridge in zip(_ENDS, ("spur", "switch"), strict=True):
                in_switch(ip, f"link set {end} master {bridge} up")
                in_switch(tc, f"qdisc add dev {end} root tbf rate {megabits}mbit burst 16kb limit 8mb")
            in_switch(ip, f"link set port{index} master spur")
            yield
            in_switch(ip, f"link set port{index} master switch")
            in_switch(ip, "link delete spur")
        finally:
            relay.kill()


def _open_tap(name):
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    return descriptor


def _relay(delay):
    near, far = map(_open_tap, _ENDS)
    other, held = {near: far, far: near}, deque()
    print("ready", flush=True)
    while True:
        wait = max(held[0][0] - time.monotonic(), 0) if held else None
        for end in select.select([near, far], [], [], wait)[0]:
            held.append((time.monotonic() + delay, other[end], os.read(end, 2**16)))
        while held and held[0][0] <= time.monotonic():
            _, end, frame = held.popleft()
            with contextlib.suppress(OSError):  # The other end may not be up yet.
                os.write(end, frame)


if __name__ == "__main__":
    _relay(float(sys.argv[1]))
