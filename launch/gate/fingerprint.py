"""Tells checkpoints apart without reading all of them. Goldens store the result, so the method must never change."""

import hashlib
import json
from pathlib import Path

from enfilade.runtime.checkpoint.folder import read_json, sample_tensors, weight_files

# The keys of config.json that cannot change a float32 logit. So can none that starts with an underscore.
_IGNORED = {
    "attention_dropout",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "initializer_range",
    "pad_token_id",
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "use_cache",
}


def fingerprint(folder: Path) -> dict[str, str]:
    """Digests of the config and the weights, of a checkpoint that is known to be readable."""
    raw = read_json(folder / "config.json")
    config = {key: value for key, value in raw.items() if key not in _IGNORED and not key.startswith("_")}
    return {"config": digest(config), "weights": digest(sample_tensors(weight_files(folder)))}


def digest(content: object) -> str:
    """The SHA-256 of JSON data, whatever its layout and the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
