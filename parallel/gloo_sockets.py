"""Finds and closes Gloo's sockets. Gloo cannot abort a wait for a silent peer, but it notices a closed connection."""

import contextlib
import json
import os
import socket
import stat
from collections.abc import Iterator

import torch.distributed as dist

Socket = tuple[int, int]
"""A descriptor, and the inode that shows whether it still stands for the same socket."""


def find_peer_sockets(store: dist.Store, rank: int, size: int) -> set[Socket]:
    """This process's connections whose other end is in another rank. Every rank must call it.

    Only Gloo connects ranks to each other. Other threads, such as Ray's, open sockets to other processes at any time.
    """
    own = dict(_connections())
    store.set(f"sockets of {rank}", json.dumps(list(own.values())))
    peers = (json.loads(store.get(f"sockets of {peer}")) for peer in range(size) if peer != rank)
    mirrored = {(remote, local) for ends in peers for local, remote in ends}
    return {found for found, ends in own.items() if ends in mirrored}


def shut_down(sockets: set[Socket]) -> None:
    for descriptor, inode in sockets:
        with contextlib.suppress(OSError), _borrowed(descriptor) as connection:
            if os.fstat(connection.fileno()).st_ino == inode:
                connection.shutdown(socket.SHUT_RDWR)


def _connections() -> Iterator[tuple[Socket, tuple[str, str]]]:
    """Each TCP connection, with its local and its remote end."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                with _borrowed(descriptor) as connection:
                    if connection.family in (socket.AF_INET, socket.AF_INET6):
                        ends = str(connection.getsockname()[:2]), str(connection.getpeername()[:2])
                        yield (descriptor, status.st_ino), ends


def _borrowed(descriptor: int) -> socket.socket:
    return socket.socket(fileno=os.dup(descriptor))
