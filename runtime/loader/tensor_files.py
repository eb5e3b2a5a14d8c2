"""Reads slices of the tensors that an engine's catalogs list, and keeps a record of what each file gave."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.catalog import Location, Stamp, open_weights
from enfilade.runtime.loader.hub import download_files, is_from_hub, on_this_machine

REALS = ("BF16", "F16", "F32", "F64")


class Header(NamedTuple):
    dtype: str
    """As safetensors names it."""
    shape: tuple[int, ...]


class FileRead(NamedTuple):
    """What one rank has read of one file."""

    prefix: str
    file: str
    stamp: Stamp
    digest: str


class _File:
    def __init__(self, path: Path) -> None:
        self.path, self.stamp = path, Stamp.of(path)
        self.content = open_weights(path)
        self.names = set(self.content.keys())
        self.hash = xxhash.xxh3_128()


class TensorFiles:
    """The files of a model and its drafter, on this machine. Each is opened, or fetched, when it is first wanted."""

    def __init__(self, config: EngineConfig) -> None:
        self._names = config.checkpoint_names
        self._folders = {prefix: on_this_machine(self._names[prefix], at) for prefix, at in config.folders.items()}
        self._open: dict[tuple[str, str], _File] = {}
        self.locations: dict[str, tuple[str, Location]] = {
            prefix + name: (prefix, location)
            for prefix, catalog in config.catalogs.items()
            for name, location in catalog.tensors.items()
        }

    def header(self, name: str) -> Header:
        _, location, stored = self._find(name)
        shape = tuple(stored.get_shape())
        return Header(stored.get_dtype(), location.view.shape(shape) if location.view else shape)

    def headers(self, layer: str, suffixes: Iterable[str]) -> dict[str, Header]:
        """Of the tensors `layer.suffix` that there are."""
        return {suffix: self.header(name) for suffix in suffixes if (name := f"{layer}.{suffix}") in self.locations}

    def check(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = REALS) -> None:
        found, path = self.header(name), self._find(name)[0].path
        if found.dtype not in dtypes:
            raise ConfigError(
                f"{name} is stored as {found.dtype} in {path}, and only {', '.join(dtypes)} are supported"
            )
        if found.shape != shape:
            raise ConfigError(
                f"{name} has the shape {list(found.shape)} in {path}, but config.json implies {list(shape)}"
            )

    def peek(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        """A slice that may be a view of the file. The default is all of the tensor."""
        file, location, stored = self._find(name)
        if view := location.view:
            return view.of(stored[view.expert : view.expert + 1][0])[index]
        return stored[index] if index else file.content.get_tensor(location.stored_name)

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        """Like `peek`, for a slice that will be served. It is hashed now, while it is in memory anyway."""
        piece = self.peek(name, index).contiguous()
        file, _, _ = self._find(name)
        flat = piece.as_strided([piece.numel()], [1])  # `view` would keep the stride of a lone element.
        file.hash.update(flat.view(torch.uint8).numpy().data)
        return piece

    def finish(self) -> list[FileRead]:
        """What has been read. It raises if a file was written meanwhile."""
        for file in self._open.values():
            if Stamp.of(file.path) != file.stamp:
                raise ConfigError(f"{file.path} changed while it was being loaded")
        return [FileRead(*key, file.stamp, file.hash.hexdigest()) for key, file in self._open.items()]

    def _find(self, name: str) -> tuple[_File, Location, Any]:
        if name not in self.locations:
            raise ConfigError(f"the checkpoint has no tensor {name}")
        prefix, location = self.locations[name]
        key = prefix, location.file
        if key not in self._open:
            model, folder = self._names[prefix], self._folders[prefix]
            if is_from_hub(model, folder) and not (folder / location.file).exists():
                folder = download_files(model, folder.name, [location.file])
            self._open[key] = _File(folder / location.file)
        file = self._open[key]
        if location.stored_name not in file.names:
            raise ConfigError(f"{file.path} has changed: it no longer holds {location.stored_name}")
        return file, location, file.content.get_slice(location.stored_name)
