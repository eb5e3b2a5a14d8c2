"""Finds a checkpoint's folder, on disk or on the hub, and reads its configuration."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub

from enfilade.parallel.errors import first_line
from enfilade.runtime.chat.texts import CHAT_FILES
from enfilade.runtime.checks import Checks
from enfilade.runtime.config import ModelInfo
from enfilade.runtime.errors import ConfigError, InvalidRequest
from enfilade.runtime.sampling.params import SamplingParams

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt", "mask_embedding.pt"]
_SMALL_FILES += [file for files in CHAT_FILES.values() for file in files]
_MARKERS = ("config.json", "tokenizer_config.json")
_GENERATION = "generation_config.json"
_INDEX = "model.safetensors.index.json"
_MAX_JSON_BYTES = 64 * 2**20
_check = Checks(ConfigError)


def locate(name: str, revision: str | None = None, markers: Sequence[str] = _MARKERS) -> Path:
    """The folder with a model's small files. One that is cached with its weights and `markers` needs no network."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.exists():
        raise ConfigError(f"{name} is a file; give the folder that holds {markers[0]}")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ConfigError(f"there is no folder {name}")
    if cached := _whole_in_cache(name, revision, markers):
        return cached
    folder = _download(name, revision, _SMALL_FILES)
    if not (folder / _GENERATION).exists():
        with contextlib.suppress(Exception):
            huggingface_hub.hf_hub_download(name, _GENERATION, revision=revision)  # The cache notes that there is none.
    return folder


def _whole_in_cache(name: str, revision: str | None, markers: Sequence[str]) -> Path | None:
    """Another program may have fetched only a part, such as the tokenizer."""
    with contextlib.suppress(Exception):
        files = (_GENERATION, *markers)
        generation, *found = (huggingface_hub.try_to_load_from_cache(name, file, revision=revision) for file in files)
        if generation is not None and all(isinstance(path, str) for path in found):
            folder = Path(str(found[0])).parent
            weights = weight_files(folder)
            has_index = (folder / _INDEX).exists() or weights == [folder / "model.safetensors"]
            return folder if has_index and all(path.exists() for path in weights) else None
    return None


def download_weights(name: str, folder: Path) -> None:
    """Fetch the weights that a hub model's folder lacks."""
    if not Path(name).expanduser().is_dir():
        wanted = [path.name for path in weight_files(folder)] or ["model.safetensors"]
        if missing := [file for file in wanted if not (folder / file).exists()]:
            _download(name, folder.name, missing)  # The folder is named after its commit.


def is_from_hub(name: str, folder: Path) -> bool:
    return folder.parent.name == "snapshots" and folder.parents[1].name.endswith(name.replace("/", "--"))


def on_this_machine(name: str, folder: Path) -> Path:
    """The folder that the driver found for `name`. On another node, a hub model is fetched at the same commit.

    The files of its index are left for `fetch_file`, since a stage needs only some of them.
    """
    if not is_from_hub(name, folder):
        if not folder.is_dir():
            raise ConfigError(f"there is no folder {folder}; a model's folder must be at the same path on every node")
        return folder
    here = folder if (folder / "config.json").exists() else locate(name, folder.name, ("config.json",))
    if not (here / _INDEX).exists():
        download_weights(name, here)
    return here


def fetch_file(name: str, path: Path) -> None:
    """Fetch one file of the hub model whose folder `path` is in."""
    _download(name, path.parent.name, [path.name])


def weight_map(folder: Path) -> dict[str, str]:
    """The file of each tensor, by the index. It is empty if there is none."""
    files = read_json(folder / _INDEX).get("weight_map") if (folder / _INDEX).exists() else {}
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ConfigError(f"{folder / _INDEX} has no weight_map from tensor names to files")
    return files


def weight_files(folder: Path) -> list[Path]:
    if (folder / _INDEX).exists():
        return [folder / file for file in sorted(set(weight_map(folder).values()))]
    single = folder / "model.safetensors"
    return [single] if single.exists() else sorted(folder.glob("*.safetensors"))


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


def read_model_info(name: str, revision: str | None = None) -> ModelInfo:
    folder = locate(name, revision)
    raw = read_json(folder / "config.json")
    if isinstance(text := raw.get("text_config"), dict):  # A multimodal checkpoint, of which only this part runs.
        raw = text | {name: value for name, value in raw.items() if value is not None}
    generation = read_json(path) if (path := folder / _GENERATION).exists() else {}
    architectures = raw.get("architectures")
    if not (isinstance(architectures, list) and architectures and isinstance(architectures[0], str)):
        architectures = [f"{str(raw.get('model_type', 'unnamed')).capitalize()}ForCausalLM"]
    _fetch_chat_files(name, folder, architectures[0])
    vocab_size = _check.integer("config.json's vocab_size", raw.get("vocab_size"), 1)
    eos: list[int] = []
    for source in (raw, generation):
        if (ids := source.get("eos_token_id")) is not None:
            eos += _check.ids("eos_token_id", ids if isinstance(ids, list) else [ids])
    if isinstance(text, dict):  # Their configs may name only the end of a document, and not that of a turn.
        eos += _tokenizer_eos(folder)
    eos_token_ids = tuple(token for token in dict.fromkeys(eos) if token < vocab_size)
    return ModelInfo(folder, raw, architectures[0], vocab_size, eos_token_ids, _default_sampling(generation))


def _fetch_chat_files(name: str, folder: Path, architecture: str) -> None:
    """Other programs fill the cache without them. A failure is no error, since plain chat needs none."""
    for file in CHAT_FILES.get(architecture, ()):
        if is_from_hub(name, folder) and not (folder / file).exists():
            with contextlib.suppress(Exception):
                huggingface_hub.hf_hub_download(name, file, revision=folder.name)


def _tokenizer_eos(folder: Path) -> list[int]:
    paths = folder / "tokenizer_config.json", folder / "tokenizer.json"
    if not all(path.exists() for path in paths):
        return []
    name, added = read_json(paths[0]).get("eos_token"), read_json(paths[1]).get("added_tokens")
    tokens = [token for token in added if isinstance(token, dict)] if isinstance(added, list) else []
    return _check.ids("the tokenizer's EOS", [token.get("id") for token in tokens if token.get("content") == name])


def _default_sampling(generation: dict[str, Any]) -> dict[str, Any]:
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    defaults = {name: generation[name] for name in names if generation.get(name) is not None}
    try:
        SamplingParams(**defaults)
    except InvalidRequest as error:
        raise ConfigError(f"generation_config.json: {error}") from None
    return defaults


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:
        cause = first_line(error) or type(error).__name__
        raise ConfigError(f"{name} is not a folder, and the hub did not supply it: {cause}") from error
