"""The few calls of the CUDA driver that PyTorch does not offer. They act on the thread's current context."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from enfilade.kernels.errors import KernelError

_MAX_DYNAMIC_SHARED_SIZE = 8
_UINT16 = 1
_SWIZZLE_128 = 3
_PROMOTE_128 = 2
_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 4, 6
_LAUNCH_CONFIG = struct.Struct("7IPPI0P")
"""`CUlaunchConfig`: the grid, the block, its shared memory, the stream, and the address and number of attributes."""
_ATTRIBUTE = struct.Struct("Q3I52x")
"""`CUlaunchAttribute`: its id and its value."""


class Block(NamedTuple):
    """What each block of a launch gets."""

    threads: int
    shared_bytes: int
    cluster: tuple[int, int] = (1, 1)
    """On Hopper: the blocks along x and y that run together, and can reach each other's shared memory."""


@cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise KernelError(f"the NVIDIA driver cannot be loaded: {error}") from None


def call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        _library().cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
        raise KernelError(f"{name} failed: {(text.value or b'error %d' % status).decode()}")


def version() -> tuple[int, int]:
    """The newest CUDA that the driver knows."""
    call("cuDriverGetVersion", ctypes.byref(number := ctypes.c_int()))
    return number.value // 1000, number.value % 1000 // 10


def pci_address(index: int) -> str:
    """A device's place on the bus. This makes no context, so it takes none of the GPU's memory."""
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device := ctypes.c_int()), index)
    call("cuDeviceGetPCIBusId", text := ctypes.create_string_buffer(32), len(text), device)
    return text.value.decode().lower()


def use_device(index: int) -> None:
    """Make the device's primary context current. PyTorch does so on a thread only when it first needs to."""
    device = ctypes.c_int()
    context = ctypes.c_void_p()
    call("cuDeviceGet", ctypes.byref(device), index)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)


def load_function(image: bytes, name: str, shared_bytes: int) -> ctypes.c_void_p:
    """From a cubin, or from PTX, which the driver compiles for the GPU."""
    module = ctypes.c_void_p()
    function = ctypes.c_void_p()
    call("cuModuleLoadData", ctypes.byref(module), image)
    call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
    call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE, shared_bytes)
    return function


def describe_tensor(address: int, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]) -> bytes:
    """A TMA descriptor of a tensor of 16-bit values, which Hopper reads in swizzled boxes.

    The innermost dimension comes first, and has no stride. The other strides are in bytes.
    """
    room = ctypes.create_string_buffer(192)
    wide = ctypes.c_uint64 * len(sizes)
    narrow = ctypes.c_uint32 * len(sizes)
    aligned = ctypes.c_void_p(ctypes.addressof(room) + -ctypes.addressof(room) % 64)
    shape = len(sizes), ctypes.c_void_p(address), wide(*sizes), wide(*strides), narrow(*box), narrow(*[1] * len(sizes))
    call("cuTensorMapEncodeTiled", aligned, _UINT16, *shape, 0, _SWIZZLE_128, _PROMOTE_128, 0)
    return ctypes.string_at(aligned, 128)


@cache
def _attributes(overlaps: bool, cluster: tuple[int, int]) -> tuple[Any, int]:
    """An array of them, and its length."""
    packed = [_ATTRIBUTE.pack(_PROGRAMMATIC_SERIALIZATION, 1, 0, 0)] if overlaps else []
    if cluster != (1, 1):
        packed.append(_ATTRIBUTE.pack(_CLUSTER_DIMENSION, *cluster, 1))
    return ctypes.create_string_buffer(b"".join(packed), 2 * _ATTRIBUTE.size), len(packed)


def launch(
    function: ctypes.c_void_p, grid: tuple[int, ...], block: Block, stream: int, parameters: bytes | list[bytes],
    overlaps: bool,
) -> None:  # fmt: skip
    """`parameters` are packed together, or one by one. `overlaps` makes it a programmatic dependent launch."""
    each = extra = None
    if isinstance(parameters, list):
        each = (ctypes.c_char_p * len(parameters))(*parameters)
    else:
        size = ctypes.c_size_t(len(parameters))
        # The buffer, its size and the end.
        extra = (ctypes.c_char_p * 5)(1, parameters, 2, ctypes.addressof(size), None)  # type: ignore[misc]
    sizes = *(*grid, 1, 1)[:3], block.threads, 1, 1, block.shared_bytes
    attributes, count = _attributes(overlaps, block.cluster)
    config = _LAUNCH_CONFIG.pack(*sizes, stream, ctypes.addressof(attributes), count)
    call("cuLaunchKernelEx", config, function, each, extra)
