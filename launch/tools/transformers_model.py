"""The model as transformers builds it: the gate's reference, and the bench's baseline."""

from dataclasses import replace
from typing import Any

import psutil
import torch

from enfilade.parallel.collectives import Mesh
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.weights import Survey
from enfilade.runtime.models import model_class


def has_room(config: EngineConfig, dtype: str, device: str) -> bool:
    """Whether the whole model fits on one device. A checkpoint passes through the host's memory on its way."""
    survey = Survey(getattr(torch, dtype))
    unpacked = replace(config.model, raw={**config.model.raw, "quantization_config": None})
    unquantized = replace(config, model=unpacked, options=replace(config.options, quantization=None))
    model_class(config.model.architecture).load(unquantized, Mesh(ParallelState()), survey)
    needed = 1.25 * survey.bytes
    if device == "cuda" and (not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < needed + 2**30):
        return False
    return (device == "cuda" and config.options.load_format == "dummy") or psutil.virtual_memory().available > needed


def load_transformers(config: EngineConfig, dtype: str, device: str, **settings: Any) -> Any:
    """It is built in `dtype` and never cast, since a cast would round the RoPE frequencies too."""
    from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config
    from transformers.utils.logging import disable_progress_bar

    if not has_room(config, dtype, device):
        raise ConfigError(f"there is too little free memory for transformers to hold the model in {dtype}")
    disable_progress_bar()
    folder, local = str(config.model.folder), {"local_files_only": True, "trust_remote_code": False}
    settings["dtype"] = getattr(torch, dtype)
    if config.options.load_format != "dummy":
        if config.model.raw.get("quantization_config"):  # Its own FP8 kernels would round the activations too.
            settings["quantization_config"] = FineGrainedFP8Config(dequantize=True)
        model = AutoModelForCausalLM.from_pretrained(folder, **local, **settings)
        for weight in model.parameters() if dtype == "float32" else ():  # Release 5.17 unpacks to bfloat16 regardless.
            weight.data = weight.data.float() if weight.is_floating_point() else weight.data
        return model.to(device).eval()
    shapes = AutoConfig.from_pretrained(folder, **local)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(shapes, trust_remote_code=False, **settings).eval()
