"""What `launch cluster up` leaves on disk, so that later commands find the cluster and its token."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from enfilade.parallel.errors import ConfigError

STATE_VARIABLE = "ENFILADE_STATE_DIR"
CLUSTER, NODE = "cluster", "node"
_VERSION = 1


def state_folder() -> Path:
    if folder := os.environ.get(STATE_VARIABLE):
        return Path(folder).absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")).absolute() / "enfilade"


def write_private(path: Path, text: str) -> None:
    """Replace a file in one step, with one that only its owner can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
    draft.replace(path)


def write_record(folder: Path, kind: str, fields: dict[str, Any]) -> None:
    record = {"format": f"enfilade-{kind}", "version": _VERSION} | fields
    write_private(folder / f"{kind}.json", json.dumps(record, indent=2) + "\n")


def read_record(folder: Path, kind: str) -> dict[str, Any] | None:
    path = folder / f"{kind}.json"
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except ValueError:
        record = None
    if not isinstance(record, dict) or record.get("format") != f"enfilade-{kind}":
        raise ConfigError(f"{path} is not a {kind} record; remove it")
    if record.get("version") != _VERSION:
        raise ConfigError(f"{path} has version {record.get('version')}, and this Enfilade reads version {_VERSION}")
    if not {"id", "address", "jobs_url"} <= record.keys():
        raise ConfigError(f"{path} is incomplete; remove it")
    return record


def process_identity(pid: int) -> str | None:
    """A text that no other process has, even one that reuses the id or runs elsewhere. None if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None
    return None if fields[0] in "ZX" else f"{boot}/{pid}/{fields[19]}"


def is_running(node: dict[str, Any]) -> bool:
    """Whether the keeper that a node record names is alive on this machine."""
    return process_identity(node["pid"]) == node["process"]


def known_clusters() -> Iterator[tuple[dict[str, Any], Path]]:
    """Records with their token files: of the cluster that was started from here, then of any with a node here."""
    state = state_folder()
    if (record := read_record(state, CLUSTER)) and record["address"]:
        yield record, state / "token"
    for path in sorted(state.glob(f"nodes/*/{NODE}.json")):
        if (node := read_record(path.parent, NODE)) and is_running(node):
            yield node, path.parent / "token"
