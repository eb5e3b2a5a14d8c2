"""Which backend serves a thread. A rank chooses once, as it starts. This module imports no PyTorch."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

VOLTA, TRITON = "sm70", "triton"


class _Choice(threading.local):
    name: str | None = None
    cache: str | None = None
    invariant: bool = False
    on_compiled: Callable[[], None] | None = None
    reserved_sms: int = 0
    """See `cuda/reserved_sms.py`."""


chosen = _Choice()


def choose(name: str | None, cache: str | None = None, invariant: bool = False) -> None:
    """Use the backend `name` on this thread, or with None the GPU's default. Compiled CUDA kernels go to `cache`.

    If `invariant`, the ops come from that backend's twin in `kernels/invariant/`.
    """
    chosen.name, chosen.cache, chosen.invariant = name, cache, invariant


@contextmanager
def choosing(name: str | None, cache: str | None = None, invariant: bool = False) -> Iterator[None]:
    before = chosen.name, chosen.cache, chosen.invariant
    choose(name, cache, invariant)
    try:
        yield
    finally:
        choose(*before)


@contextmanager
def watching_compiles(on_compiled: Callable[[], None]) -> Iterator[None]:
    """Call `on_compiled` after each kernel that this thread compiles."""
    before, chosen.on_compiled = chosen.on_compiled, on_compiled
    try:
        yield
    finally:
        chosen.on_compiled = before


def note_compiled() -> None:
    if chosen.on_compiled:
        chosen.on_compiled()


def default_backend(capability: tuple[int, int]) -> str:
    return TRITON if capability >= (8, 0) else VOLTA


def named_cache(given: str | None) -> str | None:
    """The folder that the user asked for, if any, as an absolute path."""
    named = given or os.environ.get("ENFILADE_KERNEL_CACHE")
    return os.path.abspath(os.path.expanduser(named)) if named else None


def cache_folder() -> Path:
    if named := named_cache(chosen.cache):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "enfilade" / "kernels"
