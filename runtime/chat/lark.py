"""Pieces of grammars in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping
from typing import Any

from enfilade.runtime.sampling.structured import StructuredOutputs

ANY_TEXT = "/(?s:.*)/"
_BOM = "\ufeff"
# As the templates write JSON. A model that is free to add spaces may never stop.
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
        self._rules: dict[tuple[str, str], str] = {}

    def text(self, text: str) -> str:
        parts = filter(None, self._markers.split(text))
        return " ".join(f"<[{self._tokens[part]}]>" if part in self._tokens else _literal(part) for part in parts)

    def until(self, marker: str) -> str:
        """Any text, up to and with the first `marker`."""
        head, *rest = self._markers.split(marker)
        free = self.rule(f"{ANY_TEXT} {_literal(head)}" if head else ANY_TEXT, "" if rest else "[lazy]", terminal=True)
        return f"{free} {self.text(''.join(rest))}"

    def embed(self, wanted: StructuredOutputs) -> str:
        """The name of a rule for what a request asks for. It is empty for a grammar in GBNF."""
        if wanted.grammar:
            return "" if "::=" in wanted.grammar else self.rule(f"%lark {{\n{wanted.grammar.removeprefix(_BOM)}\n}}")
        if wanted.regex:
            return self.rule(f"/{_IN_REGEX.sub(lambda found: _ESCAPED.get(found[0], found[0]), wanted.regex)}/")
        if wanted.choice:
            return self.rule(" | ".join(map(_literal, wanted.choice)), terminal=True)
        return self.rule(json_value(json.loads(wanted.schema_text())))

    def rule(self, body: str, options: str = "", *, terminal: bool = False) -> str:
        """The name of a rule for `body`. A `terminal` is matched as one regular expression."""
        if terminal:
            body = self._rules.setdefault(("", body), f"TEXT_{len(self._rules)}")
        return self._rules.setdefault((options, body), f"rule_{len(self._rules)}")

    def grammar(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (options, body), name in self._rules.items())
        return "\n".join([f"start: {start}", *rules, ""])


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
