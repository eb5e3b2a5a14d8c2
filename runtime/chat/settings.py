"""A server's choices of chat template and parsers. The parsers' names are vLLM's."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from enfilade.runtime.chat.call_formats import TOOL_PARSERS
from enfilade.runtime.chat.conversation import RESERVED_VARIABLES, THINKING_SWITCHES
from enfilade.runtime.chat.harmony import markers as harmony
from enfilade.runtime.chat.reasoning import REASONING_PARSERS
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError

MAX_TEMPLATE_BYTES = 2**20
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end|)generation\b")
_check = Checks(ConfigError)


@dataclass(frozen=True)
class ChatSettings:
    """A field that is None is chosen to suit the model."""

    template: str | None = None
    """A Jinja template, or the path of a file with one. Once checked, it is the template's text."""
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    default_template_kwargs: Mapping[str, Any] | None = field(default=None, hash=False)
    """Template variables for every request. A request's own take precedence."""

    def __post_init__(self) -> None:
        if self.tool_parser is not None:
            _check.choice("--tool-call-parser", self.tool_parser, (*TOOL_PARSERS, harmony.TOOL_PARSER))
        if self.reasoning_parser is not None:
            _check.choice("--reasoning-parser", self.reasoning_parser, (*REASONING_PARSERS, harmony.REASONING_PARSER))
        if self.template is not None:
            object.__setattr__(self, "template", _read_template(self.template))
        if self.default_template_kwargs is not None:
            _check_template_kwargs(self.default_template_kwargs)


def _check_template_kwargs(given: Any) -> None:
    flag = "--default-chat-template-kwargs"
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        _check.refuse(flag, "a JSON object", given)
    for name in (*THINKING_SWITCHES, "drop_thinking"):
        if given.get(name) is not None:
            _check.switch(f"{name} in {flag}", given[name])
    if taken := sorted(given.keys() & RESERVED_VARIABLES):
        raise ConfigError(f"{flag} cannot set {taken[0]}")


def _read_template(given: str) -> str:
    if not isinstance(given, str | Path):
        _check.refuse("--chat-template", "a Jinja template or the path of one", given)
    text = str(given)
    name = "--chat-template"
    if not _is_template(text) or os.path.isfile(text):
        name += f" {text[:200]}"
        content = _check.file(name, os.path.expanduser(text), MAX_TEMPLATE_BYTES)
        try:
            text = content.decode(json.detect_encoding(content))
        except UnicodeError as error:
            raise ConfigError(f"cannot read {name}: {error}") from None
    if not _is_template(text):
        raise ConfigError(f"{name} holds no Jinja template")
    _check_syntax(name, text)
    return text


def _is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def _check_syntax(name: str, text: str) -> None:
    import jinja2

    try:
        # Jinja does not know transformers' `generation` block, so it is checked as a `with`, which has the same syntax.
        plain = _GENERATION.sub(r"\1\2with", text)
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"{name} is not valid Jinja, at line {error.lineno}: {error.message}") from None
    except RecursionError:
        raise ConfigError(f"{name} is nested too deeply") from None
