"""Writes a Harmony prompt with the checkpoint's own template."""

import re
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from enfilade.runtime.chat import template
from enfilade.runtime.chat.call_format import quoted
from enfilade.runtime.chat.conversation import Conversation
from enfilade.runtime.chat.harmony.history import arrange
from enfilade.runtime.chat.harmony.markers import END, START
from enfilade.runtime.chat.instructions import Shaped
from enfilade.runtime.chat.messages import read_text
from enfilade.runtime.chat.tools import Tools
from enfilade.runtime.chat.traits import Traits
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import InvalidRequest

_EFFORTS = {
    "none": "low",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}
_CALLS_PER_PART = 32
_DATE = re.compile(r"(?<=\nCurrent date: )[-\d]+")
_check = Checks(InvalidRequest)


def write_prompt(conversation: Conversation, hf: Any, source: str, traits: Traits) -> str:
    """`source` is the Jinja template."""

    def render(part: Conversation) -> str:
        return template.write_prompt(part, hf, source, traits)

    if conversation.tools.declared and not template.takes_tools(source):
        raise InvalidRequest("the model's chat template has no place for tools")
    if conversation.verbatim:
        return render(conversation)
    messages = arrange(template.shape_messages(conversation, source, traits, calls=None))
    if conversation.continue_final_message and (messages[-1]["role"] == "tool" or "tool_calls" in messages[-1]):
        raise InvalidRequest("in gpt-oss's format, continue_final_message cannot continue a call or its result")
    variables = {name: value for name, value in conversation.template_kwargs.items() if value is not None}
    adapted = replace(
        conversation,
        messages=messages,
        tools=Tools(tuple(map(_printable_tool, conversation.tools.declared))),
        reasoning_effort=_effort(conversation),
        template_kwargs=variables,
        verbatim=True,
    )
    prompt = _render_in_parts(adapted, _parts(messages), render)
    return _with_date(prompt, variables.get("date_string"))


def _effort(conversation: Conversation) -> str | None:
    """gpt-oss always reasons, so a request for no thinking gets the least."""
    effort = conversation.reasoning_effort
    if effort is None and conversation.wants_thinking() is False:
        return "low"
    if effort is None:
        effort = conversation.template_kwargs.get("reasoning_effort")
    return None if effort is None else _EFFORTS[_check.choice("reasoning_effort", effort, _EFFORTS)]


def _with_date(prompt: str, given: Any) -> str:
    """The template reads the date from the clock. `date_string`, which Llama's templates take, replaces that."""
    if given is None:
        return prompt
    date = read_text("chat_template_kwargs.date_string", given)
    return _DATE.sub(lambda _: date, prompt, count=1)


def _printable_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """The template fails on a function with no description, and on a choice whose default is not a string."""
    function = {**tool["function"], "description": tool["function"].get("description") or ""}
    parameters = function.get("parameters") or {}
    if isinstance(parameters.get("properties"), Mapping):
        properties = {name: _printable_default(schema) for name, schema in parameters["properties"].items()}
        function["parameters"] = {**parameters, "properties": properties}
    return {**tool, "function": function}


def _printable_default(schema: Any) -> Any:
    is_choice = isinstance(schema, Mapping) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return {**schema, "default": quoted(schema["default"])}
    return schema


def _parts(messages: list[Shaped]) -> list[list[Shaped]]:
    """Cut a long conversation before calls, so that each result stays with its own."""
    parts: list[list[Shaped]] = [[]]
    calls = 0
    for message in messages:
        if "tool_calls" in message:
            calls += 1
            if calls % _CALLS_PER_PART == 0:
                parts.append([])
        parts[-1].append(message)
    return parts


def _render_in_parts(whole: Conversation, parts: list[list[Shaped]], render: Callable[[Conversation], str]) -> str:
    """The same text as `render(whole)`, in linear time.

    At each call the template scans all later messages for a final answer, to decide whether to drop the call's
    reasoning. That takes a second for some hundred calls, and minutes for some thousand.
    """
    seam = {"role": "user", "content": uuid.uuid4().hex}  # It marks where a part's own text starts and ends.
    later_answer: list[Shaped] = []
    texts = []
    for index in reversed(range(len(parts))):
        is_first, is_last = index == 0, index == len(parts) - 1
        part = replace(whole, messages=parts[index])
        if not is_first:
            part = replace(part, messages=[seam, *part.messages], tools=Tools())
        if not is_last:
            part = replace(part, messages=[*part.messages, seam, *later_answer], continue_final_message=False)
        text = render(part)
        if not is_first:
            text = text.partition(seam["content"] + END)[2]
        if not is_last:
            text = text.partition(seam["content"])[0].rpartition(START)[0]
        texts.append(text)
        if any(each["role"] == "assistant" and "tool_calls" not in each for each in parts[index]):
            later_answer = [{"role": "assistant", "content": ""}]
    return "".join(reversed(texts))
