"""Checks a cluster's head before joining it. `ray.init` would retry for minutes, and then not say what is wrong."""

import json
import os
import platform
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from enfilade.parallel.errors import ConfigError
from enfilade.parallel.ray.cluster import GCS_PORT, find_token, is_here, recorded_token, split_address, token_refusal
from enfilade.parallel.ray.compat import Gcs

_CONNECT_TIMEOUT = 4


@contextmanager
def open_gcs(address: str) -> Iterator[Gcs]:
    """Every way in which the head at HOST:PORT fails to answer becomes a ConfigError."""
    wrong_port = f"give the head's HOST:PORT, usually with port {GCS_PORT}"
    if speaks_http(address):
        raise ConfigError(f"{address} speaks HTTP, as the Jobs API does; {wrong_port}, or use `launch submit`")
    import grpc

    token = find_token(address)
    try:
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            yield Gcs(channel, token)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise token_refusal(address, token) from None
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            raise ConfigError(f"{address} is another service, perhaps Ray Client; {wrong_port}") from None
        raise ConfigError(f"{address} does not answer as a Ray head ({error.code().name}); {wrong_port}") from None


def speaks_http(address: str) -> bool:
    """Whether HOST:PORT answers a plain HTTP request. A gRPC port does not."""
    host, port = split_address(address)
    try:
        connection = socket.create_connection((host.strip("[]"), port), _CONNECT_TIMEOUT)
    except (OSError, ValueError) as error:
        advice = "check the address, and that the cluster is up"
        if recorded_token(address):
            advice = "`launch cluster up` starts it again, and `launch cluster down` forgets it"
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"no Ray cluster answers at {address} ({cause}); {advice}") from None
    with connection:
        try:
            connection.sendall(b"GET /api/version HTTP/1.0\r\n\r\n")
            return connection.recv(5) == b"HTTP/"
        except OSError:
            return False


def check_joinable(address: str) -> str:
    """Check that this process can be a driver of the cluster, and return the address of its node there."""
    with open_gcs(address) as gcs:
        theirs = json.loads(gcs.value("cluster", "CLUSTER_METADATA") or "{}")
        nodes = gcs.nodes()
    import ray

    if find_token(address) is None and os.environ.get("RAY_AUTH_MODE", "").lower() != "disabled":
        raise ConfigError(f"the Ray cluster at {address} has no authentication; set RAY_AUTH_MODE=disabled to join it")
    parts = 2 if os.environ.get("RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL") == "minor" else 3
    for name, own, compared in (("Ray", ray.__version__, None), ("Python", platform.python_version(), parts)):
        other = theirs.get(f"{name.lower()}_version", own)
        if other.split(".")[:compared] != own.split(".")[:compared]:
            raise ConfigError(
                f"the Ray cluster at {address} runs {name} {other}, and this is {own}; "
                "install the same version, or use `launch submit`"
            )
    for node in sorted(nodes, key=lambda node: not node.is_head_node):
        if is_here(node.node_manager_address) and os.path.exists(node.raylet_socket_name):
            return node.node_manager_address
    raise ConfigError(
        f"this machine is not a node of the Ray cluster at {address}; "
        "run the command on a node or through `launch submit`, or give --ray-address local"
    )
