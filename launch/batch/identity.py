"""Hashes of all that decides a run's results, apart from its input. Files count by content, never by their path."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.chat.tokenizer import tokenizer_digests, tokenizer_folder
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.loader import hub
from enfilade.runtime.loader.catalog import ON_THE_HUB
from enfilade.runtime.loader.folder import hash_file
from enfilade.runtime.loader.formats.choice import Quantization
from enfilade.runtime.models import model_class

_THREADS = 8


def run_identity(
    config: EngineConfig, sampling: Mapping[str, Any], chat: bool, settings: ChatSettings, thinking: Mapping[str, Any]
) -> dict[str, str]:
    """A digest of each part, under the name that a message gives it.

    The device, the layout and the drafter are left out. Like a different batch, they change only the rounding.
    """
    options = config.options
    model = config.model
    chat_flags = {"chat": chat, **asdict(settings), **thinking}
    stored = {key: value for key, value in model.raw.items() if key[:1] != "_" and key != "transformers_version"}
    quantization = Quantization.of_target(config)
    parts = {
        "weights": _weights(config),
        "config.json": stored,
        "generation_config.json": [model.default_sampling, model.eos_token_ids],
        "limit of max_new_tokens": model.max_new_tokens,
        "tokenizer": tokenizer_digests(tokenizer_folder(config), model.folder),
        "--quantization": quantization.to_fp8,
        "--no-fp8-activations": quantization.asks_for_fp8_activations and not options.fp8_activations,
        "--batch-invariant": config.invariant,
        "--dtype": config.dtype,
        "--kv-cache-dtype": _cache_format(config),
        "--max-logprobs": options.max_logprobs,
        "--logprobs-mode": options.logprobs_mode,
        "--worker-cls": None if options.worker_cls == EngineOptions.worker_cls else options.worker_cls,
        "sampling flags": sampling,
        "chat flags": {name: value for name, value in chat_flags.items() if value is not None},
    }
    return {name: _digest(part) for name, part in parts.items()}


def unrecorded_parts() -> dict[str, str]:
    """What a record from before a flag existed would have said of it."""
    return {"--batch-invariant": _digest(False)}


def version_1_settings(
    options: EngineOptions, sampling: Mapping[str, Any], chat: bool, settings: ChatSettings, thinking: Mapping[str, Any]
) -> str:
    """The text that a record of version 1 hashed with its input. It must never change."""
    with_limit = {**sampling, "max_tokens": sampling.get("max_tokens")}
    chat_options = (
        f"'settings': ChatSettings(template={settings.template!r}, tool_parser={settings.tool_parser!r}, "
        f"reasoning_parser={settings.reasoning_parser!r})"
    )
    chat_options += "".join(f", {name!r}: {value!r}" for name, value in thinking.items())
    if options.hf_overrides:  # No run of version 1 had any, so this matches none.
        chat_options += f", {options.hf_overrides!r}"
    if options.batch_invariant:  # Nor had any this flag.
        chat_options += ", batch_invariant"
    others = map(repr, (options.model, options.revision, options.tokenizer, with_limit, chat))
    return f"[{', '.join(others)}, {{{chat_options}}}]"


def _cache_format(config: EngineConfig) -> object:
    """For a model that packs its cache anyway, fp8 is the same as auto."""
    asked = config.options.kv_cache_dtype
    if asked == "fp8" and not model_class(config.model.architecture).packs_cache:
        return asked
    return asked == "unquantized"


def _weights(config: EngineConfig) -> object:
    if config.options.load_format == "dummy":  # The same seed gives other weights on another kind of device.
        return ["dummy", config.options.seed or 0, config.device]
    folder, stamps = config.model.folder, config.catalogs[""].stamps

    def hash_of(file: str) -> str:
        is_here = stamps[file] != ON_THE_HUB
        return _content_hash(folder / file) if is_here else hub.content_hash(config.options.model, folder, file)

    with ThreadPoolExecutor(_THREADS) as pool:
        return sorted(pool.map(hash_of, stamps))


def _content_hash(path: Path) -> str:
    """The hub's cache names a file after its hash, so only a folder of the user's own has to be read."""
    is_in_cache = path.is_symlink() and "snapshots" in path.parts and path.readlink().parent.name == "blobs"
    return path.readlink().name if is_in_cache else hash_file(path)


def _digest(part: object) -> str:
    return hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()
