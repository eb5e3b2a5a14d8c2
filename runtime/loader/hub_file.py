"""Reads a safetensors file that is still on the hub, through the calls that a local one has.

On a cluster the driver checks a checkpoint by its headers and a few small tensors, and leaves the download to the nodes
that need it. What it has read is kept in the hub's cache, so the next start needs no network.
"""

import json
from collections.abc import KeysView
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import safetensors.torch
from torch import Tensor

from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.file_header import Entry, parse_header
from enfilade.runtime.loader.folder import SINGLE_FILE
from enfilade.runtime.loader.hub import (
    NoSuchFile,
    download_weights,
    forget_answers,
    is_from_hub,
    missing_weights,
    read_range,
)

_THREADS = 8


class HubFile:
    """`file` of the model `name`, at the commit whose folder in the cache is `folder`."""

    def __init__(self, name: str, folder: Path, file: str) -> None:
        self._read = partial(read_range, name, folder, file)
        try:
            self._entries = parse_header(self._read, f"{file} of {name}")
        except ConfigError:
            forget_answers(folder, file)  # A proxy may have answered in the hub's place.
            raise

    def keys(self) -> KeysView[str]:
        return self._entries.keys()

    def get_tensor(self, name: str) -> Tensor:
        entry = self._entries[name]
        return _decode(entry, self._read(entry.start, entry.stop))

    def get_slice(self, name: str) -> "_Slices":
        return _Slices(self, name, self._entries[name])


def open_missing(name: str, folder: Path, pickled: bool = False) -> dict[str, HubFile]:
    """The files of weights that a hub model's folder lacks. A pickle has no header, so it is downloaded."""
    missing = missing_weights(folder, pickled) if is_from_hub(name, folder) else []
    try:
        with ThreadPoolExecutor(_THREADS) as pool:
            return dict(zip(missing, pool.map(partial(HubFile, name, folder), missing), strict=True))
    except NoSuchFile:
        if missing != [SINGLE_FILE]:
            raise
    download_weights(name, folder, pickled)
    return {}


class _Slices:
    def __init__(self, file: HubFile, name: str, entry: Entry) -> None:
        self._file, self._name, self._entry = file, name, entry

    def get_shape(self) -> list[int]:
        return self._entry.shape

    def get_dtype(self) -> str:
        return self._entry.dtype

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Tensor:
        return self._file.get_tensor(self._name)[index]


def _decode(entry: Entry, data: bytes) -> Tensor:
    """As a file of one tensor, so that the library checks its type and size."""
    about = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [0, len(data)]}
    header = json.dumps({"tensor": about}).encode()
    return safetensors.torch.load(len(header).to_bytes(8, "little") + header + data)["tensor"]
