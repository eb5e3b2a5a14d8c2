"""Makes relative paths mean in a job what they meant where it was submitted, or stops the job."""

import contextlib
import json
import os
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from enfilade.parallel.errors import ConfigError

_FOLDER, _IDENTITY, _NEEDED_BY = "ENFILADE_JOB_FOLDER", "ENFILADE_JOB_FOLDER_ID", "ENFILADE_JOB_FOLDER_NEEDED_BY"
_TEXT_FLAGS = "--prompt", "--stop", "--served-model-name", "--api-key"
_NETWORK_SYSTEMS = "nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs", "fuse.", "virtiofs"


def folder_variables(arguments: Sequence[str], chosen: str | None, path_flags: Collection[str]) -> dict[str, str]:
    """What tells the job where to run: in the `chosen` folder of the head, or else in this very one.

    The values of `path_flags` are paths even if they do not exist yet.
    """
    if ("--input", "-") in _values(arguments):
        raise ConfigError("a job has no standard input; give --input a file")
    if chosen is not None:
        if not os.path.isabs(chosen):
            raise ConfigError(f"--cwd must be an absolute path on the head, not {chosen!r}")
        return {_FOLDER: chosen}
    variables = {_FOLDER: os.getcwd(), _IDENTITY: _identify(os.getcwd())}
    if path := next(_relative_paths(arguments, path_flags), None):
        variables[_NEEDED_BY] = path
    return variables


def enter_job_folder() -> None:
    """In a job from `launch submit`, move to its folder. Elsewhere, do nothing."""
    folder, identity, needed_by = (os.environ.pop(name, None) for name in (_FOLDER, _IDENTITY, _NEEDED_BY))
    if folder is None:
        return
    if os.path.isdir(folder) and identity in (None, _identify(folder)):
        os.chdir(folder)
    elif identity is None:
        raise ConfigError(f"--cwd {folder} is not a folder on the head")
    elif needed_by:
        raise ConfigError(
            f"{needed_by} is relative to {folder}, which the head does not share; "
            "give paths that are absolute on the head, or `launch submit --cwd` with a folder there"
        )


def _identify(folder: str) -> str:
    """An id that two machines agree on only if they share the folder. An inode alone would match on cloned disks."""
    import psutil

    mounts = [mount for mount in psutil.disk_partitions(all=True) if Path(folder).is_relative_to(mount.mountpoint)]
    status = os.stat(folder)
    # Of two mounts at one point, the later hides the earlier.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if innermost and innermost.fstype.startswith(_NETWORK_SYSTEMS):
        return f"network/{status.st_ino}"
    boot = Path("/proc/sys/kernel/random/boot_id")
    boot_id = boot.read_text().strip() if boot.exists() else ""
    return f"{boot_id}/{status.st_dev}/{status.st_ino}"


def _values(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each value after the command's name, with the word or flag before it."""
    for before, word in pairwise(arguments):
        if word.startswith("--"):
            before, _, word = word.partition("=")
        if word:
            yield before.replace("_", "-"), word


def _relative_paths(arguments: Sequence[str], path_flags: Collection[str]) -> Iterator[str]:
    for flag, value in _values(arguments):
        if value.startswith("{"):
            with contextlib.suppress(ValueError, KeyError, RecursionError):
                value = str(json.loads(value)["model"])
        if flag in _TEXT_FLAGS or value == "-" or os.path.isabs(value):
            continue
        if flag in path_flags or value.startswith(("./", "../")) or os.path.exists(value):
            yield value
