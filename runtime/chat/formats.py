"""Chooses a model's chat format from its architecture, its template and its tokens."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from enfilade.runtime.chat import markers, template
from enfilade.runtime.chat.call_format import CallFormat
from enfilade.runtime.chat.call_formats import TOOL_PARSERS, detect_call_format, format_to_ask_for
from enfilade.runtime.chat.control_tokens import Encode, reveal
from enfilade.runtime.chat.conversation import Conversation
from enfilade.runtime.chat.deepseek import request as deepseek
from enfilade.runtime.chat.deepseek.calls import DeepSeekCalls
from enfilade.runtime.chat.deepseek.markers import EOS as DEEPSEEK_EOS
from enfilade.runtime.chat.deepseek.texts import ARCHITECTURE, Texts
from enfilade.runtime.chat.guard import Guard
from enfilade.runtime.chat.harmony import detect as harmony
from enfilade.runtime.chat.harmony.prompt import write_prompt as write_harmony
from enfilade.runtime.chat.harmony.turn import HARMONY_TAGS, HarmonyTurn
from enfilade.runtime.chat.json_calls import PlainCalls
from enfilade.runtime.chat.messages import read_content, without_thinking_parts
from enfilade.runtime.chat.parser import ReplyParser, Syntax
from enfilade.runtime.chat.reasoning import DEEPSEEK_V4_TAGS, GEMMA_TAGS, THINK_TAGS, ReasoningTags, choose_tags
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.chat.token_limit import TokenLimit
from enfilade.runtime.chat.tools import Tools
from enfilade.runtime.chat.traits import Traits
from enfilade.runtime.chat.turn import Turn
from enfilade.runtime.config.engine import ModelInfo
from enfilade.runtime.errors import InvalidRequest


class _Renderer(NamedTuple):
    """How one conversation is written as a prompt."""

    source: str
    """The Jinja template. It is empty for DeepSeek-V4's format."""
    write: Callable[[Conversation], str]
    call_format: type[CallFormat] | None
    is_harmony: bool = False


