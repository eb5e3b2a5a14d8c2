"""The model as transformers builds it: the gate's reference, and the bench's baseline."""

from dataclasses import replace
from typing import Any

import psutil
import torch

from enfilade.launch.tools.decoded_weights import decoded_weights
from enfilade.parallel.collectives import Mesh
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.formats.choice import Quantization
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
    """It is built in `dtype` and never cast, since a cast would round the RoPE frequencies too.

    Quantised weights are decoded for it.
    """
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    if not has_room(config, dtype, device):
        raise ConfigError(f"there is too little free memory for transformers to hold the model in {dtype}")
    disable_progress_bar()
    folder, local = str(config.model.folder), {"local_files_only": True, "trust_remote_code": False}
    settings["dtype"] = getattr(torch, dtype)
    quantization = Quantization.of_target(config)
    shapes = AutoConfig.from_pretrained(folder, **local)
    for section in (shapes, shapes.get_text_config()):
        vars(section).pop("quantization_config", None)  # Its own quantised kernels would round more than the weights.
    if config.options.load_format == "dummy":
        with torch.device(device):
            return AutoModelForCausalLM.from_config(shapes, trust_remote_code=False, **settings).eval()
    if quantization.declared or quantization.to_fp8:
        model = _with_weights(shapes, decoded_weights(config, settings["dtype"], quantization.to_fp8), settings)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, **local, **settings)
    return model.to(device).eval()


def _with_weights(shapes: Any, weights: dict[str, torch.Tensor], settings: dict[str, Any]) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    family = MODEL_FOR_CAUSAL_LM_MAPPING[type(shapes)]
    text = shapes if isinstance(shapes, family.config_class) else shapes.get_text_config()
    model, report = family.from_pretrained(None, config=text, state_dict=weights, output_loading_info=True, **settings)
    if report["missing_keys"]:
        raise ConfigError(f"transformers finds no {min(report['missing_keys'])} among the decoded weights")
    return model
