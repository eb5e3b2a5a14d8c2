"""The three sources of weights: safetensors files, a random generator, and a survey that reads nothing."""

import math
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from enfilade.kernels.formats import FP4_GROUP, FP8_BLOCK
from enfilade.parallel.layers import Kind
from enfilade.runtime.checkpoint.folder import fetch_file, is_from_hub, on_this_machine, weight_files, weight_map
from enfilade.runtime.config import EngineConfig
from enfilade.runtime.errors import ConfigError

_REALS, _INTEGERS = ("BF16", "F16", "F32", "F64"), ("I32", "I64")
_PACKED: dict[Kind, tuple[str, ...]] = {
    "fp8": ("F8_E4M3",),
    "fp4": ("I8", "U8"),
    "fp8 scales": ("F8_E8M0", "U8"),
    "fp4 scales": ("F8_E8M0", "U8"),
}


class TensorFiles:
    """The safetensors files of some folders, mapped and not yet read. Each folder's names get its prefix.

    `hubs` names, by prefix, the hub models whose missing files are fetched when a tensor in them is first wanted.
    """

    def __init__(self, folders: Mapping[str, Path], hubs: Mapping[str, str] | None = None) -> None:
        self._files: dict[str, tuple[Any, str]] = {}
        self._absent: dict[str, tuple[str, Path]] = {}
        self._hubs = hubs or {}
        for prefix, folder in folders.items():
            if not (paths := weight_files(folder)):
                raise ConfigError(f"{folder} has no .safetensors file; load_format dummy runs without weights")
            absent = {path.name for path in paths if prefix in self._hubs and not path.exists()}
            listed = weight_map(folder) if absent else {}
            self._absent |= {prefix + name: (prefix, folder / file) for name, file in listed.items() if file in absent}
            for path in (path for path in paths if path.name not in absent):
                self._open(prefix, path)
        self.names = set(self._files) | set(self._absent)

    def _open(self, prefix: str, path: Path) -> None:
        try:
            file = safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"cannot read {path}: {error if path.exists() else 'it is missing'}") from None
        self._files |= {prefix + name: (file, name) for name in file.keys()}  # noqa: SIM118

    def find(self, name: str, shape: tuple[int, ...], kinds: tuple[str, ...] = _REALS) -> Any:
        """A handle that reads the tensor's slices when it is indexed."""
        if name not in self._files and name in self._absent:
            prefix, path = self._absent[name]
            fetch_file(self._hubs[prefix], path)
            self._open(prefix, path)
        if name not in self._files:
            raise ConfigError(f"the checkpoint has no tensor {name}")
        file, stored_name = self._files[name]
        tensor = file.get_slice(stored_name)
        if tuple(tensor.get_shape()) != shape:
            raise ConfigError(f"{name} has the shape {tensor.get_shape()}, but config.json implies {list(shape)}")
        if tensor.get_dtype() not in kinds:
            raise ConfigError(f"{name} is stored as {tensor.get_dtype()}, and only {', '.join(kinds)} are supported")
        return tensor


def open_checkpoints(config: EngineConfig) -> TensorFiles:
    """In a rank, which may be on another machine than the driver."""
    names = {"": config.options.model, "drafter.": config.speculative.name if config.speculative else ""}
    folders = {prefix: on_this_machine(names[prefix], folder) for prefix, folder in config.folders.items()}
    return TensorFiles(
        folders, {prefix: names[prefix] for prefix, at in folders.items() if is_from_hub(names[prefix], at)}
    )


class _Source(ABC):
    device: torch.device

    def __init__(self, dtype: torch.dtype, files: TensorFiles | None) -> None:
        self.dtype, self._files = dtype, files

    @abstractmethod
    def read_stack(
        self, names: Sequence[str], kind: Kind, shape: tuple[int, ...], part: range | None = None, dim: int = 0
    ) -> Tensor: ...

    def read(self, name: str, shape: tuple[int, ...], part: range | None = None, dim: int = 0) -> Tensor:
        return self.read_stack([name], "activations", shape, part, dim)[0]

    def has(self, name: str) -> bool:
        return self._files is not None and name in self._files.names

    def _empty(self, count: int, kind: Kind, shape: tuple[int, ...], part: range | None, dim: int) -> Tensor:
        cut = shape if part is None else (*shape[:dim], len(part), *shape[dim + 1 :])
        dtype = torch.uint8 if kind in _PACKED else torch.float32 if kind == "float32" else self.dtype
        return torch.empty(count, *cut, dtype=dtype, device=self.device)


