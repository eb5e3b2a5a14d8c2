"""Reads what the engine needs to know of any checkpoint from its config.json and generation_config.json."""

import re
from pathlib import Path
from typing import Any

from enfilade.runtime.chat.deepseek.texts import CHAT_FILES
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.engine import ModelInfo
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.folder import read_json
from enfilade.runtime.loader.generation_config import read_generation_config
from enfilade.runtime.loader.hub import download_if_there, is_from_hub, locate
from enfilade.runtime.models import MODEL_TYPES, MODELS

_LANGUAGE_MODEL = re.compile(r".*(ForCausalLM(WithValueHead)?|ForConditionalGeneration|Model)")
_check = Checks(ConfigError)


def read_model_info(
    name: str, revision: str | None = None, generation_config: str = "auto", overrides: Any = None
) -> ModelInfo:
    """The last two arguments are the options `generation_config` and `override_generation_config`."""
    folder = locate(name, revision)
    whole = read_json(folder / "config.json")
    architecture, raw = _architecture(whole), with_quantization(_text_config(whole), folder)
    if architecture in MODELS:
        raw = MODELS[architecture].complete_config(raw)
    for file in CHAT_FILES.get(architecture, ()):
        if is_from_hub(name, folder) and not (folder / file).exists():
            download_if_there(name, folder.name, file)  # Plain chat needs none of them.

    generation = read_generation_config(folder, generation_config, overrides or {})
    vocab_size = _check.integer("config.json's vocab_size", raw.get("vocab_size"), 1)
    eos: list[int] = []
    for source in (whole, raw, *generation.files):
        if (ids := source.get("eos_token_id")) is not None:
            eos += _check.ids("eos_token_id", ids if isinstance(ids, list) else [ids])
    eos_token_ids = tuple(token for token in dict.fromkeys(eos) if token < vocab_size)
    return ModelInfo(
        folder, raw, architecture, vocab_size, eos_token_ids, generation.default_sampling, generation.max_new_tokens
    )


def with_quantization(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Older compressed-tensors has another key for `quantization_config`, and ModelOpt may have only a file for it."""
    if config.get("quantization_config"):
        return config
    if isinstance(older := config.get("compression_config"), dict) and older.get("config_groups"):
        return config | {"quantization_config": older}
    if (path := folder / "hf_quant_config.json").exists():
        return config | {"quantization_config": read_json(path)}
    return config


def _architecture(config: dict[str, Any]) -> str:
    """A trainer may save its wrapper's name, as in FSDPLlamaForCausalLM. Like transformers, go by `model_type` then."""
    listed, model_type = config.get("architectures"), str(config.get("model_type", "unnamed"))
    if not (isinstance(listed, list) and listed and isinstance(listed[0], str)):
        return MODEL_TYPES.get(model_type, f"{model_type.capitalize()}ForCausalLM")
    by_type = MODEL_TYPES.get(model_type, listed[0])
    if listed[0] in MODELS:
        return listed[0] if MODELS[listed[0]] is MODELS[by_type] else by_type
    has_own_code = "auto_map" in config
    return listed[0] if has_own_code or not _LANGUAGE_MODEL.fullmatch(listed[0]) else by_type


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Of a multimodal checkpoint, only the text model runs."""
    if not isinstance(text := config.get("text_config"), dict):
        return config
    tied = config.get("tie_word_embeddings") or text.get("tie_word_embeddings")
    own = {name: value for name, value in text.items() if value is not None}
    if config.get("quantization_config"):
        own.pop("quantization_config", None)
    return config | own | {"tie_word_embeddings": bool(tied)}
