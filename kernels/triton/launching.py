"""How kernels are declared and launched.

From Hopper on, launches are programmatically dependent (PDL): a kernel starts while earlier ones still run. So on every
path it waits for them before it stores anything, and before it loads anything but the model's weights.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime.jit import JITCallable

from enfilade.kernels import backends

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
"""Triton's interpreter has no inline assembly, and no bfloat16 arithmetic."""


class GpuInfo(NamedTuple):
    num_sms: int
    shared_bytes: int
    pdl: bool


def on_volta(device: torch.device) -> bool:
    """Whether kernels are built for sm_70, as they may be on any GPU."""
    return (backends.chosen.name or _default_backend(device)) == backends.VOLTA


def gpu_info(device: torch.device) -> GpuInfo:
    return _gpu_info(device, on_volta(device), backends.chosen.reserved_sms)


@cache
def _default_backend(device: torch.device) -> str:
    if device.type != "cuda":
        return backends.TRITON
    return backends.default_backend(torch.cuda.get_device_capability(device))


@cache
def _gpu_info(device: torch.device, volta: bool, reserved_sms: int) -> GpuInfo:
    if device.type != "cuda":  # Triton's interpreter
        return GpuInfo(num_sms=8, shared_bytes=2**16, pdl=False)
    properties: Any = torch.cuda.get_device_properties(device)
    num_sms = properties.multi_processor_count - reserved_sms
    shared_bytes = properties.shared_memory_per_block_optin
    if volta:
        return GpuInfo(num_sms, min(shared_bytes, 96 * 1024), pdl=False)
    return GpuInfo(num_sms, shared_bytes, properties.major >= 9)


def _compile(source: Any, target: GPUTarget, options: dict[str, Any]) -> Any:
    """Triton's `arch` option alone would leave the last stages to build for the GPU that is present."""
    asked = int(options["arch"].removeprefix("sm"))
    compiled = triton.compile(source, GPUTarget("cuda", asked, 32), options)
    backends.note_compiled()
    # Turing runs Volta's machine code. Triton's PTX would need a newer driver than the rest does.
    if asked // 10 != int(target.arch) // 10:
        compiled.kernel = compiled.asm["ptx"].encode()  # The driver compiles it as it loads.
    return compiled


def _hash_callees_first(function: Any) -> None:
    """In Triton 3.6, a function's cache key depends on which of its callees have been hashed already.

    A replaced rank launches its kernels in another order than the first one did, and would compile them all again.
    """
    for name in function.fn.__code__.co_names:
        callee = function.__globals__.get(name)
        if isinstance(callee, JITCallable) and callee.hash is None and callee is not function:
            _hash_callees_first(callee)
    hash(function)


class _Kernel(triton.JITFunction):
    def create_binder(self) -> Any:
        _hash_callees_first(self)
        binder = super().create_binder()
        self.compile = _compile
        return binder


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, specialised on the alignment of the named arguments only, so that no other value recompiles it."""

    def declare(function: Callable[..., None]) -> Any:
        parameters = inspect.signature(function).parameters.values()
        loose = [p.name for p in parameters if p.annotation is not tl.constexpr and p.name not in aligned]
        make = triton.jit if INTERPRETED else _Kernel
        return make(function, do_not_specialize=loose, do_not_specialize_on_alignment=loose)

    return declare


def launch(function: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run a kernel on the current device and stream. Its first argument is a tensor, and its last is `PDL`.

    A kernel that has an `INVARIANT` before that is told whether the backend is a batch-invariant one.
    """
    pdl, invariant = gpu_info(args[0].device).pdl, backends.chosen.invariant
    if on_volta(args[0].device):
        options["arch"] = "sm70"
    if function.arg_names[-2] == "INVARIANT":
        options["INVARIANT"] = invariant
    if invariant:  # The compiler might fuse other multiplications and additions in each variant of a kernel.
        options["enable_fp_fusion"] = False
    function[grid](*args, PDL=pdl, launch_pdl=pdl, **options)


@cache
def constants(*values: int) -> tuple[tl.constexpr, ...]:
    """For the fields of a tuple argument. Triton finds a compiled kernel much sooner if they are the same objects."""
    return tuple(map(tl.constexpr, values))


# Triton's own versions of these two cost microseconds a call on the host.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Let the next kernel start, then wait until every earlier one has finished."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def await_inputs_first(PDL: tl.constexpr) -> None:
    """The other way round. The next kernel may then read this one's inputs before it waits, if it does so past L1."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)
