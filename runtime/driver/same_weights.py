"""Makes sure that every rank serves the weights that the engine started with.

Ranks hash each slice as they load it, so a file is read only once. At the start, a rank must have read the very files
that the driver listed, or copies of them. After a rebuild, it must have read the same bytes as it did at the start.
"""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from enfilade.parallel.collectives import Mesh
from enfilade.parallel.executor.group import RankGroup
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.catalog import Stamp
from enfilade.runtime.loader.hub import is_from_hub
from enfilade.runtime.loader.tensor_files import FileRead, TensorFiles
from enfilade.runtime.loader.weights import Loader
from enfilade.runtime.rank.stage import Stage

_THREADS = 8
_log = logging.getLogger("enfilade")


class SameWeights:
    """Make it once the ranks have loaded. It raises a `ConfigError` that names the file that differs."""

    def __init__(self, config: EngineConfig, ranks: RankGroup, timeout: float) -> None:
        self._config = config
        self._ranks = ranks
        self._timeout = timeout
        self._reads_at_start = self._files_read()
        self._check_own_files()
        elsewhere = [rank for rank, reads in enumerate(self._reads_at_start) if any(map(self._is_other_copy, reads))]
        if elsewhere:
            _log.info("Comparing the copies of the weights that ranks %s read with this machine's", elsewhere)
            with ThreadPoolExecutor(_THREADS) as pool:
                wanted = list(pool.map(self._read_own_copy, elsewhere))
            self._check_own_files()
            for rank, reads in zip(elsewhere, wanted, strict=True):
                self._compare(rank, self._reads_at_start[rank], reads, "differs from the driver's copy")

    def check_rebuilt(self) -> None:
        for rank, reads in enumerate(self._files_read()):
            self._compare(rank, reads, self._reads_at_start[rank], "has changed since the engine started")

    def _files_read(self) -> list[list[FileRead]]:
        replies: list[Any] = self._ranks.call("files_read", timeout=self._timeout)
        return [
            [FileRead(prefix, file, Stamp(*stamp), digest) for prefix, file, stamp, digest in reply]
            for reply in replies
        ]

    def _check_own_files(self) -> None:
        for prefix, catalog in self._config.catalogs.items():
            for file, stamp in catalog.stamps.items():
                if Stamp.of(path := self._config.folders[prefix] / file) != stamp:
                    raise ConfigError(f"{path} changed while the engine was starting")

    def _is_other_copy(self, read: FileRead) -> bool:
        """A shared file system shows every node the same stamp, and a hub model's commit stands for its content."""
        config = self._config
        if is_from_hub(config.checkpoint_names[read.prefix], config.folders[read.prefix]):
            return False
        return read.stamp != config.catalogs[read.prefix].stamps[read.file]

    def _read_own_copy(self, rank: int) -> list[FileRead]:
        """Hash the slices that a rank loads, and keep none."""
        config, files = self._config, TensorFiles(self._config)
        loader = Loader(files, torch.device("meta"), getattr(torch, config.dtype), 0, lambda _: None)
        Stage.build(config, Mesh(config.parallel_state(rank)), loader)
        return files.finish()

    def _compare(self, rank: int, found: Sequence[FileRead], wanted: Sequence[FileRead], problem: str) -> None:
        digests = {(read.prefix, read.file): read.digest for read in wanted}
        for read in found:
            if read.digest != digests.get((read.prefix, read.file)):
                path, node = self._config.folders[read.prefix] / read.file, self._ranks.members()[rank].node
                raise ConfigError(f"{path} on {node} {problem}")
