"""Turns Triton's launches into compilations for a card that need not be there, for the rest of the process."""

from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from enfilade.kernels.triton import launching

CARDS = {
    70: launching.Card(80, 96 * 1024, pdl=False),
    80: launching.Card(108, 163 * 1024, pdl=False),
    86: launching.Card(84, 99 * 1024, pdl=False),
    90: launching.Card(132, 227 * 1024, pdl=True),
}


def compile_only(capability: int) -> list[Any]:
    """Returns the list that gathers the compiled kernels."""
    target, compiled, run = GPUTarget("cuda", capability, 32), list[Any](), triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    vars(launching)["_card"] = lambda *_: CARDS[capability]
    triton.JITFunction.run = lambda *args, **options: compiled.append(run(*args, **options | {"warmup": True}))
    return compiled
