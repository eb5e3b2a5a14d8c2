"""The communicators of a rank: one across its stage's shards, and one to each stage that it talks to."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from enfilade.parallel.custom_all_reduce import SHOTS, CustomAllReduce, Unavailable
from enfilade.parallel.gloo_sockets import Socket, find_peer_sockets, shut_down
from enfilade.parallel.link_sms import SMS_OF_A_LINK
from enfilade.parallel.topology import ParallelState
from enfilade.parallel.torch_compat import abort_all_groups, all_gather_into_tensor, nccl_options, reset_group_names

# The driver detects dead and stalled ranks and names them, so this timeout must never come first.
_TIMEOUT = timedelta(hours=2)
_LARGEST_GATHERED = 2**17
"""Up to this many bytes, one exchange of whole tensors is taken to be faster than two of pieces."""
_severing = threading.Lock()


@dataclass(frozen=True)
class Link:
    """A communicator that carries tensors one way between two ranks, so that opposite traffic never queues."""

    peer: int
    group: dist.ProcessGroup


@dataclass
class Mesh:
    """A rank's parallel state and its process groups. Without groups it only describes a rank, as for planning."""

    parallel: ParallelState
    shards: dist.ProcessGroup | None = None
    upstream: Link | None = None
    downstream: Link | None = None
    feedback: list[Link] = field(default_factory=list)
    """On the last stage, a link to each other stage. Elsewhere, the link from the last."""
    sockets: set[Socket] = field(default_factory=set)
    """Gloo's connections to other ranks, which `sever` shuts down."""
    custom: CustomAllReduce | None = None
    no_custom: str = ""
    """Why the custom all-reduce is not in use, if it was tried."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum over the stage's shards, in place."""
        if self.custom and (shots := self.custom.shots_for(x)):
            self.custom.all_reduce(x, shots)
        elif self.parallel.tp > 1:
            self._add_by_backend(x)
        return x

    def all_reduce_forms(self, x: Tensor) -> dict[str, Callable[[Tensor], None]]:
        """Every way to sum `x` in place, by name: "NCCL" or "Gloo", "one-shot" and "two-shot"."""
        forms: dict[str, Callable[[Tensor], None]] = {"NCCL" if x.is_cuda else "Gloo": self._add_by_backend}
        for name, shots in SHOTS.items():
            if self.custom and self.custom.takes(x, shots):
                forms[name] = partial(self.custom.all_reduce, shots=shots)
        return forms

    def all_gather(self, x: Tensor) -> Tensor:
        """Every shard's `x`, stacked."""
        out = x.new_empty(self.parallel.tp, *x.shape)
        all_gather_into_tensor(out.view(-1), x.contiguous().view(-1), group=self.shards)
        return out

    def _add_by_backend(self, x: Tensor) -> None:
        if self.parallel.invariant and self.parallel.tp > 2:  # A sum of two has only one order.
            self._add_pairwise(x)
        else:
            dist.all_reduce(x, group=self.shards)

    def _add_pairwise(self, x: Tensor) -> None:
        """The custom all-reduce's order, at any size. NCCL's and Gloo's own depend on the size and on the links."""
        if x.nbytes <= _LARGEST_GATHERED:
            x.copy_(_pairwise_sum(self.all_gather(x)))
            return
        # Each shard adds up one piece of every shard's x, and then all get all the pieces.
        shards, count = self.parallel.tp, x.numel()
        pieces = (F.pad(x.flatten(), (0, -count % shards)) if count % shards else x.contiguous()).view(shards, -1)
        received = torch.empty_like(pieces)
        dist.all_to_all_single(received, pieces, group=self.shards)
        all_gather_into_tensor(pieces.view(-1), _pairwise_sum(received), group=self.shards)
        if pieces.data_ptr() != x.data_ptr():
            x.copy_(pieces.flatten()[:count].view(x.shape))


