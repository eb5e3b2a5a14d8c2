"""The grammar of a Harmony answer: free reasoning, then a call or a final message.

The token that stops the answer is no part of it. The masks allow any stop id once the grammar is complete.
"""

from enfilade.runtime.chat.harmony import markers
from enfilade.runtime.chat.lark import Lark, json_value, literal
from enfilade.runtime.chat.tools import Tools
from enfilade.runtime.errors import InvalidRequest
from enfilade.runtime.sampling.structured import StructuredOutputs

_ANY_ARGUMENTS = {"type": "object"}
_MAX_GBNF_SIZE = 2**13
"""It is translated in the server's process, in a time that is quadratic at worst."""


class HarmonyGrammar:
    """Each method returns the body of a rule, which starts where `<|start|>assistant` ends."""

    def __init__(self, lark: Lark, tools: Tools) -> None:
        self._lark = lark
        self._tools = tools

    def text(self) -> str:
        """Any text that spells no marker. The parser would take one for the token."""
        return f"{self._lark.rule(self._lark.text_without(markers.TOKENS))}?"

    def rest_of_message(self) -> str:
        return f"{self.text()} {self._lark.text(markers.NEXT_MESSAGE)}"

    def reasoning(self) -> str:
        return f"({self._lark.text(markers.ANALYSIS)} {self.rest_of_message()})?"

    def preamble(self) -> str:
        return f"({self._lark.text(markers.COMMENTARY)} {self.rest_of_message()})?"

    def final(self, content: str) -> str:
        return f"{self._lark.text(markers.CHANNEL)} {self._end_of_header(literal('final'))} {content}"

    def form(self, requested: StructuredOutputs) -> str:
        """What a request asks for. A final message has several headers, so no one `after` marker could start it."""
        rule = self._lark.embed(requested)
        return rule or self._lark.embed(StructuredOutputs(grammar=_as_lark(requested.grammar or "")))

    def call(self) -> str:
        """One call, since `<|call|>` ends the answer. Its recipient may stand before or after its channel."""
        lark, tools = self._lark, self._tools
        channel_marker = lark.text(markers.CHANNEL)
        channel = lark.terminal('"commentary" | "analysis"')
        after_recipient = lark.rule(f"{channel_marker} {self._end_of_header(channel)}")
        calls = []
        for name, schema in tools.schemas.items():
            recipient = lark.terminal(literal(f" to=functions.{name}"))
            after_channel = self._end_of_header(f"{channel} {recipient}")
            arguments = lark.rule(json_value(schema if name in tools.enforced else _ANY_ARGUMENTS))
            calls.append(lark.rule(f"({recipient} {after_recipient} | {channel_marker} {after_channel}) {arguments}"))
        return lark.rule(" | ".join(calls))

    def _end_of_header(self, words: str) -> str:
        """`words`, a content type if the model wants one, and `<|message|>`.

        The text between two markers is one terminal, because the lexer cannot go back.
        """
        lark = self._lark
        text = lark.terminal(f'{words} (" " | " json")?')
        return f"{text} ({lark.text(markers.CONSTRAIN + 'json')})? {lark.text(markers.MESSAGE)}"


def _as_lark(gbnf: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    if len(gbnf) > _MAX_GBNF_SIZE:
        raise InvalidRequest(f"for gpt-oss, a GBNF grammar may have {_MAX_GBNF_SIZE} characters; write it in Lark")
    try:
        translated = any_to_lark(gbnf.removeprefix("\ufeff"))
    except Exception as error:
        raise InvalidRequest(f"the grammar is not valid GBNF: {str(error)[:200]}") from None
    return translated.replace("::=", "::\\u003d")  # In a literal. `Lark.embed` would take it for GBNF again.
