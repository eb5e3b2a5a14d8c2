"""Several hosts on this machine: network namespaces on a private bridge with no route out, each with its own sshd.

    with network(3) as hosts:
        hosts[0].launch("cluster", "up", hosts.cluster_file(slots=[0, 2, 2]))
        hosts[1].cut_off()

The hosts share the file system and process ids, so a test can signal a rank directly. Each has its own HOME and state
folder. The bridge has a namespace of its own, so this machine's network is untouched and cannot reach the hosts.
"""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from enfilade.parallel.ray.local_ray import remove_temp_folder
from tests.waiting import eventually

LAUNCH = [sys.executable, "-P", "-m", "enfilade.launch"]
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
_IMPORT_PATH = os.pathsep.join(
    map(os.path.abspath, filter(None, [Path(__file__).parents[2], *os.environ.get("PYTHONPATH", "").split(os.pathsep)]))
)
_PATH = os.environ.get("PATH", "") + ":/usr/sbin:/sbin"
_IP, _SSHD = shutil.which("ip", path=_PATH), shutil.which("sshd", path=_PATH)


def _ip(*arguments):
    return subprocess.run([_IP, *arguments], check=True, capture_output=True, text=True).stdout


def _make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path.with_suffix(".pub").read_text()


class Machine:
    """Runs commands on this machine's own network, with a state folder of their own under `home`."""

    address = "127.0.0.1"

    def __init__(self, home):
        self.home, self.state = home, home / "state"
        self.env = {"ENFILADE_STATE_DIR": str(self.state), "PYTHONPATH": _IMPORT_PATH, "OMP_NUM_THREADS": "1"}
        self._enter, self._children = [], []

    def start(self, *command, env=None, **options):
        """Start a command on this host, as a text-mode Popen whose pid is the command's own."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "SSH_"))}
        command = [*self._enter, *map(str, command)]
        options = {"stdin": subprocess.DEVNULL, "cwd": self.home, "text": True} | options
        self._children.append(subprocess.Popen(command, env=inherited | self.env | (env or {}), **options))
        return self._children[-1]

    def run(self, *command, check=True, timeout=400, **options):
        """Run a command on this host to its end, and capture its output."""
        child = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        stdout, stderr = child.communicate(timeout=timeout)
        assert not (check and child.returncode), f"{command} exited with {child.returncode}:\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(command, child.returncode, stdout, stderr)

    def launch(self, *arguments, **options):
        return self.run(*LAUNCH, *arguments, **options)


class Host(Machine):
    def __init__(self, hosts, index):
        super().__init__(hosts.folder / f"host{index}")
        self.address, self.namespace = f"10.213.0.{index + 1}", f"{hosts.name}-{index}"
        self.env |= {"HOME": str(self.home), "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
        self._enter = [_IP, "netns", "exec", self.namespace]
        self._hosts, self._port, self._sshd = hosts, f"port{index}", None

    def cut_off(self):
        """Drop every packet to and from this host. Its own link stays up, so nothing on it is told."""
        _ip("-n", self._hosts.name, "link", "set", self._port, "nomaster")

    def reconnect(self):
        _ip("-n", self._hosts.name, "link", "set", self._port, "master", "switch")
        for host in self._hosts:
            _ip("-n", host.namespace, "neighbour", "flush", "all")

    def processes(self):
        """The command line of every process on this host but its sshd, by id."""
        found = {}
        for pid in map(int, _ip("netns", "pids", self.namespace).split()):
            with contextlib.suppress(psutil.Error):
                if not (process := psutil.Process(pid)).name().startswith("sshd"):
                    found[pid] = " ".join(process.cmdline()).strip()
        return found

    def crash(self):
        """Kill everything on this host but its sshd, as a reboot would."""
        while pids := self.processes():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.05)

    def _boot(self):
        """Join the bridge and start sshd. Returns the host's line of known_hosts."""
        switch, folder = self._hosts.name, self._hosts.folder
        _ip("-n", switch, "link", "add", self._port, "type", "veth", "peer", "name", "eth0", "netns", self.namespace)
        _ip("-n", switch, "link", "set", self._port, "master", "switch", "up")
        _ip("-n", self.namespace, "address", "add", f"{self.address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            _ip("-n", self.namespace, "link", "set", link, "up")
        self.home.mkdir()
        public = _make_key(self.home / "host_key")
        settings = " ".join(f'"{name}={value}"' for name, value in self.env.items())
        (self.home / "sshd_config").write_text(
            f"ListenAddress {self.address}\nHostKey {self.home}/host_key\nPidFile {self.home}/sshd.pid\n"
            f"AuthorizedKeysFile {folder}/key.pub\nAuthenticationMethods publickey\nStrictModes no\nUsePAM no\n"
            f"PermitUserRC no\nSetEnv {settings}\n"
        )
        self._sshd = self.start(_SSHD, "-D", "-f", self.home / "sshd_config", "-E", self.home / "sshd.log")
        eventually(lambda: (self.home / "sshd.pid").exists() or self._sshd.poll() is not None)
        assert self._sshd.poll() is None, (self.home / "sshd.log").read_text()
        return f"{self.address} {public}"

    def _shut_down(self):
        self.crash()
        for pid in _ip("netns", "pids", self.namespace).split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        for child in self._children:
            child.kill()
            child.wait()
        for record in self.state.glob("nodes/*/node.json"):
            remove_temp_folder(Path(json.loads(record.read_text())["temp"]))


class Hosts(list):
    """The hosts of one network. Each can log in to the others with `ssh -F ssh_config`."""

    def __init__(self, folder):
        self.folder, self.name = folder, f"enfilade-{secrets.token_hex(4)}"
        self.ssh_config = folder / "ssh_config"

    def cluster_file(self, slots, **settings):
        """A file for `launch cluster up`, with the first `len(slots)` hosts."""
        entries = [{"address": host.address, "slots": count} for host, count in zip(self, slots, strict=False)]
        path = self.folder / "cluster.yaml"
        path.write_text(json.dumps({"ssh_config": str(self.ssh_config), "hosts": entries} | settings))
        return path

    def processes(self):
        return {pid: command for host in self for pid, command in host.processes().items()}


@contextlib.contextmanager
def network(count):
    """`count` hosts, which are gone afterwards with all that ran on them. Skips the test if they cannot be made."""
    if not (_IP and _SSHD and shutil.which("ssh") and shutil.which("ssh-keygen")):
        pytest.skip("needs ip, ssh and sshd (iproute2, openssh-client and openssh-server)")
    with contextlib.ExitStack() as cleanup:
        hosts = Hosts(Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hosts-"))))
        try:
            _ip("netns", "add", hosts.name)
            cleanup.callback(_ip, "netns", "delete", hosts.name)
            _ip("-n", hosts.name, "link", "add", "switch", "up", "type", "bridge")
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
        except (subprocess.CalledProcessError, PermissionError) as error:
            pytest.skip(f"cannot make network namespaces here: {getattr(error, 'stderr', error)}")
        _make_key(hosts.folder / "key")
        known = []
        for index in range(count):
            hosts.append(host := Host(hosts, index))
            _ip("netns", "add", host.namespace)
            cleanup.callback(_ip, "netns", "delete", host.namespace)
            cleanup.callback(host._shut_down)
            known.append(host._boot())
        (hosts.folder / "known_hosts").write_text("".join(known))
        hosts.ssh_config.write_text(
            f"IdentityFile {hosts.folder}/key\nIdentitiesOnly yes\nUserKnownHostsFile {hosts.folder}/known_hosts\n"
            "GlobalKnownHostsFile /dev/null\nUpdateHostKeys no\n"
        )
        yield hosts
