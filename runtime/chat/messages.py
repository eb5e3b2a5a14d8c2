"""Checks OpenAI-style messages and tools. An error names the place, as in `messages[2].tool_calls[0].function.name`."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import InvalidRequest

MAX_DEPTH = 64
"""Of arrays and objects in a tool, in a response format, or in the value of one argument."""
INSTRUCTING = ("system", "developer")
_THINKING_PARTS = ("thinking", "redacted_thinking")
_ROLES = ("system", "developer", "user", "assistant", "tool", "latest_reminder")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_ONLY_FOR = {
    "tools": ("system", "developer"),
    "response_format": ("system", "developer"),
    "tool_calls": ("assistant",),
    "task": (),
    "content_blocks": (),
}
_check = Checks(InvalidRequest)


@dataclass(frozen=True)
class Argument:
    name: str
    text: str
    is_string: bool
    """Otherwise `text` is JSON."""


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: tuple[Argument, ...]

    def values(self) -> dict[str, Any]:
        return {each.name: each.text if each.is_string else json.loads(each.text) for each in self.arguments}


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""
    """The call that a tool message answers."""
    tools: tuple[str, ...] = ()
    """Each function as a line of JSON."""
    response_format: str = ""
    """As JSON."""
    unfinished: bool = False


def read_messages(messages: Any) -> list[Message]:
    read = [_message(place, message) for place, message in read_objects("messages", messages)]
    if not read:
        raise InvalidRequest("messages must hold at least one message")
    return read


def read_tools(place: str, tools: Any) -> tuple[str, ...]:
    return tuple(to_json(f"{at}.function", read_function(at, tool)) for at, tool in read_objects(place, tools))


def read_response_format(place: str, value: Any) -> str:
    if value is not None and not isinstance(value, Mapping):
        _check.refuse(place, "an object", value)
    return to_json(place, dict(value)) if value else ""


def to_json(place: str, value: Any) -> str:
    if _deeper_than(value, MAX_DEPTH):
        raise _too_deep(place)
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"{place} cannot be written as JSON: {error}") from None
    return read_text(place, text)


def _message(place: str, message: Mapping[str, Any]) -> Message:
    given = {name: value for name, value in without_thinking_parts(place, message).items() if value is not None}
    role = _check.choice(f"{place}.role", given.get("role"), _ROLES)
    for name, roles in _ONLY_FOR.items():
        if given.get(name) and role not in roles:
            cause = f"is only for {' and '.join(roles)} messages" if roles else "is not supported"
            raise InvalidRequest(f"{place}.{name} {cause}")
    content = read_content(
        f"{place}.content", given.get("content", "" if role in ("system", "assistant", "tool") else None)
    )
    if role == "developer" and not content:
        raise InvalidRequest(f"{place}.content must not be empty in a developer message")
    return Message(
        role,
        content,
        reasoning=read_reasoning(place, given),
        calls=tuple(
            read_message_call(at, call) for at, call in read_objects(f"{place}.tool_calls", given.get("tool_calls"))
        ),
        call_id=read_text(f"{place}.tool_call_id", given.get("tool_call_id", "")),
        tools=read_tools(f"{place}.tools", given.get("tools")),
        response_format=read_response_format(f"{place}.response_format", given.get("response_format")),
        unfinished=_check.switch(f"{place}.wo_eos", given.get("wo_eos", False)),
    )


def without_thinking_parts(place: str, message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Make the `thinking` parts of an assistant's content its reasoning, unless it has that in a field as well."""
    content = message.get("content")
    if message.get("role") != "assistant" or not isinstance(content, list | tuple):
        return message
    parts = list(read_objects(f"{place}.content", content))
    thoughts = [
        read_text(f"{at}.thinking", part.get("thinking")) for at, part in parts if part.get("type") == "thinking"
    ]
    others = [part for _, part in parts if part.get("type") not in _THINKING_PARTS]
    reasoning = read_reasoning(place, message) or "\n".join(thoughts)
    return {**message, "content": others} | ({"reasoning_content": reasoning} if reasoning else {})


def read_reasoning(place: str, message: Mapping[str, Any]) -> str:
    name = "reasoning" if message.get("reasoning_content") in (None, "") else "reasoning_content"
    return "" if message.get(name) is None else read_text(f"{place}.{name}", message[name])


def read_content(place: str, content: Any, joint: str = "\n\n") -> str:
    if isinstance(content, str):
        return read_text(place, content)
    if not isinstance(content, list | tuple):
        _check.refuse(place, "a string or a list of text parts", content)
    texts = []
    for at, part in read_objects(place, content):
        kind = part.get("type")
        if kind not in _TEXT_PARTS:
            _check.refuse(f"{at}.type", "'text'", kind)
        name = "refusal" if kind == "refusal" else "text"
        texts.append(read_text(f"{at}.{name}", part.get(name)))
    return joint.join(texts)


def read_message_call(place: str, call: Mapping[str, Any]) -> Call:
    function = read_function(place, call)
    call_id = read_text(f"{place}.id", call.get("id") or function.get("id") or "")
    return Call(call_id, function["name"], _arguments(f"{place}.function.arguments", function.get("arguments")))


def _arguments(place: str, given: Any) -> tuple[Argument, ...]:
    arguments = given
    if isinstance(given, str):
        try:
            arguments = json.loads(given.strip() or "null")
        except RecursionError:
            raise _too_deep(place) from None
        except ValueError:
            arguments = {"arguments": given}  # The format's way to show a call that was not JSON.
    if arguments is None:
        return ()
    if not isinstance(arguments, Mapping):
        _check.refuse(place, "a JSON object", given)
    return tuple(_argument(place, name, value) for name, value in arguments.items())


def _argument(place: str, name: Any, value: Any) -> Argument:
    name = read_text(f"each key of {place}", name)
    is_string = isinstance(value, str)
    return Argument(name, read_text(place, value) if is_string else to_json(place, value), is_string)


def read_function(place: str, holder: Mapping[str, Any]) -> dict[str, Any]:
    """The function of a tool or of a call."""
    if holder.get("type") not in (None, "function"):
        _check.refuse(f"{place}.type", "'function'", holder["type"])
    function = holder.get("function")
    if not isinstance(function, Mapping):
        _check.refuse(f"{place}.function", "an object", function)
    if not read_text(f"{place}.function.name", function.get("name")):
        raise InvalidRequest(f"{place}.function.name must not be empty")
    return dict(function)


def read_objects(place: str, items: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The objects of a list, each with its place. None is an empty list."""
    if items is not None and not isinstance(items, list | tuple):
        _check.refuse(place, "a list of objects", items)
    for index, item in enumerate(items or ()):
        if not isinstance(item, Mapping):
            _check.refuse(f"{place}[{index}]", "an object", item)
        yield f"{place}[{index}]", item


def read_text(place: str, value: Any) -> str:
    if not isinstance(value, str):
        _check.refuse(place, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{place} is not valid Unicode: it holds {value[error.start]!r}") from None
    return value


def _deeper_than(value: Any, levels: int) -> bool:
    if not isinstance(value, (dict, list, tuple)):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_deeper_than(child, levels - 1) for child in children if type(child) is not str)


def _too_deep(place: str) -> InvalidRequest:
    return InvalidRequest(f"{place} is nested more than {MAX_DEPTH} levels deep")