def _pairwise_sum(parts: Tensor) -> Tensor:
    """Over the first dimension, neighbours first, and in float32."""
    sums = parts.float()
    while len(sums) > 1:
        sums = sums[0::2] + sums[1::2]
    return sums[0].to(parts.dtype)


def connect(
    parallel: ParallelState, device: torch.device, rendezvous: str | dist.Store, *, custom: bool = True
) -> Mesh:
    """Join the other ranks through a store or a file, and use each communicator once so that it is open."""
    mesh = Mesh(parallel)
    size = parallel.pp * parallel.tp
    if size == 1:
        return mesh
    backend = "nccl" if device.type == "cuda" else "gloo"
    store = dist.FileStore(rendezvous, size) if isinstance(rendezvous, str) else rendezvous
    store.set_timeout(_TIMEOUT)
    dist.init_process_group(backend, store=store, rank=parallel.rank, world_size=size, timeout=_TIMEOUT)
    probe = torch.zeros(1, device=device)

    # Every rank makes every group, in one order, whether or not it is a member.
    def link(source: int, target: int) -> Link | None:
        options = nccl_options(SMS_OF_A_LINK, _TIMEOUT) if backend == "nccl" else None
        group = dist.new_group([source, target], timeout=_TIMEOUT, pg_options=options)
        if parallel.rank == source:
            dist.send(probe, target, group)
            return Link(target, group)
        if parallel.rank == target:
            dist.recv(probe, source, group)
            return Link(source, group)
        return None

    if parallel.tp > 1:
        for stage in range(parallel.pp):
            group = dist.new_group(list(range(stage * parallel.tp, (stage + 1) * parallel.tp)), timeout=_TIMEOUT)
            if stage == parallel.stage:
                mesh.shards = group
                mesh.all_reduce(probe)
                if parallel.invariant:  # An all-to-all has connections of its own.
                    mesh.all_reduce(probe.new_zeros(_LARGEST_GATHERED))
    for rank in range(size - parallel.tp):
        if forward := link(rank, rank + parallel.tp):
            if rank == parallel.rank:
                mesh.downstream = forward
            else:
                mesh.upstream = forward
        same_shard_on_last_stage = size - parallel.tp + rank % parallel.tp
        if back := link(same_shard_on_last_stage, rank):
            mesh.feedback.append(back)
    if mesh.shards and custom and backend == "nccl":
        try:
            mesh.custom = CustomAllReduce(mesh.shards, device)
        except Unavailable as reason:
            mesh.no_custom = str(reason)
    if backend == "gloo":
        mesh.sockets = find_peer_sockets(store, parallel.rank, size)
    return mesh


def sever(mesh: Mesh) -> None:
    """Unblock everything that waits on the communicators, from any thread. Aborted NCCL kernels leave garbage."""
    with _severing:
        if custom := mesh.custom:
            custom.give_up()
        if dist.is_initialized() and dist.get_backend() == "nccl":
            # Abort in parallel: each abort waits for the device, where another group's kernel may be stuck.
            links = filter(None, (mesh.upstream, mesh.downstream, *mesh.feedback))
            groups = [*filter(None, [mesh.shards]), *(link.group for link in links)]
            device = torch.cuda.current_device()
            with ThreadPoolExecutor(len(groups) + 1, initializer=torch.cuda.set_device, initargs=(device,)) as pool:
                list(pool.map(dist.ProcessGroup.abort, groups))
            abort_all_groups()
        shut_down(mesh.sockets)
        mesh.sockets = set()


def disconnect(mesh: Mesh) -> None:
    """Destroy the communicators, so that the process can `connect` again."""
    sever(mesh)
    if mesh.custom:
        mesh.custom.close()
    # Layers keep a reference to the mesh, so it is reset in place.
    unconnected = Mesh(mesh.parallel)
    vars(mesh).update(vars(unconnected))
    if dist.is_initialized():
        dist.destroy_process_group()
    reset_group_names()
