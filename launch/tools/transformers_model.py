"""The model as transformers builds it: the gate's reference, and the bench's baseline."""

import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch

from enfilade.launch.tools.decoded_weights import decoded_weights
from enfilade.parallel.collectives import Mesh
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.formats.choice import Quantization
from enfilade.runtime.loader.hub import download_weights
from enfilade.runtime.loader.model_info import read_config
from enfilade.runtime.loader.weights import Survey
from enfilade.runtime.models import model_class

_OTHER_TOWERS = re.compile(r"vision|visual|audio|multi_modal_projector")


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
    from transformers.utils.logging import disable_progress_bar

    if not has_room(config, dtype, device):
        raise ConfigError(f"there is too little free memory for transformers to hold the model in {dtype}")
    disable_progress_bar()
    settings["dtype"] = getattr(torch, dtype)
    shapes = _read_shapes(config)
    auto_class, family = _classes(shapes)
    if config.options.load_format == "dummy":
        with torch.device(device):
            return auto_class.from_config(shapes, trust_remote_code=False, **settings).eval()

    download_weights(config.options.model, config.model.folder)  # A cluster's driver has only the headers.
    own_shapes = shapes if isinstance(shapes, family.config_class) else shapes.get_text_config()
    settings |= {"config": own_shapes, "output_loading_info": True}
    quantization = Quantization.of_target(config)
    if not (quantization.declared or quantization.to_fp8):
        model, report = family.from_pretrained(str(config.model.folder), local_files_only=True, **settings)
        if not _missing(report):
            return model.to(device).eval()
        del model  # It has no way to stack Gemma 4's separate experts.
    weights = decoded_weights(config, settings["dtype"], quantization.to_fp8)
    model, report = family.from_pretrained(None, state_dict=weights, **settings)
    if missing := _missing(report):
        raise ConfigError(f"transformers finds no {min(missing)} among the checkpoint's weights")
    return model.to(device).eval()


def _read_shapes(config: EngineConfig) -> Any:
    """transformers' config, from a file that has the user's overrides."""
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as folder:
        whole = read_config(config.model.folder, config.options.hf_overrides)
        Path(folder, "config.json").write_text(json.dumps(whole))
        shapes = AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    for section in (shapes, shapes.get_text_config()):
        vars(section).pop("quantization_config", None)  # Its own quantised kernels would round more than the weights.
    return shapes


def _classes(shapes: Any) -> tuple[Any, Any]:
    """The auto class and the model's own. Qwen3-VL and Mistral 3 have only one that takes images too."""
    import transformers

    if type(shapes) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(shapes)]
    return transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(shapes)]


def _missing(report: dict[str, Any]) -> list[str]:
    """The text model's parameters that were left random."""
    return [name for name in report["missing_keys"] if not _OTHER_TOWERS.search(name)]
