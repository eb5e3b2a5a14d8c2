"""Chooses a model's chat format from its architecture, its template and its tokens."""

from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from enfilade.runtime.chat import deepseek, markers, template
from enfilade.runtime.chat.call_format import CallFormat
from enfilade.runtime.chat.calls import DeepSeekCalls, QwenXmlCalls
from enfilade.runtime.chat.control_tokens import Encode, reveal
from enfilade.runtime.chat.conversation import Conversation
from enfilade.runtime.chat.guard import Guard, write_hidden
from enfilade.runtime.chat.json_calls import HermesCalls, LlamaCalls, PlainCalls
from enfilade.runtime.chat.messages import read_content
from enfilade.runtime.chat.parser import Syntax
from enfilade.runtime.chat.settings import TOOL_PARSERS, ChatSettings
from enfilade.runtime.chat.texts import ARCHITECTURE, Texts
from enfilade.runtime.chat.token_limit import TokenLimit
from enfilade.runtime.chat.turn import Turn
from enfilade.runtime.config.engine import ModelInfo


class ChatFormat:
    def __init__(self, hf: Any, folder: Path, model: ModelInfo | None) -> None:
        self._hf, self._added = hf, hf.added_tokens_decoder
        added = self._added
        is_deepseek = model is not None and model.architecture == ARCHITECTURE
        self.texts = Texts(model.folder, folder) if model and is_deepseek else None
        """Only DeepSeek-V4 has them."""
        self.markers = {token.content: at for at, token in added.items() if token.content in markers.ANSWER_TOKENS}
        # llguidance takes an added token in angle brackets for a special one.
        self._by_id = {text: at for text, at in self.markers.items() if added[at].special or text.startswith("<")}
        self._eos_ids = {*(model.eos_token_ids if model else ()), hf.eos_token_id}
        self._is_deepseek = is_deepseek
        self.guard = lru_cache(8)(partial(Guard, hf))
        """By a template's text, which is empty for DeepSeek-V4's format."""

    def open(
        self, conversation: Conversation, settings: ChatSettings, encode: Encode, limit: TokenLimit | None
    ) -> Turn:
        tools, named = conversation.tools, TOOL_PARSERS.get(settings.tool_parser or "")
        is_built_in = self.texts and not settings.template
        source = "" if is_built_in else template.choose_template(self._hf, settings.template, bool(tools.declared))
        guard = self.guard(source)
        kind: type[CallFormat] | None
        if self.texts and is_built_in:
            kind = named or DeepSeekCalls
            write = partial(deepseek.write_prompt, texts=self.texts)
        else:
            template.check_roles(conversation, source)
            kind = named or self._detect(source)
            knows_tools = template.takes_tools(source) or ("tool_calls" in source and not tools.declared)
            kind = kind if knows_tools else kind or PlainCalls
            write = partial(template.write_prompt, hf=self._hf, template=source, calls=None if knows_tools else kind)
        prompt = write_hidden(write, _hidden(conversation, guard), conversation)
        if tools.forced and not (kind and kind.can_force(tools)):
            kind = PlainCalls
        has_tools = tools.declared or (not source and any(each.get("tools") for each in conversation.messages))
        calls = kind(tools) if kind and has_tools else None

        parser = settings.reasoning_parser or ("deepseek_v4" if self.texts else None)
        reasons = bool(parser) or markers.THINK_END in source or markers.THINK_END in self.markers
        said = _start_of_answer(prompt, conversation)
        is_open = reasons and said.rfind(markers.THINK) > said.rfind(markers.THINK_END)
        may_think = reasons and not said and parser != "deepseek_v4"
        stop_ids = () if guard.end_of_turn is None or guard.end_of_turn in self._eos_ids else (guard.end_of_turn,)
        ends = self._end_texts(stop_ids) if calls or reasons else ()
        syntax = Syntax(calls, may_think, padded=parser != "deepseek_v4", ends=ends)
        thinking = is_open or (may_think and parser == "deepseek_r1")
        expected = (
            may_think and (bool(parser) or "enable_thinking" in source) and conversation.wants_thinking() is not False
        )
        ids, content = guard.tokens.encode(prompt, encode, limit), "" if is_open else _content_of(said, reasons)
        return Turn(ids, syntax, thinking, expected, self._by_id, stop_ids, content)

    def _end_texts(self, stop_ids: tuple[int, ...]) -> tuple[str, ...]:
        added = self._added
        texts = tuple(added[at].content for at in sorted({*self._eos_ids, *stop_ids} & added.keys()))
        return (*texts, markers.EOS) if self._is_deepseek else texts

    def _detect(self, source: str) -> type[CallFormat] | None:
        if self.texts:
            return DeepSeekCalls
        if markers.TOOL_CALL in source:
            return QwenXmlCalls if QwenXmlCalls.value[0] in source else HermesCalls
        if template.takes_tools(source) and (markers.PYTHON_TAG in self.markers or "ipython" in source):
            return LlamaCalls
        return None


def _hidden(conversation: Conversation, guard: Guard) -> Conversation:
    """Tools' descriptions and documents are other people's text too."""
    hide, variables = guard.tokens.hide, dict(conversation.template_kwargs)
    if "documents" in variables:
        variables["documents"] = hide(variables["documents"])
    return replace(
        conversation,
        messages=guard.messages(conversation.messages),
        tools=replace(conversation.tools, declared=tuple(hide(conversation.tools.declared))),
        response_format=hide(conversation.response_format),
        template_kwargs=variables,
    )


def _start_of_answer(prompt: str, conversation: Conversation) -> str:
    """What the prompt already holds of the answer. A tag in an earlier message does not count."""
    if conversation.continue_final_message:
        said = read_content("the last message's content", conversation.messages[-1].get("content") or "", "\n")
        if said.strip():
            as_rendered = (said, said.rstrip(), said.lstrip(), said.strip())  # A template may trim it.
            return next(filter(reveal(prompt).endswith, as_rendered), said)
    return next(filter(prompt.rstrip().endswith, (markers.THINK, markers.THINK_END)), "")


def _content_of(said: str, reasons: bool) -> str:
    _, ended, after_reasoning = said.rpartition(markers.THINK_END)
    return after_reasoning.lstrip("\n") if reasons and ended else said
