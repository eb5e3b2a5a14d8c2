"""Reads a small YAML file as nodes, which know their lines. It may hold an API key, so no error repeats a value."""

import re

import yaml

from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError

MAX_DEPTH = 8
EXPECTED_LINES = "expected lines of `flag: value`, with a space after the colon"
_MAX_BYTES = 256 * 1024
# PyYAML's messages end with the text that it found, in quotes. A token's name or one punctuation mark is safe to show.
_QUOTED_TEXT = re.compile(r""" (['"])(?!<|\W\1).*""")


def read_yaml(name: str, path: str) -> yaml.Node | None:
    """None if the file is empty. PyYAML is given the bytes, and decodes UTF-8, or UTF-16 with a byte order mark."""
    data = Checks(ConfigError).file(name, path, _MAX_BYTES)
    try:
        if not _is_too_deep(data):
            return yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, error) from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise ConfigError(f"{path} is not UTF-8 text") from None
    raise ConfigError(f"{path} is nested more than {MAX_DEPTH} deep")


def _is_too_deep(data: bytes) -> bool:
    """Judged from the parser's events, since composing a deep file would overflow the stack."""
    depth = 0
    for event in yaml.parse(data, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            return True
    return False


def _syntax_error(path: str, error: yaml.MarkedYAMLError) -> ConfigError:
    mark, problem = error.problem_mark, error.problem or ""
    if error.context == "while scanning a simple key":
        mark, problem = error.context_mark, EXPECTED_LINES
    elif "'\\t'" in problem:
        problem = "use spaces, not tabs"
    where = f"{path}, line {mark.line + 1}" if mark else path
    return ConfigError(f"{where}: not valid YAML: {_QUOTED_TEXT.sub('', problem)}")
