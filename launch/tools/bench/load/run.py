"""Times one rank's load in this process, beside a plain read of its stage's files."""

import gc
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil
import torch

from enfilade.launch.output import layout_name, table
from enfilade.launch.tools.alone import Alone
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.tensor_files import TensorFiles
from enfilade.runtime.loader.weights import Survey
from enfilade.runtime.rank.loading import load_stage
from enfilade.runtime.rank.stage import Stage

_READ_BYTES = 16 * 2**20
_TITLES = {"read": "plain read, cold", "cold": "load, cold", "warm": "load, warm"}


class _Timing(NamedTuple):
    seconds: float
    disk_bytes: int
    """That the kernel fetched from storage for this process."""


def run_load(options: EngineOptions, rank: int, repeats: int) -> dict[str, Any]:
    if not hasattr(os, "posix_fadvise"):
        raise ConfigError("this system cannot drop a file from its page cache")
    config = resolve(replace(options, ray_address="local", share_gpus=True))
    config.choose_backend()
    device, parallel = torch.device(config.device), config.parallel_state(rank)
    paths = [config.folders[prefix] / file for prefix, file in config.stage_files[parallel.stage]]

    def load() -> object:
        loaded = load_stage(config, Alone(parallel), device, lambda *_: None)
        if device.type == "cuda":
            torch.cuda.synchronize()
        return loaded

    timings: dict[str, list[_Timing]] = {kind: [] for kind in _TITLES}
    load()  # Imports and the device's set-up are no part of the disk's work.
    for _ in range(repeats):
        _evict(paths)
        timings["read"].append(_time(lambda: _read_through(paths)))
        _evict(paths)
        timings["cold"].append(_time(load))
        timings["warm"].append(_time(load))

    file_bytes, tensor_bytes = sum(path.stat().st_size for path in paths), _tensor_bytes(config, rank)
    rows = {}
    for kind, runs in timings.items():
        seconds, size = median(run.seconds for run in runs), file_bytes if kind == "read" else tensor_bytes
        disk_bytes = median(run.disk_bytes for run in runs)
        rows[kind] = {"seconds": seconds, "bytes": size, "bytes_per_second": size / seconds, "disk_bytes": disk_bytes}
    return {
        "format": "enfilade-bench-load",
        "version": 1,
        "layout": layout_name(parallel.pp, parallel.tp, config.options.expert_groups),
        "rank": rank,
        "device": config.device,
        "files": len(paths),
        **rows,
        "share_of_disk_rate": rows["cold"]["bytes_per_second"] / rows["read"]["bytes_per_second"],
    }


def render(report: dict[str, Any]) -> str:
    rows = [["", "seconds", "GB", "GB/s", "GB from disk"]]
    for kind, title in _TITLES.items():
        sizes = (report[kind][key] / 1e9 for key in ("bytes", "bytes_per_second", "disk_bytes"))
        rows.append([title, *(f"{value:.2f}" for value in (report[kind]["seconds"], *sizes))])
    lines = [f"Rank {report['rank']} of {report['layout']}, on {report['device']}", table(rows)]
    lines.append(f"From a cold cache it loads at {report['share_of_disk_rate']:.0%} of the plain read's rate.")
    if report["read"]["disk_bytes"] < report["read"]["bytes"] / 2:
        lines.append("The kernel counted few reads from disk, so the cache may not have been cold.")
    return "\n".join(lines)


def _tensor_bytes(config: EngineConfig, rank: int) -> int:
    """Of the tensors that the rank takes a slice of. Gate and up projections in one stack count once."""
    files = TensorFiles(config)
    survey = Survey(getattr(torch, config.dtype), files)
    Stage.build(config, Mesh(config.parallel_state(rank)), survey)
    return sum(extent.stop - extent.start for extent in set(files.extents(survey.used).values()))


def _evict(paths: Sequence[Path]) -> None:
    """Drop these files, and no others, from the page cache. Pages that are mapped or unwritten would stay."""
    gc.collect()
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read_through(paths: Sequence[Path]) -> None:
    buffer = bytearray(_READ_BYTES)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _time(work: Callable[[], object]) -> _Timing:
    gc.collect()
    process = psutil.Process()
    read_before, began = process.io_counters().read_bytes, time.perf_counter()
    result = work()  # Held, so that freeing it is not timed.
    timing = _Timing(time.perf_counter() - began, process.io_counters().read_bytes - read_before)
    del result
    return timing
