"""Turns Triton's launches into compilations for a GPU that need not be there, for the rest of the process."""

from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from enfilade.kernels.triton import launching

GPUS = {
    70: launching.GpuInfo(80, 96 * 1024, pdl=False),
    80: launching.GpuInfo(108, 163 * 1024, pdl=False),
    86: launching.GpuInfo(84, 99 * 1024, pdl=False),
    89: launching.GpuInfo(128, 99 * 1024, pdl=False),
    90: launching.GpuInfo(132, 227 * 1024, pdl=True),
}


def compile_only(capability: int) -> list[Any]:
    """Returns the list that gathers the compiled kernels."""
    target = GPUTarget("cuda", capability, 32)
    compiled = list[Any]()
    run = triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    vars(launching)["_gpu_info"] = lambda *_: GPUS[capability]
    triton.JITFunction.run = lambda *args, **options: compiled.append(run(*args, **options | {"warmup": True}))
    return compiled
