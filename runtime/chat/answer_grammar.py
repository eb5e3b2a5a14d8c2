"""The grammar of an answer in which tool calls are forced, checked or forbidden."""

import re

from enfilade.runtime.chat.call_format import CallFormat, quoted
from enfilade.runtime.chat.deepseek.markers import DSML
from enfilade.runtime.chat.lark import ANY_TEXT, Lark, literal
from enfilade.runtime.chat.parser import Syntax

_ANY_ARGUMENTS = {"type": "object"}


class AnswerGrammar:
    """Each method returns the body of a rule. `calls` is the model's format, with the request's tools."""

    def __init__(self, lark: Lark, calls: CallFormat, syntax: Syntax) -> None:
        self._lark = lark
        self._calls = calls
        self._syntax = syntax
        self._opener = calls.first_marker()

    def calls(self) -> str:
        """Calls and nothing else."""
        return self._calls.block_rule(self._lark, self._call(self._lark))

    def calls_or(self, json_rule: str) -> str:
        # A bare call starts as any JSON object does, and the lexer cannot go back. So both need the same lexemes.
        lark = self._lark.with_json_lexemes() if self._calls.bare == "first" else self._lark
        return self._lark.rule(f"{self._calls.block_rule(lark, self._call(lark))} | {json_rule}")

    def text_then_calls(self) -> str:
        """Any text that the parser takes for no call. Calls may follow, if the request allows any."""
        lark = self._lark
        text = self._text()
        if not self._calls.tools.schemas:
            return f"{lark.rule(text)}?"
        if self._calls.bare != "first":
            calls = self._calls.block_rule(lark, self._call(lark), lark.until(self._opener, text))
        elif self._opener:
            calls = f"({lark.until(self._opener, text)})? {self.calls()}"
        else:
            calls = self.calls()
        return f"{lark.rule(f'{text} | {calls}')}?"

    def reasoning(self) -> str:
        """Reasoning through its closing tag. It holds no call, since the parser would take one from a cut answer."""
        return self._lark.until(self._syntax.tags.end, self._lark.text_without(self._markup()))

    def _call(self, lark: Lark) -> str:
        tools = self._calls.tools
        rules = [
            lark.rule(self._calls.rule(lark, name, schema if name in tools.enforced else _ANY_ARGUMENTS))
            for name, schema in tools.schemas.items()
        ]
        return lark.rule(" | ".join(rules))

    def _markup(self) -> list[str]:
        """The texts that start a call anywhere in an answer."""
        if DSML in self._opener:
            return [f"<{DSML}"]  # All of DeepSeek-V4's tags, misspelt ones too.
        starts = [self._opener] if self._opener else []
        if self._calls.bare == "anywhere" and self._calls.block[0]:
            starts.append(self._calls.call[0])
        return starts

    def _text(self) -> str:
        text = self._lark.text_without(self._markup())
        if self._calls.bare != "first":
            return text
        tools = self._calls.tools
        names = [tool["function"]["name"] for tool in tools.declared]
        any_name = " | ".join(literal(quoted(name)) for name in names)
        call = rf'/{self._calls.gap}\{{/ {ANY_TEXT} /"name"\s*:\s*/ ({any_name})'
        starts = [call, *(f"{ANY_TEXT} {literal(opener)} {call}" for opener, _ in self._calls.misspelt_blocks)]
        if self._syntax.may_think:
            starts.append(rf"/\s*{re.escape(self._syntax.tags.start)}/")
        return self._lark.terminal(f"{text} & ~(({' | '.join(starts)}) {ANY_TEXT})")
