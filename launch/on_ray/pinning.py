"""Fixes an application's checkpoints when it is built, for replicas that start later, elsewhere and on other GPUs."""

import hashlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from enfilade.runtime.chat.tokenizer import tokenizer_digests
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.drafters import parse_speculative_config
from enfilade.runtime.errors import CheckpointChanged
from enfilade.runtime.loader.catalog import Stamp
from enfilade.runtime.loader.folder import HEAD_FILES, INDEX, hash_file, weight_files
from enfilade.runtime.loader.hub import is_from_hub, locate
from enfilade.runtime.loader.model_info import model_info_for
from enfilade.runtime.replicas.identity import Identity
from enfilade.runtime.replicas.replicas import Replicas
from enfilade.runtime.replicas.start import EarlyStart

_OTHER_FILES = "*config.json", INDEX, "mask_embedding.pt", *HEAD_FILES
_THREADS = 8


class Pinned(NamedTuple):
    options: EngineOptions
    """They name a hub checkpoint by its commit, and a local one by its real path."""
    folders: list[Path]
    """The local checkpoints."""
    stamps: Mapping[Path, Stamp]
    digests: Mapping[Path, str]
    tokenizer_digests: Mapping[str, str]

    @property
    def fingerprint(self) -> bytes:
        """The same on every node that has these checkpoints."""
        names = self.options.model, self.options.revision, self.options.speculative_config
        contents = sorted(self.digests.items()), sorted(self.tokenizer_digests.items())
        return hashlib.sha256(ascii((names, contents)).encode()).digest()

    def check(self, identity: Identity) -> None:
        """Raise a `CheckpointChanged` unless it is of these checkpoints. Its engine notices any later change."""
        stamps = {path: Stamp.of(path) for path in _files(self.folders)}
        # A file with another stamp may be a node's own copy, so its content decides.
        digests = {path: self.digests[path] for path in stamps if stamps[path] == self.stamps.get(path)}
        digests |= _hash([path for path in stamps if path not in digests])
        _compare(digests, self.digests)
        if identity.tokenizer_folder:
            _compare(identity.tokenizer_digests, self.tokenizer_digests)


def pin(options: EngineOptions) -> Pinned:
    """It reads local weights once, and downloads none."""
    model = model_info_for(options)
    changes: dict[str, Any] = _fixed_name(options.model, model.folder)
    checkpoints = [(options.model, model.folder)]
    if drafter := parse_speculative_config(options, model):
        given = options.speculative_config
        assert isinstance(given, Mapping)
        if drafter.folder:
            changes["speculative_config"] = {**given, **_fixed_name(drafter.name, drafter.folder)}
            checkpoints.append((drafter.name, drafter.folder))
        elif given.get("model") == options.model:  # That means the model's own draft head.
            changes["speculative_config"] = {**given, "model": changes["model"]}
    tokenizer = locate(options.tokenizer, markers=["tokenizer_config.json"]) if options.tokenizer else model.folder
    if options.tokenizer and not is_from_hub(options.tokenizer, tokenizer):
        changes["tokenizer"] = str(tokenizer)
    folders = [folder for name, folder in checkpoints if not is_from_hub(name, folder)]
    stamps = {path: Stamp.of(path) for path in _files(folders)}
    digests = _hash(list(stamps))
    return Pinned(replace(options, **changes), folders, stamps, digests, tokenizer_digests(tokenizer, model.folder))


def start_pinned(pinned: Pinned, options: EngineOptions) -> Replicas:
    """Start an engine with `options`, which name the pinned checkpoints, or raise a `CheckpointChanged`."""
    with EarlyStart(options) as early:
        identity = Identity.of(options)
        pinned.check(identity)
        return early.start(identity)


def _fixed_name(name: str, folder: Path) -> dict[str, str]:
    return {"model": name, "revision": folder.name} if is_from_hub(name, folder) else {"model": str(folder)}


def _files(folders: Iterable[Path]) -> set[Path]:
    """Those that an engine may read, apart from the tokenizer's."""
    files: set[Path] = set()
    for folder in folders:
        files.update(weight_files(folder, pickled=True), *map(folder.glob, _OTHER_FILES))
    return {path for path in files if path.is_file()}


def _hash(paths: list[Path]) -> dict[Path, str]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(paths, pool.map(hash_file, paths), strict=True))


def _compare(found: Mapping[Any, str], wanted: Mapping[Any, str]) -> None:
    for file in sorted({*found, *wanted}):
        if found.get(file) != wanted.get(file):
            raise CheckpointChanged(f"{file} has changed since the application was built")
