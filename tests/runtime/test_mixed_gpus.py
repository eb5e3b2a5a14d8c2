"""Every GPU that a rank may get counts toward the kernels and the type."""

from types import SimpleNamespace

import pytest
import torch

from enfilade import ConfigError
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve

A100, V100, GTX = (
    SimpleNamespace(name=name, major=major, minor=0, total_memory=2**34)
    for name, major in (("A100", 8), ("V100", 7), ("GTX 1080", 6))
)


@pytest.fixture
def chosen(tiny_qwen3, monkeypatch):
    def on(gpus, **options):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_70", "sm_80"])
        config = resolve(EngineOptions.from_keywords(tiny_qwen3, **options))
        return config.kernels, config.dtype

    return on


def test_the_oldest_gpu_decides_wherever_it_stands(chosen):
    assert chosen([A100, V100], tp=2) == chosen([V100, A100], pp=2) == ("sm70", "float16")
    with pytest.raises(ConfigError, match="V100 has no bfloat16"):
        chosen([A100, A100, V100], tp=2, dtype="bfloat16")
    with pytest.raises(ConfigError, match="GTX 1080 is older than Volta"):
        chosen([A100, GTX], tp=2)


def test_batch_invariance_needs_one_kind_of_gpu(chosen):
    assert chosen([A100, A100], tp=2, batch_invariant=True) == chosen([A100, V100], batch_invariant=True)
    with pytest.raises(ConfigError, match="one kind of GPU, but ranks could get V100 or A100"):
        chosen([A100, A100, V100], tp=2, batch_invariant=True)


def test_a_single_rank_takes_the_first_gpu_whatever_the_others_are(chosen):
    assert chosen([A100, V100, GTX]) == ("triton", "bfloat16")
