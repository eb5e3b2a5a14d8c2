"""Tries the collectives between GPUs. It starts one process for each GPU, which runs this module as a script."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from enfilade.kernels import backends
from enfilade.parallel.collectives import connect, disconnect
from enfilade.parallel.executor.rank_actor import TORCH_DEFAULTS
from enfilade.parallel.ray.placement import shared_gpu_env
from enfilade.parallel.topology import ParallelState

_TIMEOUT = 180
_FINDING = "finding: "


def try_collectives(gpus: Sequence[str], backend: str, cache: str | None) -> list[tuple[str, bool]]:
    """Lines to print, and whether each is fine. `gpus` are named as CUDA_VISIBLE_DEVICES names them."""
    with tempfile.TemporaryDirectory() as folder:
        logs, peers = [Path(folder, f"{rank}.log") for rank in range(len(gpus))], []
        try:
            for rank, gpu in enumerate(gpus):
                env = TORCH_DEFAULTS | dict(os.environ) | {"CUDA_VISIBLE_DEVICES": gpu, "NCCL_SOCKET_IFNAME": "lo"}
                if gpus.count(gpu) > 1:
                    env |= shared_gpu_env(rank)
                command = [
                    sys.executable,
                    "-P",
                    "-m",
                    __spec__.name,
                    str(rank),
                    str(len(gpus)),
                    folder,
                    backend,
                    cache or "",
                ]
                with logs[rank].open("w") as log:
                    peers.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
            deadline = time.monotonic() + _TIMEOUT
            while None in (codes := [peer.poll() for peer in peers]) and not any(codes) and time.monotonic() < deadline:
                time.sleep(0.1)
        finally:
            for peer in peers:
                peer.kill()
                peer.wait()
        printed = [log.read_text(errors="replace").strip().split("\n") for log in logs]
    found = [(line.removeprefix(_FINDING), True) for lines in printed for line in lines if line.startswith(_FINDING)]
    found += [(f"GPU {gpus[rank]}: {printed[rank][-1]}", False) for rank, code in enumerate(codes) if code]
    if None in codes and not any(codes):
        found.append((f"no answer in {_TIMEOUT} s; if NCCL_P2P_DISABLE=1 cures it, the GPUs' direct links fail", False))
    return found


def _peer(rank: int, size: int, folder: str) -> None:
    """One stage of all the GPUs, and then two stages, since GPUs often come in two groups."""
    torch.cuda.set_device(device := torch.device("cuda", 0))
    for pp in (1, 2) if size >= 4 and size % 2 == 0 else (1,):
        parallel = ParallelState(pp, size // pp, rank)
        mesh = connect(parallel, device, f"{folder}/store-{pp}")
        for count in (4096, 2**20):  # The second is too large for the one-shot kernel.
            x = mesh.all_reduce(torch.full((count,), parallel.shard + 1, dtype=torch.float16, device=device))
            if (x != parallel.tp * (parallel.tp + 1) // 2).any():
                sys.exit(f"an all-reduce of {2 * count} bytes gave a wrong sum")
        if parallel.shard == 0:
            ways = "NCCL and the one-shot kernel work" if mesh.custom else f"NCCL alone, as {mesh.no_custom}"
            print(f"{_FINDING}GPUs {rank} to {rank + parallel.tp - 1}: {ways}", flush=True)
        torch.distributed.barrier(device_ids=[0])
        disconnect(mesh)


if __name__ == "__main__":
    backends.choose(sys.argv[4], sys.argv[5] or None)
    _peer(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
