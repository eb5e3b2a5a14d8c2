"""The files of a checkpoint's folder: its JSON, and which of its safetensors files hold the weights."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from enfilade.runtime.errors import ConfigError

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_MAX_JSON_BYTES = 64 * 2**20
_WINDOWS, _WINDOW_BYTES = 8, 2048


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


def weight_files(folder: Path) -> list[Path]:
    """The files that hold the weights. Those that an index or the config names may be missing."""
    entry = _entry_point(folder)
    if entry is None:
        return sorted(folder.glob("*.safetensors"))
    return _shards(folder, entry) if entry.suffix == ".json" else [entry]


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
    if single.exists() and index.exists():
        _refuse_newer_shards(single, _shards(folder, index))
    return next((path for path in (single, index) if path.exists()), None)


def _refuse_newer_shards(single: Path, shards: list[Path]) -> None:
    """Saving in shards leaves an earlier save's one file behind, and transformers then reads that."""
    if not shards or not all(shard.exists() and shard.stat().st_mtime > single.stat().st_mtime for shard in shards):
        return
    if sample_tensors([single]) != sample_tensors(shards):
        raise ConfigError(
            f"{single.parent} holds two different checkpoints: {SINGLE_FILE}, and newer files that {INDEX} lists; "
            "remove whichever of those two is out of date"
        )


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


def sample_tensors(paths: Iterable[Path]) -> dict[str, object]:
    """For each tensor: its type, its shape, and a hash of evenly spaced windows. They cover a small tensor whole.

    Golden files store a digest of this, so the method must never change.
    """
    tensors: dict[str, object] = {}
    for path in paths:
        try:
            tensors |= _sample_file(path)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ConfigError(f"cannot read {path}: it is not a whole safetensors file") from None
    return tensors


def _sample_file(path: Path) -> dict[str, object]:
    tensors: dict[str, object] = {}
    with path.open("rb") as file:
        header_bytes = min(int.from_bytes(file.read(8), "little"), _MAX_JSON_BYTES)
        header = json.loads(file.read(header_bytes))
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
