"""The one-shot all-reduce's kernel, and the memory that it shares between processes."""

import ctypes
from functools import cache

import torch
from torch import Tensor

from enfilade.kernels import backends
from enfilade.kernels.cuda import driver
from enfilade.kernels.cuda.kernel import Kernel

MAX_RANKS = 8
HANDLE_BYTES = 64
LANE_BYTES = 65664
BLOCK_BYTES, BLOCKS = 4096, 64
MAX_BYTES = BLOCKS * BLOCK_BYTES
KINDS = torch.float32, torch.float16, torch.bfloat16

_FOR_VOLTA = Kernel("cuda/all_reduce.cu", KIND=range(len(KINDS)))
_FOR_THIS_GPU = Kernel("cuda/all_reduce.cu", target=None, KIND=range(len(KINDS)))
_LAZY_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * HANDLE_BYTES),)


@cache
def _inbox(device: torch.device) -> ctypes.c_uint64:
    """The buffer that peers write to. It is never freed, since a peer may still have it mapped."""
    driver.use_device(device.index)
    driver.call("cuMemAlloc_v2", ctypes.byref(address := ctypes.c_uint64()), ctypes.c_size_t(BLOCKS * LANE_BYTES))
    return address


def empty_inbox(device: torch.device) -> tuple[int, bytes]:
    """This process's inbox, cleared, and the handle by which another opens it."""
    address = _inbox(device)
    handle = _Handle()
    driver.call("cuMemsetD8_v2", address, 0, ctypes.c_size_t(BLOCKS * LANE_BYTES))
    torch.cuda.synchronize(device)
    driver.call("cuIpcGetMemHandle", ctypes.byref(handle), address)
    return address.value, bytes(handle)


def open_inbox(handle: bytes) -> int:
    address = ctypes.c_uint64()
    driver.call("cuIpcOpenMemHandle_v2", ctypes.byref(address), _Handle.from_buffer_copy(handle), _LAZY_PEER_ACCESS)
    return address.value


def close_inbox(address: int) -> None:
    driver.call("cuIpcCloseMemHandle", ctypes.c_uint64(address))


def takes(x: Tensor) -> bool:
    """Whether the kernel can sum `x`. The answer depends only on what is the same on every rank."""
    return x.dtype in KINDS and x.nbytes <= MAX_BYTES and x.nbytes % 16 == 0


def all_reduce(x: Tensor, inboxes: Tensor, rank: int, given_up: Tensor, seconds: float) -> None:
    """Sum in place. `inboxes` holds every rank's address as int64, and `given_up` is one pinned int32."""
    whole = x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
    kernel = _FOR_VOLTA if backends.chosen.name == backends.VOLTA else _FOR_THIS_GPU
    args = whole, x.nbytes // 16, inboxes, rank, len(inboxes), given_up, round(seconds * 1e9)
    kernel((-(-x.nbytes // BLOCK_BYTES),), *args, KIND=KINDS.index(x.dtype))
    if whole is not x:
        x.copy_(whole)
