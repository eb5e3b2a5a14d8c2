"""Ranks that count the custom all-reduce's launches, and that force its forms. On the CPU they emulate it."""

import json
import os
from collections import Counter

import torch

from enfilade.kernels.cuda import all_reduce as kernel
from enfilade.parallel import all_reduce_limits
from enfilade.parallel.all_reduce_times import time_all_reduces
from enfilade.parallel.custom_all_reduce import Limits
from enfilade.parallel.ray.records import state_folder
from enfilade.runtime.rank.worker import Worker
from tests.probes import PaddingWorker


def _with_slow_nccl(*arguments, **options):
    """So that a custom form is chosen, however the ranks' turns on the GPU fall."""
    times = time_all_reduces(*arguments, **options)
    return times | {"NCCL": dict.fromkeys(times["NCCL"], 100.0)}


class Counting(PaddingWorker):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.launches, launch = Counter(), kernel._launch

        def counted(x, peers, shots, norm, gain):
            self.launches[f"{shots} fused" if gain else f"{shots} plain"] += 1
            launch(x, peers, shots, norm, gain)

        kernel._launch = counted

    def _connect(self, rendezvous):
        mesh = super()._connect(rendezvous)
        if self.device.type == "cuda":
            all_reduce_limits.time_all_reduces = _with_slow_nccl
            return mesh
        from tests.parallel import emulated

        all_reduce_limits.SIZES = 2**10, 2**23
        all_reduce_limits.time_all_reduces = lambda *_: {"Gloo": {2**10: 2, 2**23: 2}, "two-shot": {2**10: 1}}
        emulated.stand_in_for_cuda(self.parallel, state_folder() / f"inboxes-{self.parallel.stage}")
        return emulated.with_custom(mesh)

    def start(self, *arguments):
        self.launches.clear()
        return super().start(*arguments)

    def forms_launched(self):
        return sorted(self.launches)

    def all_reduce_limits(self):
        return self.mesh.custom.limits


class BothForms(Counting):
    """A few tokens of a tiny model take one shot, and more take two."""

    forced = Limits(4096, 2**23)

    def choose_all_reduce(self):
        self.mesh.custom.limits = self.forced
        return self.forced, "forced"


class Disagreeing(Worker):
    """No two processes would choose the same limits. Each notes those with which it captures its graphs."""

    def choose_all_reduce(self):
        self.limits = Limits(*self.mesh.all_gather(torch.tensor([os.getpid(), 0]))[0].tolist())
        return self.limits, "timed"

    def limit_all_reduce(self, stages):
        self.limits = stages[self.parallel.stage]
        return ""

    def start(self, *arguments):
        (state_folder() / f"limits-{os.getpid()}").write_text(json.dumps(self.limits))
        return super().start(*arguments)


class OneShot(BothForms):
    forced = Limits(2**21, 0)


class TwoShot(BothForms):
    forced = Limits(0, 2**23)


class NoShot(BothForms):
    forced = Limits()
