"""Hands OpenAI's messages to a Jinja template, in the shape that templates expect."""

import inspect
from collections.abc import Mapping
from itertools import groupby, takewhile
from typing import Any

from enfilade.runtime.chat.call_format import CallFormat, quoted
from enfilade.runtime.chat.conversation import Conversation
from enfilade.runtime.chat.efforts import fit_effort, switches_by_effort
from enfilade.runtime.chat.gemma import scans as gemma
from enfilade.runtime.chat.instructions import fold_late, merge_opening, text_of
from enfilade.runtime.chat.markers import GEMMA_CALL, MISTRAL_CALLS, MISTRAL_THINK
from enfilade.runtime.chat.messages import (
    INSTRUCTING,
    Argument,
    Call,
    read_content,
    read_message_call,
    read_objects,
    read_reasoning,
    read_text,
    without_thinking_parts,
)
from enfilade.runtime.chat.mistral import messages as mistral
from enfilade.runtime.chat.sequence import fit_sequence, result_as_text
from enfilade.runtime.chat.tools import Tools
from enfilade.runtime.chat.traits import Traits, as_parts
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import InvalidRequest

_ROLES = ("system", "developer", "user", "assistant", "tool")
_EXAMPLE = Call("", "function_name", (Argument("argument_name", "value", True),))


def choose_template(hf: Any, given: str | None, has_tools: bool) -> str:
    """The server's template, or else the tokenizer's. A tokenizer may have a second one, for requests with tools."""
    template = given or hf.chat_template
    if isinstance(template, Mapping):
        template = (has_tools and template.get("tool_use")) or template.get("default")
    if not template:
        raise InvalidRequest("the model has no chat template")
    return str(template)


def takes_tools(template: str) -> bool:
    return "tools" in template


def _check_roles(conversation: Conversation, template: str) -> None:
    """Refuse a role that neither OpenAI nor the template names: some templates would silently drop its message."""
    for place, message in read_objects("messages", conversation.messages):
        role = read_text(f"{place}.role", message.get("role"))
        in_template = role.isidentifier() and (f"'{role}'" in template or f'"{role}"' in template)
        if not in_template:
            Checks(InvalidRequest).choice(f"{place}.role", role, _ROLES)


def write_prompt(
    conversation: Conversation, hf: Any, template: str, traits: Traits, calls: type[CallFormat] | None = None
) -> str:
    """With `calls`, the template knows nothing of tools, and they are spelled out in that format."""
    messages = conversation.messages
    if not conversation.verbatim:
        messages = shape_messages(conversation, template, traits, calls)
    options = _options(conversation, hf)
    if conversation.tools.declared and not calls:
        options["tools"] = list(conversation.tools.declared)
    if conversation.reasoning_effort and not conversation.verbatim:
        options["reasoning_effort"] = fit_effort(conversation.reasoning_effort, template)
    if "enable_thinking" in options and switches_by_effort(template):
        options["reasoning_effort"] = _effort_as_switch(options, template)
    try:
        return hf.apply_chat_template(
            list(messages),
            chat_template=gemma.with_short_scans(template) if GEMMA_CALL in template else template,
            add_generation_prompt=conversation.opens_turn,
            continue_final_message=conversation.continue_final_message,
            tokenize=False,
            **options,
        )
    except Exception as error:
        raise InvalidRequest(f"the chat template refused the messages: {str(error)[:1000]}") from error


def _options(conversation: Conversation, hf: Any) -> dict[str, Any]:
    options = dict(conversation.template_kwargs)
    reserved = {*inspect.signature(hf.apply_chat_template).parameters, "messages", "conversations", "self"}
    if taken := sorted(options.keys() & reserved - {"documents"}):
        raise InvalidRequest(f"chat_template_kwargs cannot set {taken[0]}")
    thinking = conversation.wants_thinking()
    if thinking is not None:
        options["enable_thinking"] = thinking
    if conversation.reasoning_effort is not None:
        options["reasoning_effort"] = conversation.reasoning_effort
    return options


def _effort_as_switch(options: Mapping[str, Any], template: str) -> Any:
    if not options["enable_thinking"]:
        return "none"
    effort = options.get("reasoning_effort")
    return fit_effort("high", template) if effort in (None, "none") else effort


