"""Tells checkpoints apart without reading all of them. Goldens store the result, so the method must never change."""

import hashlib
import json
from pathlib import Path
from typing import Any

from enfilade.runtime.loader.folder import weight_files

_WINDOWS, _WINDOW_BYTES = 8, 2048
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


def fingerprint(folder: Path, to_fp8: bool = False, hf_overrides: Any = None) -> dict[str, str]:
    """Digests of the config and the weights, of a checkpoint that is known to be readable.

    With `to_fp8` it is of the weights that `--quantization fp8` makes of it. Overrides count as edits of the config.
    """
    from enfilade.runtime.loader.model_info import read_config  # It imports PyTorch, which `launch --help` must not.

    raw = read_config(folder, hf_overrides)
    config = {key: value for key, value in raw.items() if key not in _IGNORED and not key.startswith("_")}
    tensors = {name: entry for path in weight_files(folder) for name, entry in _sample_tensors(path).items()}
    return {"config": digest(config), "weights": digest(tensors)} | ({"quantization": "fp8"} if to_fp8 else {})


def digest(content: object) -> str:
    """The SHA-256 of JSON data, whatever its layout and the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _sample_tensors(path: Path) -> dict[str, object]:
    """For each tensor: its type, its shape, and a hash of evenly spaced windows. They cover a small tensor whole."""
    tensors: dict[str, object] = {}
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        data = file.tell()
        for name, tensor in header.items():
            start, stop = tensor["data_offsets"]
            size, sample = min(_WINDOW_BYTES, stop - start), hashlib.sha256()
            for window in range(_WINDOWS):
                file.seek(data + start + (stop - start - size) * window // (_WINDOWS - 1))
                sample.update(file.read(size))
            tensors[name] = [tensor["dtype"], tensor["shape"], sample.hexdigest()]
    return tensors
