"""Reads what the engine needs to know of any checkpoint from its config.json and generation_config.json."""

import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from enfilade.runtime.chat.deepseek.texts import CHAT_FILES
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.engine import ModelInfo
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.folder import MISTRAL_CONFIG, read_json, refuse_mistral_format
from enfilade.runtime.loader.generation_config import read_generation_config
from enfilade.runtime.loader.hub import download_if_there, is_from_hub, locate
from enfilade.runtime.loader.overrides import ROPE_BASE, ROPE_SPELLINGS, with_overrides
from enfilade.runtime.models import MODEL_TYPES, MODELS

_LANGUAGE_MODEL = re.compile(r".*(ForCausalLM(WithValueHead)?|ForConditionalGeneration|Model)")
_ANY_MODELS_KEYS = *ROPE_SPELLINGS, *ROPE_BASE, "text_config", "quantization_config", "dtype", "eos_token_id"
_check = Checks(ConfigError)
_log = logging.getLogger("enfilade")


def model_info_for(options: EngineOptions) -> ModelInfo:
    sampling = options.generation_config, options.override_generation_config
    return read_model_info(options.model, options.revision, *sampling, options.hf_overrides)


def read_model_info(
    name: str,
    revision: str | None = None,
    generation_config: str = "auto",
    overrides: Any = None,
    hf_overrides: Any = None,
) -> ModelInfo:
    """The last three arguments are the options `generation_config`, `override_generation_config` and `hf_overrides`."""
    folder = locate(name, revision)
    whole = read_config(folder, hf_overrides)
    architecture = _architecture(whole, is_users="architectures" in (hf_overrides or ()))
    raw = with_quantization(_text_config(whole), folder)
    if hf_overrides and architecture in MODELS:
        _warn_of_new_keys(hf_overrides, read_config(folder), MODELS[architecture].config_class.model_fields)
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


def read_config(folder: Path, hf_overrides: Any = None) -> dict[str, Any]:
    """All of config.json, as the user has overridden it."""
    if not (folder / "config.json").exists() and (folder / MISTRAL_CONFIG).exists():
        refuse_mistral_format(folder, "config.json")
    return with_overrides(read_json(folder / "config.json"), hf_overrides)


def with_quantization(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Older compressed-tensors has another key for `quantization_config`, and ModelOpt may have only a file for it."""
    if config.get("quantization_config"):
        return config
    if isinstance(older := config.get("compression_config"), dict) and older.get("config_groups"):
        return config | {"quantization_config": older}
    if (path := folder / "hf_quant_config.json").exists():
        return config | {"quantization_config": read_json(path)}
    return config


def _warn_of_new_keys(hf_overrides: Mapping[str, Any], stored: dict[str, Any], fields: Iterable[str]) -> None:
    """As in vLLM they are accepted, but most are misspelt."""
    known = {*stored, *_text_config(stored), *fields, *_ANY_MODELS_KEYS}
    if unknown := [key for key in (*hf_overrides, *hf_overrides.get("text_config", ())) if key not in known]:
        _log.warning("These keys of hf_overrides are not in config.json, and may have no effect: %.300s", unknown)


def _architecture(config: dict[str, Any], is_users: bool) -> str:
    """A trainer may save its wrapper's name, as in FSDPLlamaForCausalLM. Like transformers, go by `model_type` then."""
    listed, model_type = config.get("architectures"), str(config.get("model_type", "unnamed"))
    if not (isinstance(listed, list) and listed and isinstance(listed[0], str)):
        return MODEL_TYPES.get(model_type, f"{model_type.capitalize()}ForCausalLM")
    if is_users:
        return listed[0]
    by_type = MODEL_TYPES.get(model_type, listed[0])
    if listed[0] in MODELS:
        return listed[0] if MODELS[listed[0]] is MODELS[by_type] else by_type
    has_own_code = "auto_map" in config
    return listed[0] if has_own_code or not _LANGUAGE_MODEL.fullmatch(listed[0]) else by_type


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Of a multimodal checkpoint, only the text model runs."""
    if not isinstance(text := config.get("text_config"), dict):
        return config
    # A null may mean something, such as no sliding window. So it gives way only to the wrapper's own value.
    own = {name: value for name, value in text.items() if value is not None or name not in config}
    for name in "quantization_config", "tie_word_embeddings":
        if config.get(name):
            own.pop(name, None)
    return config | own
