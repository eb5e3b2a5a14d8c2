"""Reads what the engine needs to know of any checkpoint from its config.json and generation_config.json."""

import logging
import re
from pathlib import Path
from typing import Any

from enfilade.runtime.chat.deepseek.texts import CHAT_FILES
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.engine import ModelInfo
from enfilade.runtime.errors import ConfigError, InvalidRequest
from enfilade.runtime.loader.folder import read_json
from enfilade.runtime.loader.hub import download_if_there, is_from_hub, locate
from enfilade.runtime.models import MODEL_TYPES, MODELS
from enfilade.runtime.sampling.params import SamplingParams

_LANGUAGE_MODEL = re.compile(r".*(ForCausalLM(WithValueHead)?|ForConditionalGeneration|Model)")
_SAMPLING_FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "skip_special_tokens": "skip_special_tokens",
}
"""What vLLM takes from generation_config.json, each with its name in `SamplingParams`."""
_NOT_APPLIED = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "do_sample": True,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "typical_p": 1,
}
"""What only transformers takes from it, each with the value that asks for nothing."""
_check = Checks(ConfigError)
_log = logging.getLogger("enfilade")


def read_model_info(name: str, revision: str | None = None) -> ModelInfo:
    folder = locate(name, revision)
    whole = read_json(folder / "config.json")
    architecture, raw = _architecture(whole), with_quantization(_text_config(whole), folder)
    if architecture in MODELS:
        raw = MODELS[architecture].complete_config(raw)
    for file in CHAT_FILES.get(architecture, ()):
        if is_from_hub(name, folder) and not (folder / file).exists():
            download_if_there(name, folder.name, file)  # Plain chat needs none of them.

    generation = read_json(path) if (path := folder / "generation_config.json").exists() else {}
    vocab_size = _check.integer("config.json's vocab_size", raw.get("vocab_size"), 1)
    eos: list[int] = []
    for source in (whole, raw, generation):
        if (ids := source.get("eos_token_id")) is not None:
            eos += _check.ids("eos_token_id", ids if isinstance(ids, list) else [ids])
    eos_token_ids = tuple(token for token in dict.fromkeys(eos) if token < vocab_size)
    return ModelInfo(folder, raw, architecture, vocab_size, eos_token_ids, _default_sampling(generation))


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


def _default_sampling(generation: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in generation.items() if value is not None}
    if given.get("max_new_tokens") == 0:  # It would allow no answer.
        del given["max_new_tokens"]
    defaults = {field: given[name] for name, field in _SAMPLING_FIELDS.items() if name in given}
    try:
        SamplingParams(**defaults)
    except InvalidRequest as error:
        raise ConfigError(f"generation_config.json: {error}") from None
    if skipped := [name for name, neutral in _NOT_APPLIED.items() if given.get(name, neutral) != neutral]:
        _log.warning("As in vLLM, these settings of generation_config.json are not applied: %s", ", ".join(skipped))
    return defaults
