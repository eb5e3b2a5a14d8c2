"""Finds the checkpoint that a speculative config names, and tells what kind of drafter it is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.folder import read_json
from enfilade.runtime.loader.formats.choice import Quantization
from enfilade.runtime.loader.hub import locate
from enfilade.runtime.loader.model_info import with_quantization

_check = Checks(ConfigError)


def read_checkpoint(settings: Mapping[str, Any]) -> tuple[Path, dict[str, Any]]:
    """The folder and the config.json of the `model` in a speculative config."""
    name = settings.get("model")
    if not (isinstance(name, str) and name):
        _check.refuse("speculative_config's model", "the drafter's name or folder", name)
    folder = locate(name, settings.get("revision"), markers=("config.json",), pickled=True)
    raw = with_quantization(read_json(folder / "config.json"), folder)
    try:
        Quantization.read(raw, settings.get("quantization"))
    except ConfigError as error:
        raise ConfigError(f"the drafter's {error}") from None
    return folder, dict(raw)


def recognise(raw: Mapping[str, Any]) -> str:
    """The method for a checkpoint. A relative that is not supported goes to its family, which refuses it by name."""
    if "speculators_model_type" in raw:
        return "eagle3" if "eagle" in str(raw["speculators_model_type"]) else "dflash"
    architectures = str(raw.get("architectures")).lower()
    if "dflash" in architectures or "dspark" in architectures or "dflash_config" in raw:
        return "dflash"
    # EAGLE-3's authors call theirs a plain Llama.
    if "eagle" in architectures or "draft_vocab_size" in raw or "eagle_config" in raw:
        return "eagle3"
    return "draft_model"
