"""The assistant's turn in one conversation: its prompt, and how to constrain and to read what the model answers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from enfilade.runtime.chat.answer_grammar import AnswerGrammar
from enfilade.runtime.chat.call_format import CallFormat
from enfilade.runtime.chat.lark import Lark
from enfilade.runtime.chat.parser import ReplyParser, Syntax
from enfilade.runtime.errors import InvalidRequest
from enfilade.runtime.sampling.params import SamplingParams
from enfilade.runtime.sampling.structured import StructuredOutputs, read_structure


@dataclass(frozen=True)
class Turn:
    ids: list[int]
    """The prompt."""
    syntax: Syntax
    thinking: bool
    """Whether the answer starts inside the reasoning."""
    expects_reasoning: bool
    """Whether the model is likely to open the reasoning itself, so that a constraint must let it."""
    tokens: Mapping[str, int]
    """The markers that a grammar must name by id."""
    stop_ids: tuple[int, ...] = ()
    """The tokens with which the template ends a turn or its calls, if they are no EOS of the model."""
    content: str = ""
    """What the prompt already holds of the answer's content, under `continue_final_message`."""
    continues: bool = False
    """Whether the answer goes on from text in the prompt, so that a space at its start counts."""
    forbidden_calls: CallFormat | None = None
    """The format of the calls that the model must not write, although its prompt shows tools."""

    def parser(self) -> ReplyParser:
        """A new parser, for one answer."""
        return ReplyParser(self.thinking, syntax=self.syntax)

    def params(self, given: SamplingParams) -> SamplingParams:
        """`given` under this turn's `constraint` and stop ids, with the markers kept if its parser looks for any."""
        constraint = self.constraint(read_structure(given.structured_outputs))
        parses = bool(self.syntax.calls or self.syntax.may_think or self.thinking)
        turn_stop_ids = () if given.ignore_eos else self.stop_ids
        return replace(
            given,
            structured_outputs=constraint,
            stop_token_ids=(*(given.stop_token_ids or ()), *turn_stop_ids),
            keep_markers=given.keep_markers or parses,
            starts_text=not self.continues,
            thinking_token_budget=given.thinking_token_budget if self.thinking or self.syntax.may_think else None,
            starts_in_reasoning=self.thinking,
            reasoning_tags=self.syntax.tags,
            reply_parser=self.parser if parses else None,
        )

    def constraint(self, requested: StructuredOutputs | None) -> StructuredOutputs | None:
        """What to sample under: `requested`, and what the tools and `tool_choice` demand. The reasoning stays free."""
        calls = self.syntax.calls or self.forbidden_calls
        lark = Lark(self.tokens)
        if calls and calls.tools.forced:
            return self._after_reasoning(lark, AnswerGrammar(lark, calls, self.syntax).calls())
        if requested is None:
            checks_calls = calls and (calls.tools.enforced or calls.tools.forbidden)
            return self._free_text(lark, calls) if calls and checks_calls else None
        if self.content:
            return replace(requested, prefix=self.content)
        if requested.after is not None:
            return requested
        is_json = requested.json is not None or requested.json_object
        if calls and calls.tools.schemas and is_json and not requested.prefix:
            body = AnswerGrammar(lark, calls, self.syntax).calls_or(lark.embed(requested))
            return self._after_reasoning(lark, body)
        if not (self.thinking or self.expects_reasoning):
            return requested
        if self.thinking or not (body := lark.embed(requested)):
            return replace(requested, after=self.syntax.tags.end)
        return self._after_reasoning(lark, body)

    def _free_text(self, lark: Lark, calls: CallFormat) -> StructuredOutputs:
        answer = AnswerGrammar(lark, calls, self.syntax)
        body = answer.text_then_calls()
        if not (self.thinking or self.syntax.may_think):
            return as_constraint(lark, body)
        return self._after_reasoning(lark, body, answer.reasoning())

    def _after_reasoning(self, lark: Lark, body: str, reasoning: str = "") -> StructuredOutputs:
        """The reasoning is part of the grammar. With `after`, an answer could escape by never closing or opening it."""
        tags = self.syntax.tags
        starts = [lark.text(tags.lead)] if tags.lead and not (self.thinking or self.continues) else []
        if reasoning or self.thinking or self.expects_reasoning:
            reasoning = f"{reasoning or lark.until(tags.end)} {lark.text(tags.gap)}"
            if self.thinking:
                return as_constraint(lark, f"{reasoning} {body}")
            openings = " | ".join(map(lark.text, sorted({tags.opening, tags.lead + tags.opening})))
            starts.append(f"({openings}) {reasoning}")
        return as_constraint(lark, f"({' | '.join(starts)})? {body}" if starts else body)


def as_constraint(lark: Lark, start: str) -> StructuredOutputs:
    try:
        return StructuredOutputs(grammar=lark.grammar(start))
    except InvalidRequest as error:
        raise InvalidRequest(f"the answer cannot be constrained, because its {error}") from None
