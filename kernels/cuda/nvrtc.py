"""NVRTC, found by path: CUDA 13's cannot build for Volta, and CUDA 12's may be installed beside it."""

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from enfilade.kernels.errors import KernelError

INSTALL = "pip install nvidia-cuda-nvrtc-cu12"


class Built(NamedTuple):
    ptx: bytes
    cubin: bytes


class Nvrtc:
    def __init__(self, path: str) -> None:
        self.path = path
        self._library = ctypes.CDLL(path)
        major = ctypes.c_int()
        minor = ctypes.c_int()
        count = ctypes.c_int()
        self._library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self._library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        self._library.nvrtcGetSupportedArchs(targets := (ctypes.c_int * count.value)())
        self.version = f"{major.value}.{minor.value}"
        self.targets = list(targets)
        # It opens this by its bare name, which finds a wheel's copy only if that is already loaded.
        with suppress(OSError):
            ctypes.CDLL(str(Path(path).with_name(f"libnvrtc-builtins.so.{self.version}")))

    def compile(self, source: Path, options: Sequence[str]) -> Built:
        program = ctypes.c_void_p()
        words = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
        self._library.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), os.fsencode(source), 0, None, None)
        try:
            if self._library.nvrtcCompileProgram(program, len(words), words):
                log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise KernelError(f"NVRTC {self.version} cannot compile {source.name}:\n{log}")
            return Built(self._fetch(program, "PTX").rstrip(b"\0"), self._fetch(program, "CUBIN"))
        finally:
            self._library.nvrtcDestroyProgram(ctypes.byref(program))

    def _fetch(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(self._library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        getattr(self._library, f"nvrtcGet{what}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw


def _candidate_paths() -> Iterator[str]:
    """Wheels first, then a toolkit, then wherever the system looks."""
    folders = [Path(entry, "nvidia", wheel, "lib") for entry in sys.path for wheel in ("cuda_nvrtc", "cu13")]
    folders += [Path(sys.prefix, "lib"), Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "lib64")]
    names = "libnvrtc.so.12", "libnvrtc.so.13"
    yield from (str(folder / name) for folder in folders for name in names if os.path.exists(folder / name))
    yield from names


@cache
def find_nvrtc(target: int) -> Nvrtc | None:
    """An NVRTC that builds for a compute capability, such as 70."""
    for path in _candidate_paths():
        with suppress(OSError, AttributeError):
            if target in (found := Nvrtc(path)).targets:
                return found
    return None
