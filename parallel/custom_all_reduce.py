"""An all-reduce of small messages among GPUs that can map each other's memory: one kernel, and one wait."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from enfilade.kernels.cuda import all_reduce as kernel
from enfilade.kernels.errors import KernelError

TIMEOUT = 600.0
"""Seconds. A peer may be compiling, and the driver, which names the rank that is late, should notice first."""
_TRIAL_TIMEOUT = 20.0


class Unavailable(Exception):
    """A group cannot use the custom all-reduce. Either every rank of the group raises this, or none does."""


class CustomAllReduce:
    """A custom one-shot all-reduce, in which each rank writes straight to its peers' memory.

    All ranks of `group` must construct it together, and call it in the same order, on one stream at a time.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group = group
        self._device = device
        self._opened = list[int]()
        self._given_up = torch.zeros(1, dtype=torch.int32).pin_memory()
        self.timeout = _TRIAL_TIMEOUT
        try:
            self._connect()
            self._self_test()
        except BaseException:
            self.close()
            raise
        self.timeout = TIMEOUT

    takes = staticmethod(kernel.takes)

    def __call__(self, x: Tensor) -> None:
        kernel.all_reduce(x, self._inboxes, self._group.rank(), self._given_up, self.timeout)

    def check(self) -> None:
        """Raise if an earlier all-reduce gave up on a peer. This does not wait for the device."""
        if self._given_up.item():
            raise TimeoutError(f"an all-reduce gave up on another shard; it waits {self.timeout:g} s at most")

    def give_up(self) -> None:
        """Make the running all-reduce and all later ones stop waiting. Any thread may call this."""
        self._given_up.fill_(1)

    def close(self) -> None:
        self.give_up()
        torch.cuda.synchronize(self._device)
        while self._opened:
            with suppress(KernelError):
                kernel.close_inbox(self._opened.pop())

    def _connect(self) -> None:
        if self._group.size() > kernel.MAX_RANKS:
            raise Unavailable(f"there are more than {kernel.MAX_RANKS} shards")
        problem = ""
        own = 0
        handle = bytes(kernel.HANDLE_BYTES)
        try:
            own, handle = kernel.empty_inbox(self._device)
            for dtype in kernel.KINDS:  # Loading a kernel may wait for the device, so it cannot be left for later.
                nothing = torch.empty(0, dtype=dtype, device=self._device)
                kernel.all_reduce(nothing, nothing, 0, self._given_up, 0)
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
        self._inboxes = torch.tensor(addresses, dtype=torch.int64, device=self._device)

    def _self_test(self) -> None:
        """Check a few sums of small integers, which are exact.

        On some machines the mapping succeeds but writes are lost.
        """
        counting = torch.arange(kernel.MAX_BYTES // 4, device=self._device).float()
        size = self._group.size()
        sums = [counting + turn * self._group.rank() for turn in range(4)]
        expected = [counting * size + turn * (size * (size - 1) // 2) for turn in range(4)]
        for x in sums:
            self(x)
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
