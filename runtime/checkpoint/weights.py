"""The three sources of weights: safetensors files, a random generator, and a survey that reads nothing."""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from enfilade.runtime.checkpoint.folder import weight_files
from enfilade.runtime.errors import ConfigError

_REALS, _INTEGERS = ("BF16", "F16", "F32", "F64"), ("I32", "I64")


class TensorFiles:
    """The safetensors files of some folders, mapped and not yet read. Each folder's names get its prefix."""

    def __init__(self, folders: Mapping[str, Path]) -> None:
        self._files: dict[str, tuple[Any, str]] = {}
        for prefix, folder in folders.items():
            if not (paths := weight_files(folder)):
                raise ConfigError(f"{folder} has no .safetensors file; load_format dummy runs without weights")
            for path in paths:
                try:
                    file = safe_open(path, "pt")
                except (OSError, SafetensorError) as error:
                    raise ConfigError(f"cannot read {path}: {error if path.exists() else 'it is missing'}") from None
                self._files |= {prefix + name: (file, name) for name in file.keys()}  # noqa: SIM118
        self.names = set(self._files)

    def find(self, name: str, shape: tuple[int, ...], kinds: tuple[str, ...] = _REALS) -> Any:
        """A handle that reads the tensor's slices when it is indexed."""
        if name not in self._files:
            raise ConfigError(f"the checkpoint has no tensor {name}")
        file, stored_name = self._files[name]
        tensor = file.get_slice(stored_name)
        if tuple(tensor.get_shape()) != shape:
            raise ConfigError(f"{name} has the shape {tensor.get_shape()}, but config.json implies {list(shape)}")
        if tensor.get_dtype() not in kinds:
            raise ConfigError(f"{name} is stored as {tensor.get_dtype()}, and only {', '.join(kinds)} are supported")
        return tensor


class Survey:
    """Counts what a model would read, and checks it against `files` if there are any."""

    device = torch.device("meta")

    def __init__(self, dtype: torch.dtype, files: TensorFiles | None = None) -> None:
        self.dtype, self._files = dtype, files
        self.sizes: Counter[str] = Counter()
        """The bytes read of each tensor."""

    @property
    def bytes(self) -> int:
        return self.sizes.total()

    def read(self, name: str, shape: tuple[int, ...], part: range | None = None, dim: int = 0) -> Tensor:
        if self._files:
            self._files.find(name, shape)
        tensor = torch.empty(shape, dtype=self.dtype, device=self.device)[_index(part, dim)]
        self.sizes[name] += tensor.nbytes
        return tensor

    def read_integers(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if self._files:
            self._files.find(name, shape, _INTEGERS)
        self.sizes[name] = 0
        return torch.empty(shape, dtype=torch.int64, device=self.device)

    def has(self, name: str) -> bool:
        return self._files is not None and name in self._files.names


class Loader:
    """Reads slices from `files`. With none it makes random weights, the same in every layout on one kind of device."""

    def __init__(
        self,
        files: TensorFiles | None,
        device: torch.device,
        dtype: torch.dtype,
        seed: int,
        on_read: Callable[[int], None],
    ) -> None:
        self.device, self.dtype = device, dtype
        self._files, self._seed, self._on_read = files, seed, on_read

    def read(self, name: str, shape: tuple[int, ...], part: range | None = None, dim: int = 0) -> Tensor:
        whole = self._files.find(name, shape) if self._files else self._random(name, shape)
        if part is not None and not part:
            return torch.empty((*shape[:dim], 0, *shape[dim + 1 :]), dtype=self.dtype, device=self.device)
        tensor = whole[_index(part, dim)].to(self.device, self.dtype, copy=True).contiguous()
        self._on_read(tensor.nbytes)
        return tensor

    def read_integers(self, name: str, shape: tuple[int, ...]) -> Tensor:
        stored = self._files.find(name, shape, _INTEGERS)[:] if self._files else torch.zeros(shape)
        return stored.to(self.device, torch.int64)

    def has(self, name: str) -> bool:
        return self._files is not None and name in self._files.names

    def _random(self, name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        noise = torch.randn(shape, generator=generator, device=self.device)
        if len(shape) > 1:
            return noise.div_(math.sqrt(shape[-1]))
        return noise.mul_(0.1).add_(0 if name.endswith("bias") else 1)


def _index(part: range | None, dim: int) -> tuple[slice, ...]:
    return (slice(None),) * dim + (slice(None) if part is None else slice(part.start, part.stop),)
