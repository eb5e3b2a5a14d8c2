"""The files of a checkpoint's folder: its JSON, and which of its safetensors files hold the weights."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any, NoReturn

import xxhash

from enfilade.runtime.errors import ConfigError

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLED_FILE = "pytorch_model.bin"
"""Only a drafter's is read, and only if it has no safetensors."""
HEAD_FILES = "model_mtp.safetensors", "model_extra_tensors.safetensors"
"""Where llm-compressor and AutoRound put an MTP head, which transformers drops as it loads the model for them."""
MISTRAL_CONFIG = "params.json"
_MAX_JSON_BYTES = 64 * 2**20


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {_MAX_JSON_BYTES >> 20} MiB")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return content


def weight_files(folder: Path, pickled: bool = False) -> list[Path]:
    """The files that hold the weights. Those that an index or the config names may be missing."""
    entry = _entry_point(folder)
    if entry is None:
        files = sorted(folder.glob("*.safetensors"))
        if pickled and not files and (folder / PICKLED_FILE).exists():
            return [folder / PICKLED_FILE]
        is_mistrals = (folder / MISTRAL_CONFIG).exists()  # Its second copy of the weights has other names and orders.
        return [path for path in files if not (is_mistrals and path.name.startswith("consolidated"))]
    return _shards(folder, entry) if entry.suffix == ".json" else [entry]


def refuse_mistral_format(folder: Path, missing: str) -> NoReturn:
    raise ConfigError(
        f"{folder} has Mistral's own format ({MISTRAL_CONFIG} and consolidated weights), but no {missing}. "
        "Only the Hugging Face format is supported: get config.json and the model*.safetensors files too"
    )


def weight_map(folder: Path) -> dict[str, str]:
    """The file of each tensor, by the index. It is empty if the weights have none."""
    entry = _entry_point(folder)
    return _read_index(entry) if entry and entry.suffix == ".json" else {}


def _entry_point(folder: Path) -> Path | None:
    """The one file, or the index, that transformers would start from."""
    config, single, index = folder / "config.json", folder / SINGLE_FILE, folder / INDEX
    named = read_json(config).get("transformers_weights") if config.exists() else None
    if named is not None:
        return folder / _inside(named, f"{config}'s transformers_weights")
    return next((path for path in (single, index) if path.exists()), None)


def shadowed_shards(folder: Path) -> list[Path]:
    """The files of a whole save in shards, beside the one file that transformers would read in their place."""
    if _entry_point(folder) == folder / SINGLE_FILE:
        with contextlib.suppress(ConfigError):
            shards = _shards(folder, folder / INDEX)
            is_one_save = folder / SINGLE_FILE in shards  # The others then hold a head or a vision tower.
            if not is_one_save and all(path.exists() for path in shards):
                return shards
    return []


def _shards(folder: Path, index: Path) -> list[Path]:
    return [folder / file for file in sorted(set(_read_index(index).values()))]


def _read_index(index: Path) -> dict[str, str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ConfigError(f"{index} has no weight_map from tensor names to files")
    return files


def _inside(file: Any, source: str) -> str:
    if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
        raise ConfigError(f"{source} must name a file in its own folder")
    return file


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
