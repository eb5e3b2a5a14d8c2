"""Runs the CUDA C++ kernels on the CPU, with every access checked. It needs g++ 12 or later."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest
from torch import Tensor

from enfilade.kernels.cuda.kernel import ROOT, addresses

HERE = Path(__file__).parent
FLAGS = "-std=c++20", "-shared", "-fPIC", "-march=native", "-ffp-contract=off", "-fno-strict-aliasing", "-w"
WATCHING = (
    "-fsanitize=kernel-address,alignment",
    *(f"--param=asan-{name}=0" for name in ("instrumentation-with-call-threshold", "stack", "globals")),
)


class Index(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint) for name in "xyz"]


class Word(ctypes.Structure):
    _fields_ = ("integer", ctypes.c_long), ("real", ctypes.c_double)


@cache
def _folder():
    """Libraries are kept from run to run, until the emulator changes."""
    files = sorted(path for path in HERE.rglob("*.*") if path.suffix != ".pyc")
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]
    (folder := ROOT.parent / ".pytest_cache" / "emulator" / digest).mkdir(parents=True, exist_ok=True)
    return folder


@cache
def _library(name, source, *options):
    if not shutil.which("g++"):
        pytest.skip("running CUDA kernels on the CPU needs g++")
    if not (path := _folder() / f"{name}.so").exists():
        with tempfile.TemporaryDirectory(dir=_folder()) as private:
            command = ["g++", *FLAGS, *options, f"-I{HERE}", f"-I{ROOT}", HERE / source, "-o", f"{private}/out"]
            subprocess.run(command, check=True)
            os.replace(f"{private}/out", path)
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL if name == "threads" else ctypes.RTLD_LOCAL)


def load(kernel, device, variant):
    """In place of `Kernel.load`."""
    _library("threads", "threads.cpp", "-O2")
    names = f'-DSOURCE="{kernel.source}"', f"-DNAME={kernel.name}", *kernel.defines(variant)
    emulate = _library(kernel.stem(variant, 70), "entry.cpp", "-O1", "-fno-gnu-unique", *WATCHING, *names).emulate
    emulate.restype = ctypes.c_char_p

    def launch(grid, args, block):
        assert block is None
        values, stores = addresses(args), [x.untyped_storage() for x in args if isinstance(x, Tensor)]
        words = (Word * len(args))(*(Word(x if isinstance(x, int) else 0, x) for x in values))
        ends = [end for store in stores for end in (store.data_ptr(), store.data_ptr() + store.nbytes())]
        spans = (ctypes.c_void_p * (len(ends) + 2))(*ends)
        if problem := emulate(Index(*(*grid, 1, 1)[:3]), words, len(words), spans, len(stores) + 1):
            raise RuntimeError(f"{kernel.name}: {problem.decode()}")

    return launch
