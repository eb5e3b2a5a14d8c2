"""Traffic between stages: activations forward, and commits back from the last stage.

A receive is posted only once this rank has queued all the work that the sender waits for. So whatever is outstanding
ends without this rank's help, and a call that synchronises the device, such as loading a kernel, cannot deadlock.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from enfilade.parallel.collectives import Link, Mesh


class _Transfer(NamedTuple):
    step: int
    work: dist.Work
    tensor: Tensor
    incoming: bool


class Pipeline:
    """Non-blocking sends and receives, in step order. A tensor handed to it must not be written again."""

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self._mesh, self._device = mesh, device
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._open: deque[_Transfer] = deque()

    def receive(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The next tensor from the stage before. On a GPU the stream waits for it, and the host does not."""
        assert self._mesh.upstream is not None
        # From a side stream the transfer can overlap the previous step's layers.
        with torch.cuda.stream(self._side) if self._side else torch.no_grad():
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
            work = self._post(tensor, self._mesh.upstream, incoming=True)
        work.wait()
        if self._side:
            tensor.record_stream(torch.cuda.current_stream())
        return tensor

    def send(self, step: int, tensors: Iterable[Tensor]) -> None:
        """Pass tensors to the next stage."""
        assert self._mesh.downstream is not None
        for tensor in tensors:
            self._track(step, tensor, self._mesh.downstream, incoming=False)

    def share_commit(self, step: int, commit: Tensor) -> None:
        """On the last stage, send `commit` to the others. On those, start to receive into it."""
        for link in self._mesh.feedback:
            self._track(step, commit, link, incoming=not self._mesh.parallel.is_last)

    def settle(self, step: int) -> Iterator[Tensor]:
        """Wait for the transfers of all steps up to `step`, and yield the commits that were received."""
        while self._open and self._open[0].step <= step:
            transfer = self._open.popleft()
            transfer.work.wait()
            if transfer.incoming:
                yield transfer.tensor

    def _track(self, step: int, tensor: Tensor, link: Link, incoming: bool) -> None:
        self._open.append(_Transfer(step, self._post(tensor, link, incoming), tensor, incoming))

    @staticmethod
    def _post(tensor: Tensor, link: Link, incoming: bool) -> dist.Work:
        work = (dist.irecv if incoming else dist.isend)(tensor, link.peer, link.group)
        assert work is not None
        return work
