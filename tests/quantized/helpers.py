"""Builds stages and layers in this process, with no engine."""

from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from enfilade.launch.tools.alone import Alone
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.loader.catalog import read_catalog
from enfilade.runtime.loader.formats.choice import Quantization
from enfilade.runtime.loader.tensor_files import TensorFiles
from enfilade.runtime.loader.weights import Loader, Survey
from enfilade.runtime.rank.stage import Stage


def configure(folder, **options):
    return resolve(EngineOptions.from_keywords(folder, device="cpu", show_progress=False, **options))


def surveyed(config, rank=0):
    files = TensorFiles(config) if config.catalogs else None
    return Stage.build(config, Alone(config.parallel_state(rank)), Survey(getattr(torch, config.dtype), files))


def store(folder, modules):
    """A checkpoint of these modules alone, each with its tensors by suffix."""
    folder.mkdir(exist_ok=True)
    tensors = {f"{name}.{suffix}": part for name, parts in modules.items() for suffix, part in parts.items()}
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    engine = SimpleNamespace(checkpoint_names={"": "any"}, folders={"": folder}, catalogs={"": read_catalog(folder)})
    return TensorFiles(engine)


def builder(files, config, parallel=None, dtype=torch.float32, asked=None, device="cpu"):
    """Its collectives do nothing, so a row-parallel layer gives this rank's part of the sum."""
    mesh = SimpleNamespace(parallel=parallel or ParallelState(), all_reduce=lambda x: x)
    quantization = Quantization.read({"quantization_config": config}, asked, fp8_activations=True)
    return Builder(None, mesh, Loader(files, torch.device(device), dtype, 0, lambda _: None), quantization)
