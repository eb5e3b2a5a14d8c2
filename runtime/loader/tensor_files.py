"""Reads slices of the tensors that an engine's catalogs list, and keeps a record of what each file gave."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.catalog import ON_THE_HUB, Location, Stamp, open_weights
from enfilade.runtime.loader.download_progress import OnDownload, watching_cache
from enfilade.runtime.loader.file_header import read_header
from enfilade.runtime.loader.folder import PICKLED_FILE
from enfilade.runtime.loader.hub import download_files, is_from_hub, on_this_machine
from enfilade.runtime.loader.hub_file import HubFile
from enfilade.runtime.loader.read_ahead import Extent, ReadAhead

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
    def __init__(self, path: Path, on_the_hub: HubFile | None = None) -> None:
        self.path, self.stamp = path, ON_THE_HUB if on_the_hub else Stamp.of(path)
        self.content = on_the_hub or open_weights(path)
        self.names = set(self.content.keys())
        self.hash = xxhash.xxh3_128()


class TensorFiles:
    """The files of a model and its drafter, on this machine. Each is opened, or fetched, when it is first wanted.

    Without `may_download`, a file that is not here is read where it is, on the hub.
    """

    def __init__(
        self, config: EngineConfig, may_download: bool = True, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        self._may_download, self._on_progress = may_download, on_progress
        self._read_ahead: ReadAhead | None = None
        self.touched: set[tuple[str, str]] = set()
        """The prefix and the name of each file that has been wanted."""
        self._names = config.checkpoint_names
        self._folders = {prefix: on_this_machine(self._names[prefix], at) for prefix, at in config.folders.items()}
        self._open: dict[tuple[str, str], _File] = {}
        self.locations: dict[str, tuple[str, Location]] = {
            prefix + name: (prefix, location)
            for prefix, catalog in config.catalogs.items()
            for name, location in catalog.tensors.items()
        }

    def missing(self, files: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
        """Those of the files that are yet to be downloaded, by prefix."""
        missing: dict[str, list[str]] = {}
        for prefix, file in files:
            if self._is_missing(prefix, file):
                missing.setdefault(prefix, []).append(file)
        return missing

    def download(self, prefix: str, files: list[str], on_download: OnDownload | None = None) -> None:
        """The hub's client locks each file, so ranks that share a cache fetch it once."""
        folder = self._folders[prefix]
        with watching_cache(folder, self._on_progress):
            self._folders[prefix] = download_files(self._names[prefix], folder.name, files, on_download)

    def is_here(self, name: str) -> bool:
        """Whether a tensor can be read with no request to the hub."""
        return self._find(name)[0].stamp != ON_THE_HUB

    @contextmanager
    def reading_ahead(self, names: Iterable[str]) -> Iterator[None]:
        """For a caller that is about to `read` these tensors, in about this order."""
        with closing(ReadAhead(self.extents(names), self._on_progress)) as self._read_ahead:
            try:
                yield
            finally:
                self._read_ahead = None

    def extents(self, names: Iterable[str]) -> dict[str, Extent]:
        """Where the bytes of each tensor are. Those of a pickle are left out."""
        headers = {key: read_header(file.path) for key, file in self._open.items() if key[1] != PICKLED_FILE}
        extents = {}
        for name in names:
            prefix, (file, stored_name, view) = self.locations[name]
            if entry := headers.get((prefix, file), {}).get(stored_name):
                start, size = entry.start, entry.stop - entry.start
                if view:
                    size //= entry.shape[0]
                    start += view.expert * size
                extents[name] = Extent(self._open[prefix, file].path, start, start + size)
        return extents

    def header(self, name: str) -> Header:
        _, location, stored = self._find(name)
        shape = tuple(stored.get_shape())
        return Header(stored.get_dtype(), location.view.shape(shape) if location.view else shape)

    def headers(self, layer: str, suffixes: Iterable[str]) -> dict[str, Header]:
        """Of the tensors `layer.suffix` that there are."""
        return {suffix: self.header(name) for suffix in suffixes if (name := f"{layer}.{suffix}") in self.locations}

    def check(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = REALS) -> None:
        found, (prefix, location) = self.header(name), self.locations[name]
        path = self._open[prefix, location.file].path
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
        self._on_progress()
        if self._read_ahead:
            self._read_ahead.wait_for(name)
        if view := location.view:
            return view.of(stored[view.expert : view.expert + 1][0])[index]
        return stored[index] if index else file.content.get_tensor(location.stored_name)

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        """Like `peek`, for a slice that will be served. It is hashed now, while it is in memory anyway."""
        piece = self.peek(name, index).contiguous()
        prefix, location = self.locations[name]
        flat = piece.as_strided([piece.numel()], [1])  # `view` would keep the stride of a lone element.
        self._open[prefix, location.file].hash.update(flat.view(torch.uint8).numpy().data)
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
        self.touched.add(key)
        if key not in self._open:
            self._open[key] = self._open_file(*key)
            self._on_progress()
        file = self._open[key]
        if location.stored_name not in file.names:
            raise ConfigError(f"{file.path} has changed: it no longer holds {location.stored_name}")
        return file, location, file.content.get_slice(location.stored_name)

    def _open_file(self, prefix: str, file: str) -> _File:
        if self._is_missing(prefix, file):
            if not self._may_download:
                folder = self._folders[prefix]
                return _File(folder / file, HubFile(self._names[prefix], folder, file))
            self.download(prefix, [file])
        return _File(self._folders[prefix] / file)

    def _is_missing(self, prefix: str, file: str) -> bool:
        folder = self._folders[prefix]
        return is_from_hub(self._names[prefix], folder) and not (folder / file).exists()
