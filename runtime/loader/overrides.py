"""Applies `hf_overrides` to a config.json.

As in vLLM, a key replaces the config's, but `text_config` is merged at every depth. Where vLLM would drop a setting in
silence, this keeps it: a key for a multimodal model reaches its text model, and a new RoPE scaling keeps the base.
"""

from collections.abc import Mapping
from typing import Any

from enfilade.runtime.errors import ConfigError

ROPE_SPELLINGS = "rope_scaling", "rope_parameters"
ROPE_BASE = "rope_theta", "partial_rotary_factor"
"""Older configs have these beside the scaling, and newer ones inside it."""
_NOT_SCALING = *ROPE_BASE, "mrope_section", "mrope_interleaved", "llama_4_scaling_beta"
_ROPE_TYPES = "rope_type", "type"
_WRAPPERS_OWN = "architectures", "model_type", "text_config", "vision_config", "audio_config"


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    given = dict(overrides or {})
    for_text = given.pop("text_config", {})
    if not isinstance(for_text, Mapping):
        raise ConfigError("hf_overrides' text_config must be a JSON object")
    if not isinstance(text := config.get("text_config"), Mapping):
        return _apply(_apply(config, given, merge=False), for_text, merge=True)

    shared = {key: value for key, value in given.items() if key not in _WRAPPERS_OWN}
    text = _apply(_apply(text, shared, merge=False), for_text, merge=True)
    # A wrapper may repeat a key of its text model, such as tie_word_embeddings. The two must stay alike.
    repeated = {key: text[key] for key in (*shared, *for_text) if key in config and key in text}
    repeated = {key: value for key, value in repeated.items() if key not in _WRAPPERS_OWN}
    own = {key: value for key, value in given.items() if key not in shared}
    return {**config, **repeated, **own, "text_config": text}


def _apply(section: Mapping[str, Any], given: Mapping[str, Any], merge: bool) -> dict[str, Any]:
    others = {key: value for key, value in given.items() if key not in ROPE_SPELLINGS}
    changed = _merged(section, others) if merge else {**section, **others}

    # The two spellings are one setting, so the result goes under the one that the config uses.
    spelling = next((key for key in ROPE_SPELLINGS if section.get(key)), ROPE_SPELLINGS[0])
    rope = section.get(spelling) or {}
    if not isinstance(rope, Mapping):
        return changed  # The model's config refuses it.
    if rope and (base := {key: given[key] for key in ROPE_BASE if key in given}):
        changed[spelling] = rope = _rope(rope, base, merge=True)
    if asked := [given[key] for key in ROPE_SPELLINGS if key in given]:
        if asked[0] != asked[-1]:
            raise ConfigError(
                "hf_overrides has rope_scaling and rope_parameters, which are one setting, and they differ"
            )
        changed[spelling] = _rope(rope, asked[0], merge) or None
    return changed


def _rope(stored: Mapping[str, Any], given: Any, merge: bool) -> dict[str, Any]:
    """Gemma has settings for each type of layer. As in transformers, a plain scaling is for those of full attention."""
    if given is None:
        given, merge = {}, False
    if not isinstance(given, Mapping):
        raise ConfigError("hf_overrides' RoPE settings must be a JSON object")
    stored_types, given_types = _layer_types(stored), _layer_types(given)
    if stored_types or given_types:
        by_type = given if given_types else {"full_attention": given}
        if not by_type.keys() <= set(stored_types):
            wanted = f"an object for {' or '.join(stored_types)}" if stored_types else "one object for all layers"
            raise ConfigError(f"hf_overrides' RoPE settings must be as in config.json: {wanted}")
        return {**stored, **{kind: _rope(stored[kind], each, merge) for kind, each in by_type.items()}}

    kept = {key: value for key, value in stored.items() if merge or key in _NOT_SCALING}
    if any(key in given for key in _ROPE_TYPES):
        kept = {key: value for key, value in kept.items() if key not in _ROPE_TYPES}
    return {**kept, **given}


def _layer_types(rope: Mapping[str, Any]) -> list[str]:
    return [key for key, value in rope.items() if isinstance(value, Mapping)]


def _merged(section: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(section)
    for key, value in given.items():
        both_objects = isinstance(value, Mapping) and isinstance(section.get(key), Mapping)
        merged[key] = _merged(section[key], value) if both_objects else value
    return merged
