"""The drafters, by the `method` of a speculative config. A method may also be a class of your own, as module:name."""

import os
import pkgutil
from typing import Any

from enfilade.runtime.checks import Checks
from enfilade.runtime.config.engine import ModelInfo, SpeculativeConfig
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.drafters.autoregressive.draft_model import DraftModel
from enfilade.runtime.drafters.base import Drafter
from enfilade.runtime.drafters.block.drafter import BlockDrafter
from enfilade.runtime.drafters.checkpoint import read_checkpoint, recognise
from enfilade.runtime.drafters.deepseek.dspark import DSparkHead
from enfilade.runtime.drafters.deepseek.mtp import MtpHead
from enfilade.runtime.drafters.eagle.drafter import Eagle3
from enfilade.runtime.drafters.ngram import NgramDrafter
from enfilade.runtime.drafters.qwen_mtp import QwenMtpHead
from enfilade.runtime.drafters.script import ScriptDrafter
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.models import model_class
from enfilade.runtime.models.qwen3_5 import Qwen3_5

# Which block drafter it is, its checkpoint says.
DRAFTERS: dict[str, type[Drafter]] = {
    "ngram": NgramDrafter,
    "dflash": BlockDrafter,
    "dflash2": BlockDrafter,
    "dspark": BlockDrafter,
    "draft_model": DraftModel,
    "mtp": MtpHead,
    "eagle3": Eagle3,
    "script": ScriptDrafter,
}
_check = Checks(ConfigError)


def drafter_class(method: Any, target: ModelInfo, has_checkpoint: bool) -> type[Drafter]:
    """Each family has its own MTP head. With no checkpoint of its own, DSpark is the head inside the target's."""
    family = model_class(target.architecture)
    if method == "mtp" and issubclass(family, Qwen3_5):
        return QwenMtpHead
    if method == "dspark" and not has_checkpoint and family.draft_method(target):
        return DSparkHead
    if not (isinstance(method, str) and ":" in method):
        return DRAFTERS[_check.choice("speculative_config's method", method, DRAFTERS)]
    try:
        found = pkgutil.resolve_name(method)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"the drafter {method} cannot be imported: {error}") from None
    if not (isinstance(found, type) and issubclass(found, Drafter)):
        raise ConfigError(f"{method} is not a Drafter class")
    return found


def parse_speculative_config(options: EngineOptions, target: ModelInfo) -> SpeculativeConfig | None:
    if options.speculative_config is None:
        if options.force_single_token_verify:
            raise ConfigError("force_single_token_verify needs a speculative_config")
        return None
    assert not isinstance(options.speculative_config, str)
    settings = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in options.speculative_config.items()
        if value is not None
    }
    if settings.get("model") in ("ngram", "[ngram]"):  # vLLM's older spelling.
        settings.setdefault("method", settings.pop("model").strip("[]"))
    if settings.get("method") in ("deepseek_mtp", "qwen3_next_mtp", "qwen3_5_mtp"):  # Likewise.
        settings["method"] = "mtp"
    own_method = model_class(target.architecture).draft_method(target)
    if settings.get("model") == options.model and own_method:
        del settings["model"]
    if "method" in settings:
        method = settings.pop("method")
    else:
        method = recognise(read_checkpoint(settings)[1]) if "model" in settings else own_method
    drafter = drafter_class(method, target, has_checkpoint="model" in settings)
    _check.known("speculative_config key", settings, ("num_speculative_tokens", *drafter.settings))
    automatic = "num_speculative_tokens" not in settings
    count = _check.integer("num_speculative_tokens", settings.pop("num_speculative_tokens", 7), 1, drafter.max_count)
    config = SpeculativeConfig(method, count, automatic, settings, autoregressive=drafter.autoregressive)
    return drafter.configure(config, target)
