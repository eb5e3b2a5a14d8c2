"""Finds the Ray cluster that a command should use, and its token."""

import ipaddress
import os
import socket
import sys
from pathlib import Path

from enfilade.parallel.errors import ConfigError
from enfilade.parallel.ray.handover import parent_ray
from enfilade.parallel.ray.records import known_clusters

REAL_HOME_VARIABLE = "ENFILADE_REAL_HOME"
GCS_PORT, JOBS_PORT = 6379, 8265


def find_cluster(address: str | None) -> str | None:
    """The HOST:PORT of the cluster to use, or None for the program's own Ray or the private one.

    An address wins, and `local` means none. Then come the cluster of the Ray job that this process runs in, and the
    one from `launch cluster up`, unless the program or its parent has already connected to some other Ray.
    """
    if address is not None:
        return None if address == "local" else "{}:{}".format(*split_address(address))
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and os.environ.get("RAY_ADDRESS"):
        found = os.environ["RAY_ADDRESS"]
    else:
        found = next((record["address"] for record, _ in known_clusters()), "")
    parent = parent_ray()
    connected = parent.address if parent else connected_address()
    return found if found and (connected is None or same_address(found, connected)) else None


def restore_home() -> None:
    """A node that `launch cluster up` started has a private HOME. In a job or a rank there, put the real one back."""
    if home := os.environ.pop(REAL_HOME_VARIABLE, None):
        os.environ["HOME"] = home


def connected_address() -> str | None:
    """The HOST:PORT of the Ray that this process has connected to."""
    ray = sys.modules.get("ray")
    return ray.get_runtime_context().gcs_address if ray and ray.is_initialized() else None


def split_address(address: str) -> tuple[str, int]:
    """The host and port of a cluster's address. With no port it is Ray's usual one."""
    scheme, marked, _ = address.partition("://")
    if marked:
        what = {"ray": "Ray Client's", "http": "the Jobs API's", "https": "the Jobs API's"}.get(scheme, "not a Ray")
        raise ConfigError(f"{address} is {what} address; give the head's HOST:PORT, usually with port {GCS_PORT}")
    if address == "auto":
        raise ConfigError(
            "the Ray address cannot be auto; give HOST:PORT, or leave it out to use `launch cluster up`'s"
        )
    host, port = address.rsplit(":", 1) if ":" in address else (address, str(GCS_PORT))
    if not (host and port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536):
        raise ConfigError(f"the Ray address must be HOST:PORT or local, not {address!r}")
    return host, int(port)


def resolve(host: str) -> str:
    """The IPv4 address of a host, or its name if it has none."""
    try:
        return socket.gethostbyname(host)
    except (OSError, ValueError, TypeError):
        return host


def same_address(one: str, other: str) -> bool:
    """Whether two HOST:PORT texts name the same endpoint."""
    host, _, port = one.rpartition(":")
    other_host, _, other_port = other.rpartition(":")
    return port == other_port and (host == other_host or resolve(host) == resolve(other_host))


def is_loopback(ip: str) -> bool:
    try:
        return ipaddress.ip_address(ip).is_loopback
    except ValueError:
        return False


def is_here(ip: str) -> bool:
    """Whether this machine has that address."""
    import psutil

    if is_loopback(ip):
        return True
    return any(entry.address == ip for entries in psutil.net_if_addrs().values() for entry in entries)


def _recorded(address: str) -> tuple[str | None, Path | None]:
    for record, token in known_clusters():
        if any(same_address(address, own) for own in (record["address"], record["jobs_url"].partition("://")[2])):
            return record["jobs_url"], token
    return None, None


def recorded_token(address: str) -> Path | None:
    """The token file of the cluster from `launch cluster up` whose GCS or Jobs API is at this HOST:PORT."""
    return _recorded(address)[1]


def recorded_jobs_url(address: str) -> str | None:
    return _recorded(address)[0]


def find_token(address: str) -> str | None:
    """The token to show at this HOST:PORT: the recorded one, or else the one that Ray's own commands would use."""
    path = recorded_token(address)
    if path is None and os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return None
    if path or not (token := os.environ.get("RAY_AUTH_TOKEN")):
        path = path or (Path(name) if (name := os.environ.get("RAY_AUTH_TOKEN_PATH")) else None)
        try:
            token = (path or Path(os.path.expanduser("~/.ray/auth_token"))).read_text(errors="replace")
        except OSError as error:
            if path is None:
                return None
            raise ConfigError(f"cannot read the Ray token in {path}: {error.strerror}") from None
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise ConfigError("the Ray token must be one line of ASCII text")
    return token or None


def token_refusal(address: str, token: str | None) -> ConfigError:
    problem = "refused the token" if token else "needs a token"
    return ConfigError(f"the Ray cluster at {address} {problem}; set RAY_AUTH_TOKEN_PATH to a file with the cluster's")
