"""The three sources of weights: safetensors files, a random generator, and a survey that reads nothing."""

import math
import re
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.tensor_files import TensorFiles

Draw = Callable[[tuple[int, ...], torch.Generator], Tensor]
"""Makes a random tensor of a shape."""
_INTEGERS = ("I32", "I64")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)(\..*)")
_MOST_EXPERTS, _MOST_VALUES = 32, 2**24
"""In one random draw. A model has tens of thousands of experts' matrices, and a draw for each takes a GPU too long."""


class Weights(ABC):
    """Where a layer's tensors come from. Each is asked for by its name in the checkpoint, and with its whole shape.

    A matrix that may be quantised is read by `matrices.py`.
    """

    device: torch.device

    def __init__(self, dtype: torch.dtype, files: TensorFiles | None) -> None:
        self.dtype, self.files = dtype, files

    def read(self, name: str, shape: tuple[int, ...], part: range | None = None, dim: int = 0) -> Tensor:
        """The slice `part` along `dim` of one tensor, in the activations' type."""
        return self._read(name, self.dtype, shape, part, dim)

    def read_float32(self, name: str, shape: tuple[int, ...], part: range | None = None) -> Tensor:
        return self._read(name, torch.float32, shape, part, 0)

    @abstractmethod
    def read_integers(self, name: str, shape: tuple[int, ...], below: int | None = None) -> Tensor:
        """A whole table of indices, as int64. With `below`, they are checked to be from 0 up to that."""

    def has(self, name: str) -> bool:
        """Whether the checkpoint has a tensor. With dummy weights it has none."""
        return self.files is not None and name in self.files.locations

    @abstractmethod
    def note_used(self, names: Iterable[str]) -> None:
        """These tensors are accounted for. A checkpoint with one that is not is refused."""

    @abstractmethod
    def note_loaded(self, names: Sequence[str], size: int) -> None:
        """The rank holds `size` more bytes for each of these."""

    @abstractmethod
    def _fill(self, target: Tensor, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> None: ...

    def _read(self, name: str, dtype: torch.dtype, shape: tuple[int, ...], part: range | None, dim: int) -> Tensor:
        cut = shape if part is None else (*shape[:dim], len(part), *shape[dim + 1 :])
        target = torch.empty(cut, dtype=dtype, device=self.device)
        index = () if part is None else (*[slice(None)] * dim, slice(part.start, part.stop))
        self._fill(target, name, shape, index)
        self.note_used([name])
        self.note_loaded([name], target.nbytes)
        return target


class Survey(Weights):
    """Counts what a model would read, and checks it against `files` if there are any."""

    device = torch.device("meta")

    def __init__(self, dtype: torch.dtype, files: TensorFiles | None = None) -> None:
        super().__init__(dtype, files)
        self.sizes: Counter[str] = Counter()
        """The bytes held of each tensor. All of a quantised matrix counts as its `.weight`."""
        self.used: dict[str, None] = {}
        """The tensors' names, in the order in which a `Loader` comes to them."""

    @property
    def bytes(self) -> int:
        return self.sizes.total()

    def read_integers(self, name: str, shape: tuple[int, ...], below: int | None = None) -> Tensor:
        if self.files:
            self.files.check(name, shape, _INTEGERS)
            stored = self.files.peek(name)
            if below is not None and ((stored < 0) | (stored >= below)).any():
                raise ConfigError(f"{name} holds a number that is not from 0 to {below - 1}")
        table = torch.empty(shape, dtype=torch.int64, device=self.device)
        self.note_used([name])
        self.sizes[name] = table.nbytes
        return table

    def note_used(self, names: Iterable[str]) -> None:
        self.used.update(dict.fromkeys(names))

    def note_loaded(self, names: Sequence[str], size: int) -> None:
        for name in names:
            self.sizes[name] += size

    def _fill(self, target: Tensor, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> None:
        if self.files:
            self.files.check(name, shape)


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
        self._drawn: dict[str, tuple[str, Tensor]] = {}
        """The last random tensor with each suffix, by its name. A matrix may be read in many slices."""

    def slice_of(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...], draw: Draw | None = None) -> Tensor:
        """A slice as it is stored, on any device. Copy it, and then call `free_drawn`."""
        if self.files:
            return self.files.read(name, index)
        count, place = 1, 0
        if expert := _EXPERT.fullmatch(name):
            count = min(max(_MOST_VALUES // math.prod(shape), 1), _MOST_EXPERTS)
            batch, place = divmod(int(expert[2]), count)
            name = f"{expert[1]}.{batch * count}{expert[3]}"
        suffix = name.rpartition(".")[2]
        if suffix not in self._drawn or self._drawn[suffix][0] != name:
            self._drawn.pop(suffix, None)
            stacked = count, *shape
            self._drawn[suffix] = name, draw(stacked, self._seeded(name)) if draw else self._random(name, stacked)
        return self._drawn[suffix][1][place][index]

    def free_drawn(self) -> None:
        is_large = any(tensor.nbytes > 2**26 for _, tensor in self._drawn.values())
        self._drawn.clear()
        if is_large and self.device.type == "cuda":
            torch.cuda.empty_cache()  # Or later weights would settle in the large block that the draw has left.

    def read_integers(self, name: str, shape: tuple[int, ...], below: int | None = None) -> Tensor:
        if self.files:
            table = self.files.read(name).to(self.device, torch.int64, copy=True)
        else:  # Neighbours differ, as the experts of one token do.
            starts = torch.randint(below or 1, (*shape[:-1], 1), generator=self._seeded(name), device=self.device)
            table = (starts + torch.arange(shape[-1], device=self.device) * 37) % (below or 1)
        self._on_read(table.nbytes)
        return table

    def note_used(self, names: Iterable[str]) -> None:
        """The survey has kept that record."""

    def note_loaded(self, names: Sequence[str], size: int) -> None:
        self._on_read(len(names) * size)

    def _fill(self, target: Tensor, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> None:
        if target.numel():
            target.copy_(self.slice_of(name, shape, index))
            self.free_drawn()

    def _seeded(self, name: str) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))

    def _random(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A stack of tensors. A matrix roughly keeps the size of its input."""
        values = torch.randn(shape, generator=self._seeded(name), device=self.device)
        if len(shape) > 2:
            return values.div_(math.sqrt(shape[-1]))
        return values.mul_(0.1).add_(0 if name.endswith("bias") else 1)
