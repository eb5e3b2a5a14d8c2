"""Brings tensors into the page cache just before a rank copies them from its memory map.

Page faults alone would read a few pages at a time, on one thread. Here files are cut into large blocks, which several
threads read in the order of their first use. Every shard reads its tensors whole: the shards of a stage share a page
cache, so the disk gives each byte once, and sequentially.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import psutil

_BLOCK_BYTES = 16 * 2**20
_GAP_BYTES = 128 * 2**10
"""A gap this small between two tensors is read too, to save a request."""
_THREADS = 8
_MOST_AHEAD = 4 * 2**30
_SHARE_OF_MEMORY = 1 / 16
"""Of the host's available memory. Other stages on the node are reading ahead too."""


class Extent(NamedTuple):
    path: Path
    start: int
    stop: int


class ReadAhead:
    """`extents` has each tensor's bytes, in the order of use. `on_block` is called from the reading threads."""

    def __init__(self, extents: Mapping[str, Extent], on_block: Callable[[], None]) -> None:
        self._blocks, self._blocks_of = _cut_into_blocks(extents)
        sizes = (sum(run.stop - run.start for run in block) for block in self._blocks)
        self._bytes_before = list(accumulate(sizes, initial=0))
        self._on_block = on_block
        self._distance = min(_MOST_AHEAD, psutil.virtual_memory().available * _SHARE_OF_MEMORY)
        self._changed = threading.Condition()
        self._next = 0
        """The first block that no thread has taken."""
        self._wanted = 0
        """The rank has asked for no block from this one on."""
        self._done: set[int] = set()
        self._closed = False
        # Daemons, and never joined, so that a disk that hangs cannot keep the process from ending.
        for _ in range(min(_THREADS, len(self._blocks))):
            threading.Thread(target=self._read_blocks, name="enfilade-read-ahead", daemon=True).start()

    def wait_for(self, name: str) -> None:
        """Return once a tensor has been read. Reading goes on to a bounded distance beyond it."""
        if not (blocks := self._blocks_of.get(name)):
            return
        with self._changed:
            if max(blocks) >= self._wanted:
                self._wanted = max(blocks) + 1
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._done.issuperset(blocks))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _read_blocks(self) -> None:
        while (number := self._take_block()) is not None:
            for run in self._blocks[number]:
                with contextlib.suppress(OSError):  # The rank reads the same bytes next, and meets any lasting fault.
                    _read_into_cache(run)
            with self._changed:
                self._done.add(number)
                self._changed.notify_all()
            self._on_block()

    def _take_block(self) -> int | None:
        with self._changed:
            while not self._closed and self._next < len(self._blocks):
                if self._bytes_before[self._next] - self._bytes_before[self._wanted] < self._distance:
                    self._next += 1
                    return self._next - 1
                self._changed.wait()
            return None


def _cut_into_blocks(extents: Mapping[str, Extent]) -> tuple[list[list[Extent]], dict[str, list[int]]]:
    """The blocks in order of first use, each as its wanted runs of bytes, and each tensor's blocks."""
    numbers: dict[tuple[Path, int], int] = {}
    pieces: list[list[tuple[int, int]]] = []
    blocks_of: dict[str, list[int]] = {}
    for name, (path, start, stop) in extents.items():
        blocks_of[name] = []
        for edge in range(start - start % _BLOCK_BYTES, stop, _BLOCK_BYTES):
            number = numbers.setdefault((path, edge), len(numbers))
            if number == len(pieces):
                pieces.append([])
            pieces[number].append((max(start, edge), min(stop, edge + _BLOCK_BYTES)))
            blocks_of[name].append(number)
    return [_runs(path, pieces[number]) for (path, _), number in numbers.items()], blocks_of


def _runs(path: Path, pieces: list[tuple[int, int]]) -> list[Extent]:
    runs: list[list[int]] = []
    for start, stop in sorted(pieces):
        if runs and start - runs[-1][1] <= _GAP_BYTES:
            runs[-1][1] = max(runs[-1][1], stop)
        else:
            runs.append([start, stop])
    return [Extent(path, start, stop) for start, stop in runs]


def _read_into_cache(run: Extent) -> None:
    """The file is opened anew, since the kernel follows one sequential reader for each open file."""
    with open(run.path, "rb", buffering=0) as file, open(os.devnull, "wb", buffering=0) as nowhere:
        if sys.platform != "linux":
            os.pread(file.fileno(), run.stop - run.start, run.start)
            return
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
        # Unlike a read, this copies nothing, so it costs almost no time where the bytes are already cached.
        at = run.start
        while at < run.stop and (sent := os.sendfile(nowhere.fileno(), file.fileno(), at, run.stop - at)):
            at += sent
