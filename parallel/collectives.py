"""The communicators of a rank: one across its stage's shards, and one to each stage that it talks to."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from enfilade.parallel.custom_all_reduce import OneShot, Unavailable
from enfilade.parallel.gloo_sockets import Socket, find_peer_sockets, shut_down
from enfilade.parallel.topology import ParallelState

# The driver finds dead and stalled ranks, and names them. This only has to outlast it.
_PATIENCE = timedelta(hours=2)
_severing = threading.Lock()


@dataclass(frozen=True)
class Link:
    """A communicator that carries tensors one way between two ranks, so that opposite traffic never queues."""

    peer: int
    group: dist.ProcessGroup


@dataclass
class Mesh:
    """A rank's parallel state and its communicators. With none, it describes a rank without being one."""

    parallel: ParallelState
    shards: dist.ProcessGroup | None = None
    upstream: Link | None = None
    downstream: Link | None = None
    feedback: list[Link] = field(default_factory=list)
    """On the last stage, a link to each other stage. Elsewhere, the link from the last."""
    sockets: set[Socket] = field(default_factory=set)
    """Gloo's."""
    one_shot: OneShot | None = None
    no_one_shot: str = ""
    """Why not, where it was tried."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum over the stage's shards, in place."""
        if self.one_shot and self.one_shot.takes(x):
            self.one_shot(x)
        elif self.parallel.tp > 1:
            dist.all_reduce(x, group=self.shards)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Every shard's `x`, stacked."""
        out = x.new_empty(self.parallel.tp, *x.shape)
        dist.all_gather(list(out.unbind()), x, group=self.shards)
        return out


def connect(place: ParallelState, device: torch.device, rendezvous: str | dist.Store, *, one_shot: bool = True) -> Mesh:
    """Join the other ranks through a store or a file, and use each communicator once so that it is open."""
    mesh, size = Mesh(place), place.pp * place.tp
    if size == 1:
        return mesh
    backend = "nccl" if device.type == "cuda" else "gloo"
    store = dist.FileStore(rendezvous, size) if isinstance(rendezvous, str) else rendezvous
    store.set_timeout(_PATIENCE)
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=size, timeout=_PATIENCE)
    probe = torch.zeros(1, device=device)

    # Every rank makes every group, in one order, whether or not it is a member.
    def link(source: int, target: int) -> Link | None:
        group = dist.new_group([source, target], timeout=_PATIENCE)
        if place.rank == source:
            dist.send(probe, target, group)
            return Link(target, group)
        if place.rank == target:
            dist.recv(probe, source, group)
            return Link(source, group)
        return None

    for stage in range(place.pp if place.tp > 1 else 0):
        group = dist.new_group(list(range(stage * place.tp, (stage + 1) * place.tp)), timeout=_PATIENCE)
        if stage == place.stage:
            mesh.shards = group
            mesh.all_reduce(probe)
    for rank in range(size - place.tp):
        if forward := link(rank, rank + place.tp):
            if rank == place.rank:
                mesh.downstream = forward
            else:
                mesh.upstream = forward
        if back := link(size - place.tp + rank % place.tp, rank):
            mesh.feedback.append(back)
    if mesh.shards and one_shot and backend == "nccl":
        try:
            mesh.one_shot = OneShot(mesh.shards, device)
        except Unavailable as reason:
            mesh.no_one_shot = str(reason)
    if backend == "gloo":
        mesh.sockets = find_peer_sockets(store, place.rank, size)
    return mesh


def sever(mesh: Mesh) -> None:
    """From any thread, make all that waits on the communicators end. NCCL's kernels then leave nonsense behind."""
    with _severing:
        if one_shot := mesh.one_shot:
            one_shot.give_up()
        if dist.is_initialized() and dist.get_backend() == "nccl":
            # All at once: giving one up waits for the device, where a kernel of another may be stuck.
            links = filter(None, (mesh.upstream, mesh.downstream, *mesh.feedback))
            groups = [*filter(None, [mesh.shards]), *(link.group for link in links)]
            with ThreadPoolExecutor(len(groups) + 1) as pool:
                list(pool.map(dist.ProcessGroup.abort, groups))
            dist.distributed_c10d._abort_process_group()
        shut_down(mesh.sockets)
        mesh.sockets = set()


def disconnect(mesh: Mesh) -> None:
    """Leave the process free to `connect` again."""
    sever(mesh)
    if mesh.one_shot:
        mesh.one_shot.close()
    vars(mesh).update(vars(Mesh(mesh.parallel)))
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.distributed_c10d._world.group_count = 0  # Groups are named by it, and an interrupted `connect` has raised it.
