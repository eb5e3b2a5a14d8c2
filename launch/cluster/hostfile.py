"""Reads the YAML file of a cluster's hosts. Every value is text until its key says otherwise."""

import ipaddress
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import yaml

from enfilade.launch.cli.yaml_file import read_yaml
from enfilade.parallel.errors import ConfigError
from enfilade.parallel.ray.cluster import is_loopback, resolve
from enfilade.runtime.validation import did_you_mean

_MAX_HOSTS = 256
_SHARED_KEYS = "user", "port", "identity_file", "ssh_config", "python", "slots", "env"
_HOST_KEYS = "address", "ssh", *_SHARED_KEYS
_FILE_KEYS = "hosts", "ray_port", "jobs_port", *_SHARED_KEYS
_RANGES = {"slots": (0, 4096), "port": (1, 65535), "ray_port": (1024, 65535), "jobs_port": (1024, 65535)}
_NAME = r"\w[\w.-]*"
_SHAPES = {
    "address": (rf"({_NAME}@)?{_NAME}", "an IPv4 address or a host name, with no port"),
    "ssh": (rf"({_NAME}@)?{_NAME}", "HOST or USER@HOST"),
    "user": (_NAME, "a user's name"),
}
_RESERVED = re.compile(r"HOME|ENFILADE_(STATE_DIR|NODE|REAL_HOME)|RAY_(ADDRESS|START_HOOK|AUTH_.*|USAGE_STATS_.*)")


@dataclass(frozen=True)
class Host:
    address: str
    """The IPv4 address at which the other nodes reach it."""
    ssh: str | None = None
    """What to log in to. None is the address, or no login at all if this machine has it."""
    name: str | None = None
    """The host name that stood for the address, if one did."""
    user: str | None = None
    port: int | None = None
    identity_file: str | None = None
    ssh_config: str | None = None
    python: str | None = None
    slots: int | None = None
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class HostFile:
    hosts: list[Host]
    """The head comes first."""
    ray_port: int | None = None
    jobs_port: int | None = None


def read_host_file(path: str) -> HostFile:
    if (root := read_yaml(path, path)) is None:
        raise ConfigError(f"{path} is empty; it needs a list of hosts")
    return _Reader(path).file(root)


class _Reader:
    def __init__(self, path: str) -> None:
        self._path = path

    def file(self, root: yaml.Node) -> HostFile:
        if isinstance(root, yaml.ScalarNode):
            self._refuse(root, "expected a list of hosts, each on a line such as `- 10.0.0.1`")
        settings = {"hosts": root} if isinstance(root, yaml.SequenceNode) else self._settings(root, _FILE_KEYS)
        entries = settings.pop("hosts", root)
        if not (isinstance(entries, yaml.SequenceNode) and 0 < len(entries.value) <= _MAX_HOSTS):
            self._refuse(entries, f"hosts must be a list of 1 to {_MAX_HOSTS} hosts, the head first")
        shared = {key: self._value(key, node) for key, node in settings.items()}
        ray_port, jobs_port = shared.pop("ray_port", None), shared.pop("jobs_port", None)
        if ray_port and ray_port == jobs_port:
            self._refuse(settings["jobs_port"], "ray_port and jobs_port must differ")
        hosts = [self._host(entry, shared) for entry in entries.value]
        addresses = [host.address for host in hosts]
        # Several hosts may all be on loopback, such as 127.0.0.2 and 127.0.0.3, to try a cluster on one machine.
        all_on_loopback = all(map(is_loopback, addresses)) and "127.0.0.1" not in addresses
        allows_loopback = len(hosts) == 1 or all_on_loopback
        for index, (entry, address) in enumerate(zip(entries.value, addresses, strict=True)):
            if address in addresses[:index]:
                self._refuse(entry, f"{address} is listed twice")
            if is_loopback(address) and not allows_loopback:
                self._refuse(entry, f"{address} is loopback; give the address at which the other hosts reach this one")
        return HostFile(hosts, ray_port, jobs_port)

    def _host(self, entry: yaml.Node, shared: dict[str, Any]) -> Host:
        nodes = {"address": entry} if isinstance(entry, yaml.ScalarNode) else self._settings(entry, _HOST_KEYS)
        if "address" not in nodes:
            self._refuse(entry, "this host has no address")
        own = {key: self._value(key, node) for key, node in nodes.items()}
        user, _, name = own["address"].rpartition("@")
        if user := own.get("ssh", "").rpartition("@")[0] or user:
            own["user"] = user
        try:
            # The resolver would read 10.0.1 and 10.0.0.010 as other addresses.
            address = ipaddress.IPv4Address(name if re.fullmatch(r"[\d.]+", name) else resolve(name))
        except ValueError:
            self._refuse(entry, f"{name} is not an IPv4 address or a known host name")
        if address.is_unspecified or address.is_multicast:
            self._refuse(entry, f"{name} is not the address of one host")
        own |= {"address": str(address), "name": None if name == str(address) else name}
        own["env"] = shared.get("env", {}) | own.get("env", {})
        return Host(**shared | own)

    def _settings(self, node: yaml.Node, keys: Collection[str]) -> dict[str, yaml.Node]:
        """A setting that is left empty has its default."""
        return {key: value for key, value in self._mapping(node, keys).items() if not value.tag.endswith(":null")}

    def _mapping(self, node: yaml.Node, keys: Collection[str] | None) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode):
            self._refuse(node, "expected lines of `key: value`")
        found = {}
        for key_node, value in node.value:
            key = self._text("a key", key_node)
            if keys is not None and key not in keys:
                advice = did_you_mean(key.lower(), keys, likeness=0.6) or f"the keys here are {', '.join(keys)}"
                self._refuse(key_node, f"unknown key {key[:100]!r}; {advice}")
            if key in found:
                self._refuse(key_node, f"{key} is given twice")
            found[key] = value
        return found

    def _value(self, key: str, node: yaml.Node) -> Any:
        if key == "env":
            return {name: self._variable(name, value) for name, value in self._mapping(node, None).items()}
        text = self._text(key, node).strip()
        if key in _RANGES:
            low, high = _RANGES[key]
            if not (re.fullmatch(r"[0-9]{1,5}", text) and low <= int(text) <= high):
                self._refuse(node, f"{key} must be a whole number from {low} to {high}, not {text[:100]!r}")
            return int(text)
        shape, meaning = _SHAPES.get(key, (r"[^-\n].*", "a path"))
        if not re.fullmatch(shape, text, re.ASCII):
            self._refuse(node, f"{key} must be {meaning}, not {text[:100]!r}")
        if key in ("identity_file", "ssh_config"):
            text = str((Path(self._path).parent / os.path.expanduser(text)).absolute())
            if not os.path.exists(text):
                self._refuse(node, f"{key} {text} does not exist")
        return text

    def _variable(self, name: str, node: yaml.Node) -> str:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            self._refuse(node, f"{name[:100]!r} is not the name of an environment variable")
        if _RESERVED.fullmatch(name):
            self._refuse(node, f"env cannot set {name}, which the cluster sets itself")
        return self._text(name, node)

    def _text(self, what: str, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode) or re.search("[\0\ud800-\udfff]", node.value):
            self._refuse(node, f"{what} must be one plain value")
        return node.value

    def _refuse(self, node: yaml.Node, problem: str) -> NoReturn:
        raise ConfigError(f"{self._path}, line {node.start_mark.line + 1}: {problem}")