class ChatFormat:
    """Turns conversations into `Turn`s for one tokenizer. Every chat prompt is made by `open`."""

    def __init__(self, hf: Any, folder: Path, model: ModelInfo | None) -> None:
        self._hf = hf
        self._added = added = hf.added_tokens_decoder
        self.texts = Texts(model.folder, folder) if model and model.architecture == ARCHITECTURE else None
        """DeepSeek-V4's fixed texts, or None for any other model."""
        self.markers = {each.content: token for token, each in added.items() if each.content in markers.ANSWER_TOKENS}
        """The id of each marker that is a token of its own."""
        # A grammar must name special tokens by id, and llguidance takes any added token in angle brackets for one.
        self._grammar_tokens = {
            text: token for text, token in self.markers.items() if added[token].special or text.startswith("<")
        }
        self.reasoning_tags = choose_tags(None, str(hf.chat_template), self.markers) or THINK_TAGS
        """The model's own, for a prompt that no `Turn` describes."""
        self._harmony_tokens = harmony.token_ids(added)
        if self._harmony_tokens:
            self.markers |= self._harmony_tokens
            self.reasoning_tags = HARMONY_TAGS
        self._eos_ids = {*(model.eos_token_ids if model else ()), hf.eos_token_id}
        self._guard = lru_cache(8)(partial(Guard, hf))
        self._traits = lru_cache(8)(partial(Traits.of, hf))

    def open(
        self, conversation: Conversation, settings: ChatSettings, encode: Encode, limit: TokenLimit | None
    ) -> Turn:
        if settings.default_template_kwargs:
            conversation = conversation.with_defaults(settings.default_template_kwargs)
        renderer = self._renderer(conversation, settings)
        guard = self._guard(renderer.source)
        prompt = _write_guarded(renderer, conversation, guard)
        if renderer.is_harmony:
            ids = guard.tokens.encode(prompt, encode, limit)
            return HarmonyTurn.after(prompt, ids, conversation, self._harmony_tokens, self._end_texts(stop_ids=()))
        calls = _calls_in_answer(renderer, conversation)
        forbidden_calls = None
        if conversation.tools.forbidden:
            forbidden_calls, calls = calls, None

        parser = settings.reasoning_parser or ("deepseek_v4" if self.texts else None)
        found_tags = choose_tags(parser, renderer.source, self.markers)
        can_reason, tags = found_tags is not None, found_tags or THINK_TAGS
        answer_start = _start_of_answer(prompt, conversation, tags)
        in_reasoning = can_reason and answer_start.rfind(tags.start) > answer_start.rfind(tags.end)
        follows_reasoning = can_reason and answer_start == tags.end
        reopens = follows_reasoning and tags is GEMMA_TAGS  # It may repeat the empty thought that its prompt ends with.
        may_think = can_reason and (not answer_start or reopens) and tags is not DEEPSEEK_V4_TAGS
        if tags.invitation:
            is_asked_to_think = bool(conversation.wants_thinking() or re.search(tags.invitation, prompt))
        else:
            thinks_by_default = bool(parser) or "enable_thinking" in renderer.source
            is_asked_to_think = thinks_by_default and conversation.wants_thinking() is not False

        stop_ids = self._stop_ids(guard)
        ends = self._end_texts(stop_ids) if calls or can_reason else ()
        return Turn(
            ids=guard.tokens.encode(prompt, encode, limit),
            syntax=Syntax(
                calls,
                may_think,
                tags,
                ends=ends,
                follows_reasoning=follows_reasoning,
                expects_json=conversation.wants_json,
            ),
            thinking=in_reasoning or (may_think and parser == "deepseek_r1"),
            expects_reasoning=may_think and is_asked_to_think,
            tokens=self._grammar_tokens,
            stop_ids=stop_ids,
            continues=conversation.continue_final_message,
            forbidden_calls=forbidden_calls,
            content="" if in_reasoning else _content_of(answer_start, found_tags),
        )

    def parser_without_prompt(self, thinking: bool) -> ReplyParser:
        """Only DeepSeek-V4 has one. With a template, the prompt decides what markup the answer may hold."""
        if not self.texts:
            raise InvalidRequest("only DeepSeek-V4's answers can be parsed without their prompt; use open_chat")
        return ReplyParser(thinking, syntax=Syntax(DeepSeekCalls(), ends=self._end_texts(stop_ids=())))

    def _renderer(self, conversation: Conversation, settings: ChatSettings) -> _Renderer:
        call_format = TOOL_PARSERS.get(settings.tool_parser or "")
        if self.texts and not settings.template:
            return _Renderer("", partial(deepseek.write_prompt, texts=self.texts), call_format or DeepSeekCalls)

        has_tools = bool(conversation.tools.declared)
        source = template.choose_template(self._hf, settings.template, has_tools)
        traits = self._traits(source)
        if harmony.is_harmony(source, bool(self._harmony_tokens), settings):
            write = partial(write_harmony, hf=self._hf, source=source, traits=traits)
            return _Renderer(source, write, None, is_harmony=True)
        write = partial(template.write_prompt, hf=self._hf, template=source, traits=traits)
        call_format = call_format or (DeepSeekCalls if self.texts else detect_call_format(source, self.markers))
        if call_format:
            call_format = call_format.version_for(source, self.markers)
        if template.takes_tools(source) or ("tool_calls" in source and not has_tools):
            return _Renderer(source, write, call_format)
        if has_tools and conversation.verbatim:
            raise InvalidRequest("the model's chat template has no place for tools")
        # The template knows no tools, so they are spelled out in the text of the messages.
        call_format = call_format or format_to_ask_for(source)
        return _Renderer(source, partial(write, calls=call_format), call_format)

    def _stop_ids(self, guard: Guard) -> tuple[int, ...]:
        return tuple(token for token in guard.turn_ends if token not in self._eos_ids)

    def _end_texts(self, stop_ids: tuple[int, ...]) -> tuple[str, ...]:
        """The texts of the tokens that can end an answer."""
        end_ids = {*self._eos_ids, *stop_ids} & self._added.keys()
        texts = tuple(self._added[token].content for token in sorted(end_ids))
        return (*texts, DEEPSEEK_EOS) if self.texts else texts


