"""The custom all-reduce's kernel, and the memory that it shares between processes."""

import ctypes
import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from enfilade.kernels import backends
from enfilade.kernels.cuda import driver
from enfilade.kernels.cuda.kernel import Kernel

MAX_RANKS = 8
HANDLE_BYTES = 64
KINDS = torch.float32, torch.float16, torch.bfloat16
PACK_BYTES = 16
SLOT_BYTES = 2**18
LANE_BYTES = 2 * SLOT_BYTES + 128
LANES = 64
INBOX_BYTES = LANES * LANE_BYTES
"""What a rank allocates for the custom all-reduce, outside PyTorch."""
SMALLEST_SHARE = 4096
"""Without a norm, a block takes a multiple of this many bytes."""
_ROUNDING_BYTES = MAX_RANKS * 128
"""Two shots round each rank's part of a block's share up to whole cache lines."""


def _is_needed(KIND: int, NORM: int, GAIN: int) -> bool:
    """An update has the type of the norm's result, or is float32."""
    return KIND == GAIN or bool(NORM and KINDS[KIND] == torch.float32)


_CHOICES = {"KIND": range(len(KINDS)), "NORM": range(2), "GAIN": range(len(KINDS))}
_FOR_VOLTA = Kernel("cuda/all_reduce.cu", target=70, where=_is_needed, overlaps=False, **_CHOICES)
_FOR_THIS_GPU = Kernel("cuda/all_reduce.cu", target=None, where=_is_needed, overlaps=True, **_CHOICES)
_LAZY_PEER_ACCESS = 1


class Peers(NamedTuple):
    """The ranks that sum together, as one of them sees them."""

    inboxes: Tensor
    """Every rank's address, as int64."""
    rank: int
    blocks: int
    """The most blocks of a launch, the same on every rank. They wait for their peers, so all must run at once."""
    given_up: Tensor
    """One pinned int32."""
    timeout: float


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * HANDLE_BYTES),)


@cache
def _inbox(device: torch.device) -> ctypes.c_uint64:
    """The buffer that peers write to. It is never freed, since a peer may still have it mapped."""
    driver.use_device(device.index)
    driver.call("cuMemAlloc_v2", ctypes.byref(address := ctypes.c_uint64()), ctypes.c_size_t(INBOX_BYTES))
    return address


def empty_inbox(device: torch.device) -> tuple[int, bytes]:
    """This process's inbox, cleared, and the handle by which another opens it."""
    address = _inbox(device)
    handle = _Handle()
    driver.call("cuMemsetD8_v2", address, 0, ctypes.c_size_t(INBOX_BYTES))
    torch.cuda.synchronize(device)
    driver.call("cuIpcGetMemHandle", ctypes.byref(handle), address)
    return address.value, bytes(handle)


def open_inbox(handle: bytes) -> int:
    address = ctypes.c_uint64()
    driver.call("cuIpcOpenMemHandle_v2", ctypes.byref(address), _Handle.from_buffer_copy(handle), _LAZY_PEER_ACCESS)
    return address.value


def close_inbox(address: int) -> None:
    driver.call("cuIpcCloseMemHandle", ctypes.c_uint64(address))


def load(device: torch.device) -> None:
    """Load every variant now. Loading may wait for the device, where a kernel may be waiting for this rank."""
    kernel, nothing = _kernel(), torch.empty(0, device=device)
    for variant in kernel.variants:
        kernel((0,), nothing, **dict(zip(kernel.macros, variant, strict=True)))


def version() -> str:
    """It changes with the kernel's source, and with the backend."""
    kernel = _kernel()
    return kernel.stem(kernel.variants[0], kernel.target or 0)


def takes(x: Tensor, peers: Peers, shots: int, weight: Tensor | None = None) -> bool:
    """Whether the kernel can sum `x`, and norm its rows if there is a `weight`. All ranks get the same answer."""
    unit = x.nbytes if weight is None else _row_bytes(x)
    if x.dtype not in KINDS or unit % PACK_BYTES:
        return False
    if weight is not None and (weight.dtype not in KINDS or x.dtype not in (weight.dtype, torch.float32)):
        return False
    share = _share(x, peers, weight is not None)
    return (share * len(peers.inboxes) if shots == 1 else share + _ROUNDING_BYTES) <= SLOT_BYTES


def all_reduce(x: Tensor, peers: Peers, shots: int) -> None:
    """Sum in place, in one shot or two."""
    whole = _aligned(x)
    _launch(whole, peers, shots, (None, None, None, 0, 0.0, 0), None)
    if whole is not x:
        x.copy_(whole)


def all_reduce_add_norm(
    x: Tensor, peers: Peers, shots: int, residual: Tensor, weight: Tensor, eps: float, plus_one: bool
) -> Tensor:
    """`ops.add_norm`, with the sum of the ranks' `x` as its update. `x` stays as it is."""
    whole, out = _aligned(residual), weight.new_empty(x.shape)
    norm = whole, _aligned(weight), out, _row_bytes(x) // PACK_BYTES, float(eps), int(plus_one)
    _launch(_aligned(x), peers, shots, norm, weight.dtype)
    if whole is not residual:
        residual.copy_(whole)
    return out


def _launch(x: Tensor, peers: Peers, shots: int, norm: tuple[Any, ...], gain: torch.dtype | None) -> None:
    share = _share(x, peers, gain is not None)
    message = x, x.nbytes // PACK_BYTES, share // PACK_BYTES, shots
    group = peers.inboxes, peers.rank, len(peers.inboxes), peers.given_up, round(peers.timeout * 1e9)
    macros = {"KIND": KINDS.index(x.dtype), "NORM": int(gain is not None), "GAIN": KINDS.index(gain or x.dtype)}
    _kernel()((math.ceil(x.nbytes / share),), *message, *group, *norm, **macros)


def _share(x: Tensor, peers: Peers, by_rows: bool) -> int:
    """The bytes that one block takes."""
    unit = _row_bytes(x) if by_rows else SMALLEST_SHARE
    return max(math.ceil(x.nbytes / (unit * peers.blocks)), 1) * unit


def _row_bytes(x: Tensor) -> int:
    return x.shape[-1] * x.itemsize


def _aligned(x: Tensor) -> Tensor:
    """`x`, or a copy that the kernel can read. Where a tensor lies may differ between ranks, so it decides nothing."""
    return x if x.is_contiguous() and x.data_ptr() % PACK_BYTES == 0 else x.clone(memory_format=torch.contiguous_format)


def _kernel() -> Kernel:
    return _FOR_VOLTA if backends.chosen.name == backends.VOLTA else _FOR_THIS_GPU
