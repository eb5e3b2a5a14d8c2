"""A stand-in for vLLM 0.26's `LLM`, with its own clock. It notes what it is given, and fails where it is told to.

A call takes 1 s, and 10 us for each token of a prompt that is new, and 4 ms for each token of its longest answer.
"""

import json
import os
import pkgutil
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from types import SimpleNamespace

import psutil
import torch

__version__ = "0.0.7"
_FAULT = os.environ.get("STAND_IN_FAULT", "")


def _note(**entry):
    with open(os.environ["STAND_IN_NOTES"], "a") as notes:
        print(json.dumps(entry), file=notes)


def _join_group(executor):
    """With the real PyTorch. Returns the addresses on which this process then listens."""
    method, rank, _ = executor._distributed_args()
    torch.distributed.init_process_group("gloo", init_method=method, rank=rank, world_size=1)
    return sorted({each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN})


@dataclass(kw_only=True)
class SamplingParams:
    max_tokens: int
    temperature: float
    ignore_eos: bool
    detokenize: bool


class LLM:
    def __init__(self, model, *, worker_extension_cls, distributed_executor_backend, **options):
        print("INFO vLLM logs to standard output")
        if _FAULT == "start":
            raise RuntimeError("no room for the KV cache")
        core = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
        listening = _join_group(pkgutil.resolve_name(distributed_executor_backend)())
        _note(model=model, options=options, environment=dict(os.environ), core=core.pid, listening=listening)
        self._worker = type("Worker", (_Worker, pkgutil.resolve_name(worker_extension_cls)), {})()
        self._cached, self._now = set(), 0.0
        time.perf_counter = lambda: self._now

    def collective_rpc(self, method):
        return [getattr(self._worker, method)()]

    def generate(self, prompts, sampling_params, *, use_tqdm):
        ids, lengths = [tuple(p["prompt_token_ids"]) for p in prompts], [p.max_tokens for p in sampling_params]
        _note(prompts=ids, params=[asdict(params) for params in sampling_params])
        if _FAULT == "lines" and lengths == [1]:
            lengths = [0]
        elif _FAULT == "lines" and len(ids) == 8:
            os._exit(9)
        self._now += 1 + 1e-5 * sum(map(len, set(ids) - self._cached)) + 4e-3 * max(lengths)
        self._cached.update(ids)
        return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=[0] * length)]) for length in lengths]


class _Worker:
    def get_model(self):
        _note(redrawn=True)
        return SimpleNamespace(named_parameters=list)