def _calls_in_answer(renderer: _Renderer, conversation: Conversation) -> CallFormat | None:
    """The format in which the answer's tool calls are forced and parsed, or None if it can make none."""
    tools = conversation.tools
    call_format = renderer.call_format
    if tools.forced and not (call_format and call_format.can_force(tools)):
        call_format = PlainCalls
    elif tools.enforced and not (call_format and call_format.can_force(tools)):
        raise _cannot_be_strict(tools, call_format)
    # DeepSeek-V4's format also takes tools inside a message.
    tools_in_messages = not renderer.source and any(message.get("tools") for message in conversation.messages)
    if call_format and (tools.declared or tools_in_messages):
        return call_format(tools)
    return None


def _cannot_be_strict(tools: Tools, call_format: type[CallFormat] | None) -> InvalidRequest:
    if call_format is None:
        return InvalidRequest("strict tools need the model's format of calls; name it with --tool-call-parser")
    for name, schema in tools.schemas.items():
        if name in tools.strict and not call_format.can_force(Tools(schemas={name: {}}, forced=True)):
            return InvalidRequest(f"the tool {name[:200]} cannot be strict: this model's calls cannot hold its name")
        if name in tools.strict and not call_format.can_force(Tools(schemas={name: schema}, forced=True)):
            return InvalidRequest(
                f"the tool {name[:200]} cannot be strict: this model writes each argument in a tag, so its parameters "
                f"must be a list of properties with plain names and few definitions. They have {', '.join(schema)}"
            )
    return InvalidRequest("the strict tools' definitions are too large to enforce")


def _write_guarded(renderer: _Renderer, conversation: Conversation, guard: Guard) -> str:
    """The prompt, with placeholders in the control tokens that untrusted text spells."""
    hidden = _hidden(conversation, guard)
    try:
        return renderer.write(hidden)
    except InvalidRequest:
        renderer.write(conversation)  # It fails alike, with an error that quotes the user's text and no placeholder.
        raise


def _hidden(conversation: Conversation, guard: Guard) -> Conversation:
    """Hide control tokens in the messages, and in the tools, documents and response format, which are untrusted too."""
    hide = guard.tokens.hide
    variables = dict(conversation.template_kwargs)
    if "documents" in variables:
        variables["documents"] = hide(variables["documents"])
    return replace(
        conversation,
        messages=guard.messages(conversation.messages),
        tools=replace(conversation.tools, declared=tuple(hide(conversation.tools.declared))),
        response_format=hide(conversation.response_format),
        template_kwargs=variables,
    )


def _start_of_answer(prompt: str, conversation: Conversation, tags: ReasoningTags) -> str:
    """What the prompt already holds of the answer. A tag in an earlier message does not count."""
    if conversation.continue_final_message:
        last = without_thinking_parts("the last message", conversation.messages[-1])
        said = read_content("the last message's content", last.get("content") or "", "\n")
        if said.strip():
            as_rendered = (said, said.rstrip(), said.lstrip(), said.strip())  # A template may trim it.
            return next(filter(reveal(prompt).endswith, as_rendered), said)
    return next(filter(prompt.rstrip().endswith, (tags.opening.rstrip(), tags.start, tags.end)), "")


def _content_of(answer_start: str, tags: ReasoningTags | None) -> str:
    """The start of an answer without its reasoning."""
    if tags is None or tags.end not in answer_start:
        return answer_start
    return answer_start.rpartition(tags.end)[2].lstrip("\n")
