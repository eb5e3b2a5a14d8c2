"""An all-reduce of up to a few MiB among GPUs that can map each other's memory, in one kernel."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from enfilade.kernels.cuda import all_reduce as kernel
from enfilade.kernels.errors import KernelError

TIMEOUT = 600.0
"""Seconds. A peer may be compiling, and the driver, which names the rank that is late, should notice first."""
_TRIAL_TIMEOUT = 20.0
ONE_SHOT, TWO_SHOT = "one-shot", "two-shot"
SHOTS = {ONE_SHOT: 1, TWO_SHOT: 2}


class Unavailable(Exception):
    """A group cannot use the custom all-reduce. Either every rank of the group raises this, or none does."""


class Limits(NamedTuple):
    """The largest message of each form, in bytes. One shot comes first, and NCCL takes what is beyond both."""

    one_shot: int = 0
    two_shot: int = 0


class CustomAllReduce:
    """An all-reduce in which each rank writes straight to its peers' memory.

    All ranks of `group` must construct it together, give it the same `limits`, and call it in the same order, on one
    stream at a time.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.limits = Limits()
        self._group = group
        self._device = device
        self._opened = list[int]()
        self._given_up = torch.zeros(1, dtype=torch.int32).pin_memory()
        try:
            self.peers = self._connect()
            self._self_test()
        except BaseException:
            self.close()
            raise
        self.peers = self.peers._replace(timeout=TIMEOUT)

    def takes(self, x: Tensor, shots: int) -> bool:
        """Whether this form can sum `x` at all, whatever the limits."""
        return kernel.takes(x, self.peers, shots)

    def shots_for(self, x: Tensor, weight: Tensor | None = None) -> int:
        """The form that the limits give `x`, or 0 if none can sum it, and also apply a norm's `weight` if given."""
        shots = 1 if x.nbytes <= self.limits.one_shot else 2 if x.nbytes <= self.limits.two_shot else 0
        return shots if shots and kernel.takes(x, self.peers, shots, weight) else 0

    def all_reduce(self, x: Tensor, shots: int) -> None:
        kernel.all_reduce(x, self.peers, shots)

    def all_reduce_add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, plus_one: bool) -> Tensor:
        """`ops.add_norm` with the sum of `x` as its update, where `shots_for(x, weight)` is not 0."""
        return kernel.all_reduce_add_norm(x, self.peers, self.shots_for(x, weight), residual, weight, eps, plus_one)

    def check(self) -> None:
        """Raise if an earlier all-reduce gave up on a peer. This does not wait for the device."""
        if self._given_up.item():
            raise TimeoutError(f"an all-reduce gave up on another shard; it waits {self.peers.timeout:g} s at most")

    def give_up(self) -> None:
        """Make the running all-reduce and all later ones stop waiting. Any thread may call this."""
        self._given_up.fill_(1)

    def close(self) -> None:
        self.give_up()
        torch.cuda.synchronize(self._device)
        while self._opened:
            with suppress(KernelError):
                kernel.close_inbox(self._opened.pop())

    def _connect(self) -> kernel.Peers:
        if self._group.size() > kernel.MAX_RANKS:
            raise Unavailable(f"there are more than {kernel.MAX_RANKS} shards")
        problem = ""
        own = 0
        handle = bytes(kernel.HANDLE_BYTES)
        try:
            own, handle = kernel.empty_inbox(self._device)
            kernel.load(self._device)
        except KernelError as error:
            problem = str(error)
        limited = os.environ.get("NCCL_P2P_DISABLE", "0") != "0" or os.environ.get("NCCL_P2P_LEVEL")
        self._agree("NCCL_P2P_DISABLE or NCCL_P2P_LEVEL is set" if limited else problem)
        if len(set(self._gather(_machine()))) > 1:
            raise Unavailable("the shards are on several machines")
        addresses = []
        try:
            for rank, theirs in enumerate(self._gather(handle)):
                if rank != self._group.rank():
                    self._opened.append(kernel.open_inbox(theirs))
                addresses.append(own if rank == self._group.rank() else self._opened[-1])
        except KernelError as error:
            problem = f"the GPUs cannot map each other's memory ({error})"
        self._agree(problem)
        inboxes = torch.tensor(addresses, dtype=torch.int64, device=self._device)
        return kernel.Peers(inboxes, self._group.rank(), self._most_blocks(), self._given_up, _TRIAL_TIMEOUT)

    def _most_blocks(self) -> int:
        """One for each SM of the smallest GPU. Two fit on an SM, so all run even while NCCL holds half of the SMs."""
        own = min(kernel.LANES, torch.cuda.get_device_properties(self._device).multi_processor_count)
        return min(count for (count,) in self._gather(bytes([own])))

    def _self_test(self) -> None:
        """Check a few sums of small integers, which are exact, through both slots of every lane.

        On some machines the mapping succeeds but writes are lost.
        """
        counting = torch.arange(self.peers.blocks * kernel.SMALLEST_SHARE // 4, device=self._device).float()
        size, forms = self._group.size(), (1, 2, 1, 2)
        sums = [counting + turn * self._group.rank() for turn in range(len(forms))]
        expected = [counting * size + turn * (size * (size - 1) // 2) for turn in range(len(forms))]
        for x, shots in zip(sums, forms, strict=True):
            self.all_reduce(x, shots)
        self._agree("" if all(map(torch.equal, sums, expected)) else "a trial between the GPUs gave a wrong sum")

    def _gather(self, own: bytes) -> list[bytes]:
        every = torch.empty(self._group.size(), len(own), dtype=torch.uint8, device=self._device)
        dist.all_gather(list(every.unbind()), every.new_tensor(list(own)), group=self._group)
        return [bytes(row) for row in every.tolist()]

    def _agree(self, problem: str) -> None:
        """If any rank has a problem, raise the first on every rank."""
        for message in self._gather(problem.encode()[:400].ljust(400)):
            if message.strip():
                raise Unavailable(message.rstrip().decode(errors="replace"))


def _machine() -> bytes:
    """An id of the machine, which is the same in all its containers."""
    try:
        return hashlib.sha256(Path("/proc/sys/kernel/random/boot_id").read_bytes()).digest()
    except OSError:
        return hashlib.sha256(os.uname().nodename.encode()).digest()
