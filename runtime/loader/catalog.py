"""Where each tensor of a checkpoint is, by the name that its model reads.

The driver lists the checkpoint once. Ranks go by that list, and never by what the folder holds later.
"""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.folder import (
    INDEX,
    MISTRAL_CONFIG,
    PICKLED_FILE,
    SINGLE_FILE,
    refuse_mistral_format,
    shadowed_shards,
    weight_files,
    weight_map,
)
from enfilade.runtime.loader.hub_file import HubFile
from enfilade.runtime.loader.pickled import PickledFile
from enfilade.runtime.loader.stacked_experts import ExpertView, is_stack, unstack

_WRAPPERS = re.compile(r"^(module\.)+|\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
"""What DDP, torch.compile, activation checkpointing and FSDP add to names."""
_NOT_WEIGHTS = re.compile(r"(^|\.)(rotary_emb\.\w*(inv_freq|cos_cached|sin_cached)|_extra_state)$")
"""RoPE's tables follow from the config, and Transformer Engine's state is for training."""
_log = logging.getLogger("enfilade")


class Stamp(NamedTuple):
    """It changes whenever a file is written or replaced, also by a program that puts the old date back."""

    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        try:
            status = path.stat()
        except OSError as error:
            raise _unreadable(path, error) from None
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


ON_THE_HUB = Stamp(-1, 0, 0)
"""The stamp of a file that this machine has not downloaded. The commit stands for its content."""


class Location(NamedTuple):
    file: str
    """Relative to the checkpoint's folder."""
    stored_name: str
    view: ExpertView | None = None
    """Set if the stored tensor is a stack of experts."""


@dataclass(frozen=True)
class Catalog:
    tensors: dict[str, Location]
    stamps: dict[str, Stamp]
    """Of each file, from before it was first read."""


def read_catalog(
    folder: Path,
    rename: Callable[[str], str] = str,
    pickled: bool = False,
    extra: Sequence[Path] = (),
    on_the_hub: Mapping[str, HubFile] = {},
) -> Catalog:
    """`rename` gives the name under which the model reads a tensor, from any under which it may be stored.

    The `extra` files are read beside those that transformers would read. Those `on_the_hub` are not in the folder.
    """
    # An adapter's weights are not fetched from the hub, and its config only if it has some.
    if (folder / "adapter_config.json").exists() and (
        any(folder.glob("adapter_model.*")) or "snapshots" in folder.parts
    ):
        raise ConfigError(
            f"{folder} holds an adapter, and none can be applied; merge it into the weights, "
            "or if that has been done, remove adapter_config.json"
        )
    if not (paths := weight_files(folder, pickled) or [folder / file for file in on_the_hub]):
        if (folder / MISTRAL_CONFIG).exists():
            refuse_mistral_format(folder, SINGLE_FILE)
        unsupported = ", and GGUF is not supported" if any(folder.glob("*.gguf")) else ""
        wanted = f".safetensors file or {PICKLED_FILE}" if pickled else ".safetensors file"
        raise ConfigError(f"{folder} has no {wanted}{unsupported}; load_format dummy runs without weights")
    _check_for_two_saves(folder)
    files = [str(path.relative_to(folder)) for path in (*paths, *extra)]
    stamps = {file: ON_THE_HUB if file in on_the_hub else Stamp.of(folder / file) for file in files}
    opened = {file: on_the_hub.get(file) or open_weights(folder / file) for file in files}
    names = {file: set(content.keys()) for file, content in opened.items()}
    indexed = {name: str(Path(file)) for name, file in weight_map(folder).items()}

    def add(locations: dict[str, Location], name: str, location: Location) -> None:
        first = locations.setdefault(name, location)
        if first is not location:
            raise ConfigError(
                f"{folder} holds one tensor twice: {first.stored_name} in {first.file}, "
                f"and {location.stored_name} in {location.file}"
            )

    tensors: dict[str, Location] = {}
    stacks: dict[str, Location] = {}
    for file in stamps:
        for stored_name in sorted(names[file]):
            own_file = indexed.get(stored_name, file)
            is_stale_copy = own_file != file and stored_name in names.get(own_file, ())
            if is_stale_copy or _NOT_WEIGHTS.search(stored_name):
                continue
            name = _WRAPPERS.sub("", stored_name)
            if is_stack(name):
                add(stacks, name, Location(file, stored_name))
            else:
                add(tensors, rename(name), Location(file, stored_name))
    shapes = {name: tuple(opened[at.file].get_slice(at.stored_name).get_shape()) for name, at in stacks.items()}
    for stack, name, view in unstack(shapes):
        add(tensors, rename(name), stacks[stack]._replace(view=view))
    return Catalog(tensors, stamps)


def open_weights(path: Path) -> Any:
    return PickledFile(path) if path.name == PICKLED_FILE else open_safetensors(path)


def open_safetensors(path: Path) -> Any:
    """Map a file, and read only its header."""
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise _unreadable(path, error) from None


def _check_for_two_saves(folder: Path) -> None:
    """Saving in shards leaves an earlier save's one file behind, and transformers then reads that."""
    single, shards = folder / SINGLE_FILE, shadowed_shards(folder)
    if not shards or _look_alike(single, shards):
        return
    problem = (
        f"{folder} holds two different checkpoints: {SINGLE_FILE}, and the files that {INDEX} lists; "
        "remove whichever is out of date"
    )
    if all(shard.stat().st_mtime > single.stat().st_mtime for shard in shards):
        raise ConfigError(problem)
    _log.warning("%s. As in transformers, %s is served", problem, SINGLE_FILE)


def _look_alike(single: Path, shards: list[Path]) -> bool:
    """By the first row of each tensor, in the narrower of its two types."""
    whole = open_safetensors(single)
    parts = {name: file for file in map(open_safetensors, shards) for name in file.keys()}  # noqa: SIM118
    if parts.keys() != set(whole.keys()):
        return False
    for name, part in parts.items():
        if whole.get_slice(name).get_shape():
            narrow, wide = sorted((file.get_slice(name)[:1] for file in (whole, part)), key=Tensor.element_size)
            if not narrow.view(torch.uint8).equal(wide.to(narrow.dtype).view(torch.uint8)):
                return False
    return True


def _unreadable(path: Path, error: Exception) -> ConfigError:
    return ConfigError(f"cannot read {path}: {error if path.exists() else 'it is missing'}")
