"""Sampling defaults: from a generation_config.json, as `generation_config` chooses, and the overrides on top."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from enfilade.runtime.errors import ConfigError, InvalidRequest
from enfilade.runtime.loader.folder import read_json
from enfilade.runtime.sampling.params import SamplingParams

_FILE = "generation_config.json"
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
_log = logging.getLogger("enfilade")


class GenerationConfig(NamedTuple):
    default_sampling: dict[str, Any]
    max_new_tokens: int | None
    """As in vLLM, it limits every answer if the user set it. The model's own is only a default."""
    files: list[dict[str, Any]]
    """The model's file and the chosen one. Their EOS ids always apply."""


def read_generation_config(folder: Path, source: str, overrides: Mapping[str, Any]) -> GenerationConfig:
    """`folder` is the model's. `source` is "auto", "vllm" or another folder."""
    own = read_json(folder / _FILE) if (folder / _FILE).exists() else {}
    is_users = source not in ("auto", "vllm")
    if is_users:
        path = Path(source).expanduser() / _FILE
        if not path.is_file():
            raise ConfigError(f"generation_config must be auto, vllm or a folder with a {_FILE}, not {source}")
        chosen = read_json(path)
    else:
        chosen = own if source == "auto" else {}

    kept = {name: value for name, value in chosen.items() if name not in overrides}
    defaults = _sampling_fields(kept, _FILE) | _sampling_fields(overrides, "override_generation_config")
    skipped = [name for name, neutral in _NOT_APPLIED.items() if kept.get(name) not in (None, neutral)]
    if skipped:
        _log.warning("As in vLLM, these settings of %s are not applied: %s", _FILE, ", ".join(skipped))
    if skipped := [str(name) for name in overrides if name not in _SAMPLING_FIELDS]:
        _log.warning("As in vLLM, these keys of override_generation_config are not applied: %s", ", ".join(skipped))
    limit = defaults.get("max_tokens") if is_users or "max_new_tokens" in overrides else None
    return GenerationConfig(defaults, limit, [own, chosen])


def _sampling_fields(settings: Mapping[str, Any], source: str) -> dict[str, Any]:
    given = {name: value for name, value in settings.items() if value is not None}
    if given.get("max_new_tokens") == 0:  # It would allow no answer.
        del given["max_new_tokens"]
    fields = {field: given[name] for name, field in _SAMPLING_FIELDS.items() if name in given}
    try:
        SamplingParams(**fields)
    except InvalidRequest as error:
        raise ConfigError(f"{source}: {error}") from None
    return fields
