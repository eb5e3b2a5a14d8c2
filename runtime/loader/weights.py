"""The three sources of weights: safetensors files, a random generator, and a survey that reads nothing."""

import math
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from enfilade.kernels.formats import FP4_GROUP, FP8_BLOCK
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.tensor_files import REALS, TensorFiles

Kind = Literal["activations", "float32", "fp8", "fp8 scales", "fp4", "fp4 scales"]
"""What a tensor is read as. The first two are converted to that type. The others stay bytes, as they are stored."""
_INTEGERS = ("I32", "I64")
_PACKED: dict[Kind, tuple[str, ...]] = {
    "fp8": ("F8_E4M3",),
    "fp4": ("I8", "U8"),
    "fp8 scales": ("F8_E8M0", "U8"),
    "fp4 scales": ("F8_E8M0", "U8"),
}


class Weights(ABC):
    """Where a layer's tensors come from. Each is asked for by its name in the checkpoint, and with its whole shape."""

    device: torch.device

    def __init__(self, dtype: torch.dtype, files: TensorFiles | None) -> None:
        self.dtype, self._files = dtype, files

    def read(self, name: str, shape: tuple[int, ...], part: range | None = None, dim: int = 0) -> Tensor:
        """The slice `part` along `dim` of one tensor, in the activations' type."""
        return self.read_stack([name], "activations", shape, part, dim)[0]

    def read_float32(self, name: str, shape: tuple[int, ...], part: range | None = None) -> Tensor:
        return self.read_stack([name], "float32", shape, part)[0]

    @abstractmethod
    def read_stack(
        self, names: Sequence[str], kind: Kind, shape: tuple[int, ...], part: range | None = None, dim: int = 0
    ) -> Tensor:
        """Tensors of one shape, each sliced as by `read`, stacked."""

    @abstractmethod
    def read_integers(self, name: str, shape: tuple[int, ...], below: int | None = None) -> Tensor:
        """A whole table of indices, as int64. With `below`, they are checked to be from 0 up to that."""

    def has(self, name: str) -> bool:
        """Whether the checkpoint has a tensor. With dummy weights it has none."""
        return self._files is not None and name in self._files.locations

    def _empty(self, count: int, kind: Kind, shape: tuple[int, ...], part: range | None, dim: int) -> Tensor:
        cut = shape if part is None else (*shape[:dim], len(part), *shape[dim + 1 :])
        dtype = torch.uint8 if kind in _PACKED else torch.float32 if kind == "float32" else self.dtype
        return torch.empty(count, *cut, dtype=dtype, device=self.device)


class Survey(Weights):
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
                self._files.check(name, shape, _PACKED.get(kind, REALS))
            self.sizes[name] += size
        return stack

    def read_integers(self, name: str, shape: tuple[int, ...], below: int | None = None) -> Tensor:
        if self._files:
            self._files.check(name, shape, _INTEGERS)
            stored = self._files.peek(name)
            if below is not None and ((stored < 0) | (stored >= below)).any():
                raise ConfigError(f"{name} holds a number that is not from 0 to {below - 1}")
        table = torch.empty(shape, dtype=torch.int64, device=self.device)
        self.sizes[name] = table.nbytes
        return table


class Loader(Weights):
    """Reads slices from `files`, which a `Survey` has checked.

    With none it makes random weights, the same in every layout on one kind of device.
    """

    def __init__(
        self,
        files: TensorFiles | None,
        device: torch.device,
        dtype: torch.dtype,
        seed: int | None,
        on_read: Callable[[int], None],
    ) -> None:
        super().__init__(dtype, files)
        self.device, self._seed, self._on_read = device, seed or 0, on_read

    def read_stack(
        self, names: Sequence[str], kind: Kind, shape: tuple[int, ...], part: range | None = None, dim: int = 0
    ) -> Tensor:
        stack = self._empty(len(names), kind, shape, part, dim)
        index = (slice(None),) * dim + (slice(None) if part is None else slice(part.start, part.stop),)
        for name, target in zip(names, stack, strict=True) if stack.numel() else ():
            piece = self._files.read(name, index) if self._files else self._random(name, kind, shape)[index]
            target.copy_(piece.view(torch.uint8) if kind in _PACKED else piece)
            del piece
        if not self._files and self.device.type == "cuda" and math.prod(shape) > 2**24:
            torch.cuda.empty_cache()  # Or later weights would settle in the large block that the draw has left.
        self._on_read(stack.nbytes)
        return stack

    def read_integers(self, name: str, shape: tuple[int, ...], below: int | None = None) -> Tensor:
        if self._files:
            table = self._files.read(name).to(self.device, torch.int64, copy=True)
        else:  # Neighbours differ, as the experts of one token do.
            starts = torch.randint(below or 1, (*shape[:-1], 1), generator=self._seeded(name), device=self.device)
            table = (starts + torch.arange(shape[-1], device=self.device) * 37) % (below or 1)
        self._on_read(table.nbytes)
        return table

    def _seeded(self, name: str) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))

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
