"""The assistant's turn in Harmony."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from enfilade.runtime.chat.control_tokens import reveal
from enfilade.runtime.chat.conversation import Conversation
from enfilade.runtime.chat.harmony import markers
from enfilade.runtime.chat.harmony.grammar import HarmonyGrammar
from enfilade.runtime.chat.harmony.header import Header, read_header
from enfilade.runtime.chat.harmony.parser import HarmonyParser
from enfilade.runtime.chat.lark import Lark
from enfilade.runtime.chat.parser import Syntax
from enfilade.runtime.chat.reasoning import ReasoningTags
from enfilade.runtime.chat.tools import Tools
from enfilade.runtime.chat.turn import Turn, as_constraint
from enfilade.runtime.sampling.structured import StructuredOutputs

HARMONY_TAGS = ReasoningTags(markers.ANALYSIS, markers.NEXT_MESSAGE, padded=False)
"""For thinking budgets. Once one is spent, the model still chooses between a call and its answer."""


@dataclass(frozen=True)
class HarmonyTurn(Turn):
    tools: Tools = field(default_factory=Tools)
    open_message: Header | None = None
    """The message whose text the answer goes on with, if the prompt ends inside one."""
    opens_header: bool = True
    """Whether the prompt has the `<|start|>assistant` of the answer's first message."""

    @classmethod
    def after(
        cls, prompt: str, ids: list[int], conversation: Conversation, tokens: Mapping[str, int], ends: tuple[str, ...]
    ) -> "HarmonyTurn":
        """The turn that follows `prompt`, in which users' control tokens are still hidden. `ends` are EOS texts."""
        _, _, last_message = prompt.rpartition(markers.START)
        header, has_text, text = last_message.partition(markers.MESSAGE)
        is_closed = text.rstrip().endswith(markers.ENDS)
        open_message = read_header(header, ()) if has_text and not is_closed else None
        thinking = open_message == Header("reasoning")
        syntax = Syntax(
            may_think=True, tags=HARMONY_TAGS, ends=(*markers.ENDS, *ends), expects_json=conversation.wants_json
        )
        return cls(
            ids=ids,
            syntax=syntax,
            thinking=thinking,
            expects_reasoning=not open_message,
            tokens=tokens,
            stop_ids=tuple(tokens[marker] for marker in markers.STOPS),
            content=reveal(text) if open_message and not thinking else "",
            continues=conversation.continue_final_message,
            tools=conversation.tools,
            open_message=open_message,
            opens_header=not is_closed,
        )

    def parser(self) -> HarmonyParser:
        return HarmonyParser(self.syntax, self.tools, self.open_message)

    def constraint(self, requested: StructuredOutputs | None) -> StructuredOutputs | None:
        tools = self.tools
        lark = Lark(self.tokens)
        answer = HarmonyGrammar(lark, tools)
        if tools.forced:
            return as_constraint(lark, f"{self._lead(lark, answer)} {answer.call()}")
        is_in_content = self.open_message is not None and not self.thinking
        if requested is None:
            if not (tools.enforced or (tools.forbidden and tools.declared)):
                return None
            if is_in_content:
                return as_constraint(lark, answer.text())
            body = answer.final(answer.text())
            if tools.schemas:
                body = f"{answer.preamble()} ({body} | {answer.call()})"
            return as_constraint(lark, f"{self._lead(lark, answer)} {body}")

        if is_in_content:
            return replace(requested, prefix=self.content) if self.content else requested
        if requested.after is not None:
            return requested
        body = answer.final(answer.form(requested))
        if tools.schemas and (requested.json is not None or requested.json_object):
            body = f"({body} | {answer.call()})"
        return as_constraint(lark, f"{self._lead(lark, answer)} {body}")

    def _lead(self, lark: Lark, answer: HarmonyGrammar) -> str:
        """The grammar of all that comes before the header of the call or the final message."""
        if self.open_message:
            return answer.rest_of_message()
        start = "" if self.opens_header else lark.text(markers.ASSISTANT)
        return f"{start} {answer.reasoning()}"
