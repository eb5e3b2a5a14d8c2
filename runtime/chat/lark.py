"""Pieces of grammars in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from enfilade.runtime.errors import InvalidRequest
from enfilade.runtime.sampling.schema_rewrite import enforceable
from enfilade.runtime.sampling.structured import MAX_SIZE, StructuredOutputs

ANY_TEXT = "/(?s:.*)/"
_BOM = "\ufeff"
# The spacing with which templates write JSON. It is fixed, since a model that is free to add spaces may never stop.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_IN_REGEX = re.compile(r"\\?\n|\\.|/")
_JSON_LEXEMES = re.compile(r'("(?:[^"\\]|\\.)*")')
_ESCAPED = {"/": "\\/", "\n": "\\n", "\\\n": "\\n"}


def json_value(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({"x-guidance": _SPACING, **schema}, ensure_ascii=False, separators=(",", ":"))


@dataclass
class _Rules:
    names: dict[tuple[str, str], str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    count: int = 0
    size: int = 0


class Lark:
    """Collects the rules of one grammar. `tokens` are the markers that llguidance knows by id, and not by text."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._markers = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")
        self._rules = _Rules()

    def with_json_lexemes(self) -> "Lark":
        """A writer of the same grammar, whose `text` is cut around strings, as llguidance cuts JSON."""
        other = copy(self)
        other._tokens = {}
        other._markers = _JSON_LEXEMES
        return other

    def text(self, text: str) -> str:
        """The grammar of exactly `text`, with the markers in it named by id."""
        parts = filter(None, self._markers.split(text))
        return " ".join(f"<[{self._tokens[part]}]>" if part in self._tokens else literal(part) for part in parts)

    def text_without(self, banned: Sequence[str]) -> str:
        """A terminal for any text that holds none of `banned`."""
        if not banned:
            return ANY_TEXT
        return self.terminal(f"{ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(map(literal, banned))}) {ANY_TEXT})")

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """What the terminal `text` matches, up to and with the first `marker`."""
        if text == ANY_TEXT and marker in self._tokens:  # The parser would also stop at the marker spelt out.
            text = self.text_without([marker])
        head, *rest = self._markers.split(marker)
        free = self.rule(f"{text} {literal(head)}" if head else text, "" if rest else "[lazy]", terminal=True)
        return f"{free} {self.text(''.join(rest))}"

    def embed(self, wanted: StructuredOutputs) -> str:
        """The name of a rule for what a request asks for. It is empty for a grammar in GBNF."""
        if wanted.grammar:
            return "" if "::=" in wanted.grammar else self.rule(f"%lark {{\n{wanted.grammar.removeprefix(_BOM)}\n}}")
        if wanted.regex:
            return self.rule(f"/{_IN_REGEX.sub(lambda found: _ESCAPED.get(found[0], found[0]), wanted.regex)}/")
        if wanted.choice:
            return self.rule(" | ".join(map(literal, wanted.choice)), terminal=True)
        return self.rule(json_value(enforceable(json.loads(wanted.schema_text()))))

    def rule(self, body: str, options: str = "", *, terminal: bool = False) -> str:
        """The name of a rule for `body`. A `terminal` is matched as one regular expression."""
        return self._named("rule", options, self.terminal(body) if terminal else body)

    def terminal(self, body: str) -> str:
        return self._named("TEXT", "", body)

    def reserve(self, kind: str = "rule") -> str:
        """A name for a rule that may refer to itself. `define` it later."""
        self._rules.count += 1
        return f"{kind}_{self._rules.count}"

    def define(self, name: str, body: str) -> None:
        rules = self._rules
        rules.lines.append(f"{name}: {body}")
        rules.size += len(rules.lines[-1])
        if rules.size > MAX_SIZE:
            raise InvalidRequest(f"the answer cannot be constrained, because its grammar passes {MAX_SIZE} characters")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules.lines, ""])

    def _named(self, kind: str, options: str, body: str) -> str:
        names = self._rules.names
        key = (kind + options, body)
        if key not in names:
            names[key] = self.reserve(kind)
            self.define(names[key] + options, body)
        return names[key]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
