"""The communicators of a rank: one across its stage's shards, and one to each stage that it talks to."""

from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from enfilade.parallel.topology import Place

# The driver finds dead and stalled ranks, and names them. This only has to outlast it.
_PATIENCE = timedelta(hours=2)


@dataclass(frozen=True)
class Link:
    """A communicator that carries tensors one way between two ranks, so that opposite traffic never queues."""

    peer: int
    group: dist.ProcessGroup


@dataclass
class Mesh:
    """A rank's place and its communicators. With none, it describes a rank without being one."""

    place: Place
    shards: dist.ProcessGroup | None = None
    upstream: Link | None = None
    downstream: Link | None = None
    feedback: list[Link] = field(default_factory=list)
    """On the last stage, a link to each other stage. Elsewhere, the link from the last."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum over the stage's shards, in place."""
        if self.place.tp > 1:
            dist.all_reduce(x, group=self.shards)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Every shard's `x`, stacked."""
        out = x.new_empty(self.place.tp, *x.shape)
        dist.all_gather(list(out.unbind()), x, group=self.shards)
        return out


def connect(place: Place, device: torch.device, rendezvous: str) -> Mesh:
    """Join the other ranks through the file `rendezvous`, and use each communicator once so that it is open."""
    mesh, size = Mesh(place), place.pp * place.tp
    if size == 1:
        return mesh
    backend = "nccl" if device.type == "cuda" else "gloo"
    store = dist.FileStore(rendezvous, size)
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
    return mesh
