"""Replicas of one rank each get a GPU of their own."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from enfilade.runtime.replicas.sites import Sites

_IMPORTS_WITHOUT_CUDA = """
import sys, torch
torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = None
import enfilade.runtime.replicas.host
assert not {"transformers", "triton"} & set(sys.modules)
"""


@pytest.mark.parametrize(
    ("visible", "count", "wanted"),
    [(None, 4, ["0", "1", "2"]), ("5,2,7", 3, ["5", "2", "7"]), ("5,2", 2, ["5", "2", "5"])],
)
def test_each_replica_sees_one_of_the_servers_gpus(alone, monkeypatch, visible, count, wanted):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    sites = Sites(replace(alone.config, device="cuda", options=replace(alone.config.options, data_parallel_size=3)))
    assert [sites.environment(replica)["CUDA_VISIBLE_DEVICES"] for replica in range(3)] == wanted


@pytest.mark.full
def test_an_engines_process_does_not_touch_cuda_before_it_is_given_its_gpu():
    """CUDA reads the variable only once, so every replica would take the first GPU."""
    subprocess.run([sys.executable, "-c", _IMPORTS_WITHOUT_CUDA], check=True)