def shape_messages(
    conversation: Conversation, template: str, traits: Traits, calls: type[CallFormat] | None
) -> list[dict[str, Any]]:
    _check_roles(conversation, template)
    given = read_objects("messages", conversation.messages)
    if MISTRAL_THINK in template:
        given = ((place, mistral.with_example_as_text(place, message)) for place, message in given)
    messages = [_shape(place, message) for place, message in given]
    if MISTRAL_THINK in template and "reasoning_content" not in template:
        messages = list(map(mistral.with_reasoning_in_content, messages))
    if MISTRAL_CALLS in template:
        messages = list(map(mistral.with_short_ids, messages))
    messages = _place_instructions(_in_call_order(messages), template, traits.in_place)
    if calls:
        messages = _spell_out(messages, conversation.tools, calls)
    messages = fit_sequence(messages, traits)
    if GEMMA_CALL in template:
        messages = gemma.with_own_calls(messages)
    return as_parts(messages, template)


def _place_instructions(
    messages: list[dict[str, Any]], template: str, in_place: frozenset[str]
) -> list[dict[str, Any]]:
    knows_developer = "developer" in template
    if "system" not in in_place:
        messages = fold_late(merge_opening(messages))
    elif knows_developer and "developer" in in_place:
        return messages
    elif any(message["role"] == "developer" for message in takewhile(_instructs, messages)):
        messages = merge_opening(messages)
    # A template that names the role may still take it only at the start.
    start = 1 if knows_developer else 0
    return messages[:start] + [each | {"role": "system"} if _instructs(each) else each for each in messages[start:]]


def _instructs(message: Mapping[str, Any]) -> bool:
    return message["role"] in INSTRUCTING


def _in_call_order(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The APIs match results to calls by id, in any order. Most templates show no id, so the order must say it."""
    ordered: list[dict[str, Any]] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", ()) if are_results and ordered else ()
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        ordered += sorted(run, key=lambda result: places.get(str(result.get("tool_call_id")), len(calls)))
    return ordered


def _shape(place: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Drop null fields and an empty `tool_calls`, since templates test only whether a field is there. Keep the rest."""
    message = {name: value for name, value in without_thinking_parts(place, given).items() if value is not None}
    role = read_text(f"{place}.role", message.get("role"))
    content = message.get("content")
    if role in ("system", "developer", "user", "assistant") or _is_text(content):
        optional = content is None and role != "user"
        message["content"] = "" if optional else read_content(f"{place}.content", content, "\n")
    if reasoning := read_reasoning(place, message):
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if calls := list(read_objects(f"{place}.tool_calls", message.pop("tool_calls", None))):
        message["tool_calls"] = [_shape_call(at, call) for at, call in calls]
    return message


def _is_text(content: Any) -> bool:
    """A tool's result may also be data, which some templates write as JSON."""
    if isinstance(content, list | tuple):
        return all(isinstance(part, Mapping) and "type" in part for part in content)
    return content is None or isinstance(content, str)


def _shape_call(place: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Templates want the arguments as an object, and would quote its JSON a second time."""
    call = dict(given) if "function" in given else {"function": given}
    read = read_message_call(place, call)
    return call | {"type": "function", "function": {"name": read.name, "arguments": read.values()}}


def _spell_out(messages: list[dict[str, Any]], tools: Tools, calls: type[CallFormat]) -> list[dict[str, Any]]:
    """Tools become system text, calls the assistant's text, and each run of results one user turn."""
    plain: list[dict[str, Any]] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            plain.append({"role": "user", "content": "\n".join(map(result_as_text, run))})
            continue
        for message in run:
            text = text_of(message)
            if made := message.pop("tool_calls", None):
                markup = calls.write([read_message_call("a call", call) for call in made])
                message["content"] = f"{text}\n{markup}" if text else markup
            plain.append(message)
    if not tools.declared:
        return plain
    listed = "\n".join(quoted(tool["function"]) for tool in tools.declared)
    text = f"You can call these functions:\n{listed}\n\nTo call one, answer with only this:\n{calls.write([_EXAMPLE])}"
    if plain[0]["role"] != "system":
        return [{"role": "system", "content": text}, *plain]
    return [plain[0] | {"content": f"{plain[0]['content']}\n\n{text}"}, *plain[1:]]