class Survey(_Source):
    """Counts what a model would read, and checks it against `files` if there are any."""

    device = torch.device("meta")

    def __init__(self, dtype: torch.dtype, files: TensorFiles | None = None) -> None:
        super().__init__(dtype, files)
        self.sizes: Counter[str] = Counter()
        """The bytes read of each tensor."""

    @property
    def bytes(self) -> int:
        return self.sizes.total()

    def read_stack(
        self, names: Sequence[str], kind: Kind, shape: tuple[int, ...], part: range | None = None, dim: int = 0
    ) -> Tensor:
        stack = self._empty(len(names), kind, shape, part, dim)
        size = stack.nbytes // len(names)
        for name in names:
            if self._files:
                self._files.find(name, shape, _PACKED.get(kind, _REALS))
            self.sizes[name] += size
        return stack

    def read_integers(self, name: str, shape: tuple[int, ...], below: int | None = None) -> Tensor:
        if self._files:
            stored = self._files.find(name, shape, _INTEGERS)
            if below is not None and ((stored[:] < 0) | (stored[:] >= below)).any():
                raise ConfigError(f"{name} holds a number that is not from 0 to {below - 1}")
        table = torch.empty(shape, dtype=torch.int64, device=self.device)
        self.sizes[name] = table.nbytes
        return table


class Loader(_Source):
    """Reads slices from `files`. With none it makes random weights, the same in every layout on one kind of device."""

    def __init__(
        self,
        files: TensorFiles | None,
        device: torch.device,
        dtype: torch.dtype,
        seed: int,
        on_read: Callable[[int], None],
    ) -> None:
        super().__init__(dtype, files)
        self.device, self._seed, self._on_read = device, seed, on_read
        self._generator = torch.Generator(device)

    def read_stack(
        self, names: Sequence[str], kind: Kind, shape: tuple[int, ...], part: range | None = None, dim: int = 0
    ) -> Tensor:
        stack = self._empty(len(names), kind, shape, part, dim)
        index = (slice(None),) * dim + (slice(None) if part is None else slice(part.start, part.stop),)
        for name, target in zip(names, stack, strict=True) if stack.numel() else ():
            if self._files:
                piece = self._files.find(name, shape, _PACKED.get(kind, _REALS))[index]
            else:
                piece = self._random(name, kind, shape)[index]
            target.copy_(piece.view(torch.uint8) if kind in _PACKED else piece)
            del piece
        if not self._files and self.device.type == "cuda" and math.prod(shape) > 2**24:
            torch.cuda.empty_cache()  # Or later weights would settle in the large block that the draw has left.
        self._on_read(stack.nbytes)
        return stack

    def read_integers(self, name: str, shape: tuple[int, ...], below: int | None = None) -> Tensor:
        if self._files:
            table = self._files.find(name, shape, _INTEGERS)[:].to(self.device, torch.int64)
        else:  # Neighbours differ, as the experts of one token do.
            starts = torch.randint(below or 1, (*shape[:-1], 1), generator=self._seeded(name), device=self.device)
            table = (starts + torch.arange(shape[-1], device=self.device) * 37) % (below or 1)
        self._on_read(table.nbytes)
        return table

    def _seeded(self, name: str) -> torch.Generator:
        return self._generator.manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))

    def _random(self, name: str, kind: Kind, shape: tuple[int, ...]) -> Tensor:
        """A matrix roughly keeps the size of its input."""
        draw: dict[str, Any] = {"size": shape, "generator": self._seeded(name), "device": self.device}
        if kind == "fp4":
            return torch.randint(256, dtype=torch.uint8, **draw)
        if kind == "fp8":
            return torch.randn(**draw).mul_(64).clamp_(-448, 448).to(torch.float8_e4m3fn)
        if kind in _PACKED:
            deviation, group = (64, FP8_BLOCK) if kind == "fp8 scales" else (3, FP4_GROUP)
            middle = 127 - round(math.log2(deviation * math.sqrt(shape[-1] * group)))
            return torch.randint(middle - 1, middle + 1, dtype=torch.uint8, **draw)
        if len(shape) > 1:
            return torch.randn(**draw).div_(math.sqrt(shape[-1]))
        return torch.randn(**draw).mul_(0.1).add_(0 if name.endswith("bias") else 1)
