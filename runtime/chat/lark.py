"""Pieces of grammars in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping
from typing import Any

from enfilade.runtime.errors import InvalidRequest
from enfilade.runtime.sampling.structured import MAX_SIZE, StructuredOutputs

ANY_TEXT = "/(?s:.*)/"
_BOM = "\ufeff"
# The spacing with which templates write JSON. It is fixed, since a model that is free to add spaces may never stop.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_IN_REGEX = re.compile(r"\\?\n|\\.|/")
_ESCAPED = {"/": "\\/", "\n": "\\n", "\\\n": "\\n"}


def json_value(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({"x-guidance": _SPACING, **schema}, ensure_ascii=False, separators=(",", ":"))


class Lark:
    """Collects the rules of one grammar. `tokens` are the markers that llguidance knows by id, and not by text."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._markers = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._count = self._size = 0

    def text(self, text: str) -> str:
        """The grammar of exactly `text`, with the markers in it named by id."""
        parts = filter(None, self._markers.split(text))
        return " ".join(f"<[{self._tokens[part]}]>" if part in self._tokens else literal(part) for part in parts)

    def until(self, marker: str) -> str:
        """Any text, up to and with the first `marker`."""
        head, *rest = self._markers.split(marker)
        free = self.rule(f"{ANY_TEXT} {literal(head)}" if head else ANY_TEXT, "" if rest else "[lazy]", terminal=True)
        return f"{free} {self.text(''.join(rest))}"

    def embed(self, wanted: StructuredOutputs) -> str:
        """The name of a rule for what a request asks for. It is empty for a grammar in GBNF."""
        if wanted.grammar:
            return "" if "::=" in wanted.grammar else self.rule(f"%lark {{\n{wanted.grammar.removeprefix(_BOM)}\n}}")
        if wanted.regex:
            return self.rule(f"/{_IN_REGEX.sub(lambda found: _ESCAPED.get(found[0], found[0]), wanted.regex)}/")
        if wanted.choice:
            return self.rule(" | ".join(map(literal, wanted.choice)), terminal=True)
        return self.rule(json_value(json.loads(wanted.schema_text())))

    def rule(self, body: str, options: str = "", *, terminal: bool = False) -> str:
        """The name of a rule for `body`. A `terminal` is matched as one regular expression."""
        if terminal:
            body = self._named("TEXT", "", body)
        return self._named("rule", options, body)

    def reserve(self, kind: str = "rule") -> str:
        """A name for a rule that may refer to itself. `define` it later."""
        self._count += 1
        return f"{kind}_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._size += len(self._lines[-1])
        if self._size > MAX_SIZE:
            raise InvalidRequest(f"the answer cannot be constrained, because its grammar passes {MAX_SIZE} characters")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines, ""])

    def _named(self, kind: str, options: str, body: str) -> str:
        key = (kind + options, body)
        if key not in self._names:
            self._names[key] = self.reserve(kind)
            self.define(self._names[key] + options, body)
        return self._names[key]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
