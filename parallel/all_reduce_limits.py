"""Chooses which form of the all-reduce takes which messages, by timing them once on each set of GPUs.

The forms round differently from NCCL, so the limits are stored: with other limits, a new start could answer otherwise.
"""

import fcntl
import hashlib
import json
import math
import os
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any

import torch
import torch.cuda.nccl

from enfilade.kernels.cuda import all_reduce as kernel
from enfilade.kernels.cuda import driver
from enfilade.parallel.all_reduce_times import Times, time_all_reduces
from enfilade.parallel.collectives import Mesh
from enfilade.parallel.custom_all_reduce import ONE_SHOT, SHOTS, TWO_SHOT, Limits
from enfilade.parallel.ray.records import state_folder, write_private

SIZES = tuple(kib * 2**10 for kib in (16, 64, 256, 512, 1024, 2048, 4096, 8192))
_SIZES_ON_A_SHARED_GPU = 2**18, 2**21
_IRRELEVANT_VARIABLES = "NCCL_DEBUG", "NCCL_HOSTID"


def choose_limits(mesh: Mesh, device: torch.device, shares_gpu: bool) -> tuple[Limits, str]:
    """The stage's limits, and where they come from. All its shards call this, and the first one's file counts."""
    setup = _describe_setup(mesh, device) | {"shares_gpu": shares_gpu}
    name = hashlib.sha256(json.dumps(setup, sort_keys=True).encode()).hexdigest()[:16]
    path, keeps_file = state_folder() / "all-reduce" / f"{name}.json", mesh.parallel.shard == 0
    if limits := _from_first_shard(mesh, device, read_limits(path) if keeps_file else None):
        return limits, f"read from {path}"

    if shares_gpu:  # Each call takes a time slice.
        times = time_all_reduces(mesh, device, _SIZES_ON_A_SHARED_GPU, calls=1, repeats=1)
    else:
        times = time_all_reduces(mesh, device, SIZES)
    limits, origin = fastest_limits(times), f"timed, and stored in {path}"
    if keeps_file:
        try:
            limits = store_limits(path, limits, {"seconds": times, "setup": setup})
        except OSError as error:
            origin = f"timed, but not stored ({error}), so the next start may round differently"
    agreed = _from_first_shard(mesh, device, limits)
    assert agreed
    return agreed, origin


def fastest_limits(times: Times) -> Limits:
    """The limits that lose least against the fastest form at each size, in proportion. In a tie NCCL wins."""
    (backend,) = times.keys() - SHOTS.keys()
    sizes = sorted(times[backend])

    def loss(limits: Limits) -> float:
        total = 0.0
        for size in sizes:
            seconds = {form: by_size[size] for form, by_size in times.items() if size in by_size}
            form = ONE_SHOT if size <= limits.one_shot else TWO_SHOT if size <= limits.two_shot else backend
            total += seconds.get(form, math.inf) / min(seconds.values())
        return total

    pairs = combinations_with_replacement((0, *sizes), 2)
    return min((Limits(low, high if high > low else 0) for low, high in pairs), key=loss)


def read_limits(path: Path) -> Limits | None:
    """None if the file is missing or damaged."""
    try:
        record = json.loads(path.read_bytes())
        limits = Limits(*(record[field] for field in Limits._fields))
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return limits if all(type(limit) is int and 0 <= limit <= SIZES[-1] for limit in limits) else None


def store_limits(path: Path, limits: Limits, notes: dict[str, Any]) -> Limits:
    """Returns what the file then holds. Of engines that start together, the first to get here decides for all."""
    path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with open(path.parent / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if earlier := read_limits(path):
            return earlier
        write_private(path, json.dumps(limits._asdict() | notes, indent=2) + "\n")
    return limits


def _describe_setup(mesh: Mesh, device: torch.device) -> dict[str, Any]:
    """All that may change the times."""
    uuid = hashlib.sha256(str(torch.cuda.get_device_properties(device).uuid).encode()).digest()[:8]
    gpus = mesh.all_gather(torch.tensor(list(uuid), dtype=torch.uint8, device=device)).tolist()
    settings = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
    return {
        "gpus": sorted(bytes(gpu).hex() for gpu in gpus),
        "invariant": mesh.parallel.invariant,
        "kernel": kernel.version(),
        "driver": driver.version(),
        "torch": str(torch.__version__),
        "nccl": torch.cuda.nccl.version(),
        "settings": {name: value for name, value in settings.items() if not name.startswith(_IRRELEVANT_VARIABLES)},
    }


def _from_first_shard(mesh: Mesh, device: torch.device, limits: Limits | None) -> Limits | None:
    first, *_ = mesh.all_gather(torch.tensor(limits or (-1, -1), device=device)).tolist()
    return None if -1 in first else Limits(*first)
