"""Makes sure that every rank serves the weights that the engine started with.

Ranks hash each slice as they load it, so a file is read only once. At the start, a rank must have read the very files
that the driver listed, or copies of them. After a rebuild, it must have read the same bytes as it did at the start.
"""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from enfilade.parallel.collectives import Mesh
from enfilade.parallel.executor.group import RankGroup
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.errors import CheckpointChanged
from enfilade.runtime.loader.catalog import ON_THE_HUB, Stamp
from enfilade.runtime.loader.hub import is_from_hub
from enfilade.runtime.loader.tensor_files import FileRead, TensorFiles
from enfilade.runtime.loader.weights import Loader, Survey
from enfilade.runtime.rank.stage import Stage

_THREADS = 8
_log = logging.getLogger("enfilade")


Reads = list[list[FileRead]]
"""What each rank has read."""


class SameWeights:
    """`reads` are those that an earlier engine's ranks have set, if there was one."""

    def __init__(self, config: EngineConfig, ranks: RankGroup, timeout: float, reads: Reads | None = None) -> None:
        self.reads = reads
        self._config = config
        self._ranks = ranks
        self._timeout = timeout

    def check(self) -> None:
        """Call it whenever ranks have loaded. It raises a `CheckpointChanged` that names the file that differs."""
        found = self._files_read()
        if self.reads is None:
            self._check_first(found)
        else:
            for rank, reads in enumerate(found):
                self._compare(rank, reads, self.reads[rank], "has changed since the engine started")
        self.reads = found

    def _check_first(self, found: Reads) -> None:
        _check_own_files(self._config)
        elsewhere = [rank for rank, reads in enumerate(found) if any(map(self._is_other_copy, reads))]
        if elsewhere:
            _log.info("Comparing the copies of the weights that ranks %s read with this machine's", elsewhere)
            for rank, reads in zip(elsewhere, _read_own_copies(self._config, elsewhere), strict=True):
                self._compare(rank, found[rank], reads, "differs from the driver's copy")

    def _files_read(self) -> Reads:
        replies: list[Any] = self._ranks.call("files_read", timeout=self._timeout)
        return [
            [FileRead(prefix, file, Stamp(*stamp), digest) for prefix, file, stamp, digest in reply]
            for reply in replies
        ]

    def _is_other_copy(self, read: FileRead) -> bool:
        """A shared file system shows every node the same stamp."""
        config = self._config
        return (
            not _is_named_by_commit(config, read.prefix)
            and read.stamp != config.catalogs[read.prefix].stamps[read.file]
        )

    def _compare(self, rank: int, found: Sequence[FileRead], wanted: Sequence[FileRead], problem: str) -> None:
        digests = {(read.prefix, read.file): read.digest for read in wanted}
        for read in found:
            digest = digests.get((read.prefix, read.file))
            if read.digest != digest and (digest or not _is_named_by_commit(self._config, read.prefix)):
                path, node = self._config.folders[read.prefix] / read.file, self._ranks.members()[rank].node
                raise CheckpointChanged(f"{path} on {node} {problem}")


def _is_named_by_commit(config: EngineConfig, prefix: str) -> bool:
    """A hub model's commit stands for its content."""
    return is_from_hub(config.checkpoint_names[prefix], config.folders[prefix])


def _check_own_files(config: EngineConfig) -> None:
    for prefix, catalog in config.catalogs.items():
        for file, stamp in catalog.stamps.items():
            if stamp != ON_THE_HUB and Stamp.of(path := config.folders[prefix] / file) != stamp:
                raise CheckpointChanged(f"{path} changed while the engine was starting")


def _read_own_copies(config: EngineConfig, ranks: Sequence[int]) -> Reads:
    with ThreadPoolExecutor(_THREADS) as pool:
        reads = list(pool.map(partial(_read_own_copy, config), ranks))
    _check_own_files(config)
    return reads


def _read_own_copy(config: EngineConfig, rank: int) -> list[FileRead]:
    """Hash the slices that a rank loads, and keep none."""
    files, dtype, mesh = TensorFiles(config), getattr(torch, config.dtype), Mesh(config.parallel_state(rank))
    survey = Survey(dtype, files)
    Stage.build(config, mesh, survey)
    with files.reading_ahead(survey.used):
        Stage.build(config, mesh, Loader(files, torch.device("meta"), dtype, 0, lambda _: None))
    return files.finish()
