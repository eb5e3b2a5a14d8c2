"""Traffic between stages: activations forward, and commits back from the last stage.

A receive is posted only once this rank has queued all the work that the sender waits for. So whatever is outstanding
ends without this rank's help, and a call that synchronises the device, such as loading a kernel, cannot deadlock.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from enfilade.parallel.collectives import Link, Mesh
from enfilade.parallel.stage_message import MessageLayout
from enfilade.parallel.topology import ParallelState

_SLOTS = 2
"""In each ring of buffers: one for the step that runs, and one for the transfer beside it."""


def ring_bytes(parallel: ParallelState, layout: MessageLayout, max_tokens: int) -> int:
    """The memory of a rank's buffers. It has a ring for each neighbouring stage."""
    neighbours = (not parallel.is_first) + (not parallel.is_last)
    return neighbours * _SLOTS * layout.largest_slice(max_tokens)


class _CommitTransfer(NamedTuple):
    step: int
    work: dist.Work
    commit: Tensor


class Pipeline:
    """Sends and receives in step order. On a GPU the streams wait for them, and the host does not."""

    def __init__(self, mesh: Mesh, device: torch.device, layout: MessageLayout, max_tokens: int) -> None:
        self._mesh, self._layout = mesh, layout
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None

        def ring(link: Link | None) -> deque[Tensor]:
            size = layout.largest_slice(max_tokens)
            return deque(torch.empty(size, dtype=torch.uint8, device=device) for _ in range(_SLOTS if link else 0))

        self._incoming, self._outgoing = ring(mesh.upstream), ring(mesh.downstream)
        self._sends: deque[dist.Work] = deque()
        self._commits: deque[_CommitTransfer] = deque()

    def receive(self, tokens: int) -> dict[str, Tensor]:
        """The next tensors from the stage before. They are valid until the next call."""
        assert self._mesh.upstream is not None
        self._incoming.rotate()
        message = self._incoming[0][: self._layout.slice_bytes(tokens)]
        # From a side stream the transfer can overlap the previous step's layers.
        with torch.cuda.stream(self._side) if self._side else torch.no_grad():
            work = _post(message, self._mesh.upstream, incoming=True)
        if self._side:  # The next transfer overwrites the previous step's slot, so it waits for that step.
            self._side.wait_stream(torch.cuda.current_stream())
        work.wait()
        if not self._layout.is_sliced(tokens):
            return self._layout.unpack(message, tokens)
        tensors = self._layout.unpack(self._mesh.all_gather(message).flatten(), tokens)
        if self._mesh.parallel.shard > 0:  # Partial sums were completed for slicing, and must count once.
            for name in self._layout.partial_sums:
                tensors[name].zero_()
        return tensors

    def send(self, tensors: Mapping[str, Tensor], tokens: int) -> int:
        """Pass tensors to the next stage, and return the bytes that this rank sends. Partial sums are overwritten."""
        assert self._mesh.downstream is not None
        if self._layout.is_sliced(tokens):
            sums = {name: self._mesh.all_reduce(tensors[name]) for name in self._layout.partial_sums}
            tensors = {**tensors, **sums}
        if len(self._sends) == _SLOTS:
            self._sends.popleft().wait()
        self._outgoing.rotate()
        message = self._outgoing[0][: self._layout.slice_bytes(tokens)]
        self._layout.pack(tensors, tokens, self._mesh.parallel.shard, message)
        self._sends.append(_post(message, self._mesh.downstream, incoming=False))
        return len(message)

    def share_commit(self, step: int, commit: Tensor) -> None:
        """On the last stage, send `commit` to the others. On those, start to receive into it.

        The receive is posted now, and not when a step needs it: until then the last stage's send could not end.
        """
        for link in self._mesh.feedback:
            work = _post(commit, link, incoming=not self._mesh.parallel.is_last)
            self._commits.append(_CommitTransfer(step, work, commit))

    def settle(self, step: int) -> Iterator[Tensor]:
        """Wait for the commits of all steps up to `step`, and yield those that were received."""
        while self._commits and self._commits[0].step <= step:
            transfer = self._commits.popleft()
            transfer.work.wait()
            if not self._mesh.parallel.is_last:
                yield transfer.commit


def _post(tensor: Tensor, link: Link, incoming: bool) -> dist.Work:
    work = (dist.irecv if incoming else dist.isend)(tensor, link.peer, link.group)
    assert work is not None
    return work
