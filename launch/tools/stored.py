"""Opens a JSON file that one of the tools has written, which names its format and version."""

from pathlib import Path
from typing import Any

from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.folder import read_json


def read_stored(path: Path, format_name: str, newest: int, *, noun: str, not_ours: str) -> dict[str, Any]:
    """Errors call the file a `noun`. If it has another format, they say that it is not `not_ours`."""
    if path.exists() and not path.is_file():
        raise ConfigError(f"cannot read {path}: it is not a regular file")
    content = read_json(path)
    if content.get("format") != format_name:
        raise ConfigError(f"{path} is not {not_ours}")
    if (version := Checks(ConfigError).integer(f"the version of {path}", content.get("version"), 1)) > newest:
        raise ConfigError(f"{path} is a version {version} {noun}, and this release reads up to version {newest}")
    return content
