"""Reads the YAML file of `--config`. It may hold an API key, so no error repeats a value."""

import json
import re
from typing import Any, NamedTuple, NoReturn

import yaml

from enfilade.launch.cli.yaml_file import EXPECTED_LINES, MAX_DEPTH, read_yaml
from enfilade.runtime.errors import ConfigError

_MAX_EXPANDED = 2**20
"""The most characters in a file once its aliases are written out. Each node counts for `_NODE_COST` more."""
_NODE_COST = 16
_KEY = re.compile(r"-{0,2}([a-zA-Z][\w.-]{0,99})", re.ASCII)
TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Setting(NamedTuple):
    where: str
    key: str
    values: list[str]
    """Each as a command line would have it. A mapping is one, in JSON."""


def read_config(path: str) -> list[Setting]:
    """The file's settings, without those that are left empty."""
    root = read_yaml(f"--config {path}", path)
    return [] if root is None or _is_null(root) else _Reader(path).settings(root)


def json_value(text: str) -> Any:
    """What `text` means in JSON, or else the text itself."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


class _Reader:
    def __init__(self, path: str) -> None:
        self._path, self._room = path, _MAX_EXPANDED

    def settings(self, root: yaml.Node) -> list[Setting]:
        if not isinstance(root, yaml.MappingNode):
            self._refuse(root, EXPECTED_LINES)
        settings = []
        for key, (key_node, node) in self._mapping(root).items():
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            if values := [self._word(item) for item in items if not _is_null(item)]:
                settings.append(Setting(self._where(key_node), key, values))
        return settings

    def _mapping(self, node: yaml.Node) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        found: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key_node, value in node.value:
            if not (isinstance(key_node, yaml.ScalarNode) and (match := _KEY.fullmatch(key_node.value))):
                self._refuse(key_node, EXPECTED_LINES)
            if match[1] in found:
                self._refuse(key_node, f"{match[1]} is given twice")
            self._spend(key_node)
            found[match[1]] = key_node, value
        return found

    def _word(self, node: yaml.Node) -> str:
        """A plain value stays as it was typed: YAML would make the key 0123 into 83."""
        value = self._json(node, 1)
        return node.value if isinstance(node, yaml.ScalarNode) else json.dumps(value)

    def _json(self, node: yaml.Node, depth: int) -> Any:
        self._spend(node)
        if depth > MAX_DEPTH:
            self._refuse(node, f"aliases nest it more than {MAX_DEPTH} deep")
        if not re.fullmatch(r"tag:yaml\.org,2002:(map|seq|str|int|float|bool|null|timestamp|value)", node.tag):
            self._refuse(node, "tags are not supported; put a value that starts with ! in quotes")
        if isinstance(node, yaml.MappingNode):
            return {key: self._json(value, depth + 1) for key, (_, value) in self._mapping(node).items()}
        if isinstance(node, yaml.SequenceNode):
            return [self._json(item, depth + 1) for item in node.value]
        if re.search("[\0\ud800-\udfff]", node.value):
            self._refuse(node, "a value cannot hold a NUL or half of a character")
        if getattr(node, "style", None):  # It was in quotes.
            return node.value
        if _is_null(node):
            return None
        return TRUTH.get(node.value.lower(), json_value(node.value))

    def _spend(self, node: yaml.Node) -> None:
        self._room -= _NODE_COST + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if self._room < 0:
            raise ConfigError(f"{self._path} is larger than {_MAX_EXPANDED >> 20} MiB with its aliases written out")

    def _where(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"

    def _refuse(self, node: yaml.Node, problem: str) -> NoReturn:
        raise ConfigError(f"{self._where(node)}: {problem}")
