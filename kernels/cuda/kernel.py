"""A CUDA C++ kernel: one file, compiled once for each variant into a cache on disk, and started with tensors.

Shapes are arguments, and at most choose among a few tiles. So the variants can be listed, and compiled elsewhere.
"""

import hashlib
import os
import re
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from enfilade.kernels import backends
from enfilade.kernels.cuda import driver
from enfilade.kernels.cuda.nvrtc import INSTALL, Built, find_nvrtc
from enfilade.kernels.errors import KernelError

ROOT = Path(__file__).resolve().parent.parent
KERNELS: list["Kernel"] = []
"""All that have been declared."""
HOPPER = 90
"""A kernel with this target may use the instructions that neither earlier nor later GPUs have."""

KINDS = {torch.float16: 1, torch.bfloat16: 2}
"""The macro `KIND` of `ampere.cuh`."""

Variant = tuple[int, ...]
Launcher = Callable[[tuple[int, ...], Sequence[Any], driver.Block | None], None]
_OPTIONS = "--std=c++17", "--generate-line-info"
_PACKING = {"u64": "q", "u32": "i", "f32": "f"}


class Kernel:
    """`path` holds a function of the file's name. `choices` are the values of each macro that selects a variant.

    It is built for `target`, or with None for the GPU in use. `where` drops the combinations that are never needed.
    One that `overlaps` starts while earlier kernels still run, from Hopper on, and must wait for them itself.
    """

    def __init__(
        self,
        path: str,
        target: int | None = 70,
        where: Callable[..., bool] | None = None,
        overlaps: bool = False,
        **choices: Iterable[int],
    ) -> None:
        self.source = ROOT / path
        self.target = target
        self.overlaps = overlaps
        self.macros = tuple(choices)
        self.name = self.source.stem
        self._choices = [tuple(values) for values in choices.values()]
        self._where = where
        self._launchers: dict[tuple[torch.device, Variant], Launcher] = {}
        KERNELS.append(self)

    @property
    def variants(self) -> list[Variant]:
        return list(filter(self._has, product(*self._choices)))

    def _has(self, variant: Variant) -> bool:
        is_listed = all(value in values for value, values in zip(variant, self._choices, strict=True))
        return is_listed and (self._where is None or self._where(**dict(zip(self.macros, variant, strict=True))))

    def __call__(self, grid: tuple[int, ...], *args: Any, **macros: int) -> None:
        """Start on the current stream. The first argument is a tensor, and None is a null pointer."""
        self.with_block(None, grid, *args, **macros)

    def with_block(self, block: driver.Block | None, grid: tuple[int, ...], *args: Any, **macros: int) -> None:
        """The same, where a block may have fewer threads and less shared memory than the source declares."""
        key = args[0].device, tuple(macros[name] for name in self.macros)
        if args[0].is_meta:
            return
        if key not in self._launchers:
            if not self._has(key[1]):
                raise ValueError(f"{self.name} has no variant {macros}")
            self._launchers[key] = self.load(*key)
        if all(grid):
            self._launchers[key](grid, args, block)

    def defines(self, variant: Variant) -> list[str]:
        return [f"-D{name}={int(value)}" for name, value in zip(self.macros, variant, strict=True)]

    def stem(self, variant: Variant, target: int) -> str:
        """Its files' name, which changes with the source and not with the compiler."""
        parts = [*(path.read_bytes() for path in dict.fromkeys(_sources(self.source))), *map(str.encode, _OPTIONS)]
        digest = hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]
        values = (f"{name.lower()}{int(value)}" for name, value in zip(self.macros, variant, strict=True))
        return "-".join([self.name, *values, f"sm_{target}", digest])

    def build(self, variant: Variant, target: int) -> Built:
        """From the cache, or else compiled and, if the cache can be written, kept there."""
        folder = backends.cache_folder()
        stem = self.stem(variant, target)
        with suppress(OSError):
            kept = Built(*((folder / f"{stem}.{kind}").read_bytes() for kind in Built._fields))
            if all(kept):
                return kept
        if not (compiler := find_nvrtc(target)):
            raise KernelError(
                f"{stem} is not in {folder}, and no NVRTC here builds for sm_{target}: run `{INSTALL}`, or point "
                f"--kernel-cache at what `launch doctor --compile sm_{target}` of this release wrote"
            )
        architecture = f"sm_{target}a" if self.target == HOPPER else f"sm_{target}"
        options = *_OPTIONS, f"--gpu-architecture={architecture}", f"--include-path={ROOT}", *self.defines(variant)
        built = compiler.compile(self.source, options)
        backends.note_compiled()
        with suppress(OSError):
            save(built, folder, stem)
        return built

    def load(self, device: torch.device, variant: Variant) -> Launcher:
        major, minor = torch.cuda.get_device_capability(device)
        target = self.target or 10 * major + minor
        ptx, cubin = self.build(variant, target)
        pack, threads, shared_bytes = read_entry(ptx)
        driver.use_device(index := device.index)
        function = driver.load_function(cubin if target // 10 == major else ptx, self.name, shared_bytes)

        declared, overlaps = driver.Block(threads, shared_bytes), self.overlaps and major >= 9

        def launch(grid: tuple[int, ...], args: Sequence[Any], block: driver.Block | None) -> None:
            stream = torch._C._cuda_getCurrentRawStream(index)
            driver.launch(function, grid, block or declared, stream, pack(*addresses(args)), overlaps)

        return launch


def addresses(args: Sequence[Any]) -> list[Any]:
    return [x.data_ptr() if isinstance(x, Tensor) else 0 if x is None else x for x in args]


def read_entry(ptx: bytes) -> tuple[Callable[..., bytes | list[bytes]], int, int]:
    """How to pack a kernel's parameters, and the threads and bytes of shared memory that its source declares."""
    text = ptx.decode()
    entry = re.search(r"\.entry \w+\(([^)]*)\)\s*\.maxntid (\d+)", text)
    if not entry:
        raise KernelError("a file in the kernel cache is damaged: delete it, or write it again")
    parameters = re.findall(r"\.param \.(\w+)[^,[]*(?:\[(\d+))?", entry[1])
    kinds = [f"{size}s" if size else _PACKING[kind] for kind, size in parameters]

    def one_by_one(*values: Any) -> list[bytes]:
        """Only the driver knows where an aligned structure goes."""
        return [struct.pack(kind, value) for kind, value in zip(kinds, values, strict=True)]

    pack = one_by_one if any(size for _, size in parameters) else struct.Struct("".join(kinds)).pack
    shared = re.search(r"\bshared_bytes = (\d+);", text)
    return pack, int(entry[2]), int(shared[1]) if shared else 0


def save(built: Built, folder: Path, stem: str) -> None:
    """Write a build to the cache. Several ranks may do so at once, so each file is renamed into place."""
    folder.mkdir(parents=True, exist_ok=True)
    for kind, content in built._asdict().items():
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as private:
            (draft := Path(private, kind)).write_bytes(content)
            os.replace(draft, folder / f"{stem}.{kind}")


def _sources(path: Path) -> Iterator[Path]:
    yield path
    for included in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE):
        yield from _sources(ROOT / included)
