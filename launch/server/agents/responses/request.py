"""A body of `/v1/responses`, and the chat fields that it means."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field, SkipValidation

from enfilade.launch.server.agents.fields import Part, parts_of
from enfilade.launch.server.agents.history import NO_MEDIA, History, join_texts
from enfilade.launch.server.agents.responses.tools import Origin, Toolbox
from enfilade.launch.server.openai.body import check
from enfilade.launch.server.openai.errors import Refusal
from enfilade.launch.server.openai.protocol import Body, Effort, Fields
from enfilade.runtime.chat.messages import read_text

_ROLES = ("user", "assistant", "system", "developer")
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
_MEDIA_PARTS = ("input_image", "input_file", "input_audio")
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_ITEMS = ("message", "reasoning", *_CALLS, *_RESULTS, "additional_tools", "agent_message")
_HOSTED_ITEMS = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call")
"""What OpenAI's own tools did in a session that began there. Like those tools, they are left out."""
_NEED_STORAGE = ("previous_response_id", "conversation", "prompt", "background")


class Reasoning(Fields):
    effort: Effort | None = None


class ResponsesBody(Body):
    input: SkipValidation[str | list[dict[str, Any]]]
    instructions: SkipValidation[str] = ""
    tools: SkipValidation[list[dict[str, Any]] | None] = None
    tool_choice: SkipValidation[str | dict[str, Any]] = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning | None = None
    text: SkipValidation[dict[str, Any] | None] = None
    max_output_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None


def refuse_stored_state(value: dict[str, Any]) -> None:
    for name in _NEED_STORAGE:
        if value.get(name):
            cause = f"{name} is not supported, because this server stores nothing; send the whole history as input"
            raise Refusal(cause, code="unsupported_parameter", param=name)


def chat_fields(body: ResponsesBody, toolbox: Toolbox) -> dict[str, Any]:
    """`toolbox` has the body's tools, and gains those that its items add."""
    history = History()
    history.add_text("system", read_text("instructions", body.instructions))
    if isinstance(body.input, str):
        history.add_text("user", read_text("input", body.input))
    elif isinstance(body.input, list):
        for item in parts_of("input", body.input):
            _add_item(item, history, toolbox)
    messages = history.messages()
    if not messages or not isinstance(body.input, str | list):
        check.refuse("input", "a string, or a list of items that holds a message", body.input)
    return toolbox.chat_fields(body.tool_choice) | {
        "messages": messages,
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": body.reasoning.effort if body.reasoning else None,
        "response_format": _response_format(body.text),
        "max_tokens": body.max_output_tokens,
    }


def _add_item(item: Part, history: History, toolbox: Toolbox) -> None:
    if item.get("type") in _HOSTED_ITEMS:
        return
    kind = item.choice("type", _ITEMS, "message")
    if kind == "message":
        history.add_text(item.choice("role", _ROLES), _text(item.content("content")))
    elif kind == "reasoning":
        history.add_reasoning(_text(item.content("content", "")) or _text(item.content("summary", "")))
    elif kind in _CALLS:
        arguments = item.text("arguments") if kind == "function_call" else {"input": item.text("input")}
        history.add_call(item.text("call_id"), Origin.of(item).flat_name, arguments)
    elif kind in _RESULTS:
        texts = (NO_MEDIA if part.get("type") in _MEDIA_PARTS else _text([part]) for part in item.content("output"))
        history.add_result(item.text("call_id", ""), join_texts(texts))
    elif kind == "agent_message":
        history.add_text("user", join_texts(map(_agent_text, item.content("content"))))
    else:
        for tool in item.children("tools"):
            toolbox.add(tool)


def _text(parts: Iterable[Part]) -> str:
    return join_texts(
        part.text("refusal" if part.choice("type", _TEXT_PARTS) == "refusal" else "text") for part in parts
    )


def _agent_text(part: Part) -> str:
    """Only OpenAI's own models encrypt a message between agents. With any other, that field holds plain text."""
    return part.text("encrypted_content") if part.get("type") == "encrypted_content" else _text([part])


def _response_format(text: Any) -> dict[str, Any] | None:
    if text is not None and not isinstance(text, dict):
        check.refuse("text", "an object", text)
    given = Part("text", text or {}).child("format")
    kind = given.choice("type", ("text", "json_object", "json_schema"), "text")
    if kind != "json_schema":
        return {"type": kind} if kind == "json_object" else None
    if given.mapping("schema") is None:
        raise Refusal("text.format.schema is missing", param="text")
    return {"type": kind, "json_schema": {key: value for key, value in given.fields.items() if key != "type"}}
