"""A body of `/v1/messages`, and the chat fields that it means."""

from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from enfilade.launch.server.agents.fields import Part, content_of, parts_of
from enfilade.launch.server.agents.history import NO_MEDIA, History, chat_tool, join_texts
from enfilade.launch.server.openai.body import check
from enfilade.launch.server.openai.errors import Refusal
from enfilade.launch.server.openai.protocol import Body, Effort, Fields

_BILLING_HEADER = "x-anthropic-billing-header"
_REMINDER = "<system-reminder>"
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_TEXTS = ("text", "document", "search_result", "tool_reference")
_TEXT_SOURCES = ("text", "content")
_BLOCKS = {
    "system": (*_TEXTS, *_TOOL_CHANGES),
    "user": (*_TEXTS, "tool_result", *_TOOL_CHANGES),
    "assistant": ("text", "thinking", "tool_use"),
}
_LEFT_OUT = ("redacted_thinking", "server_tool_use", "web_search_tool_result", "web_fetch_tool_result")
"""What only Anthropic's servers can read or run, in a session that began there."""
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: SkipValidation[dict[str, Any]] = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class CountBody(Body):
    """`/v1/messages/count_tokens`: all that the prompt depends on."""

    messages: SkipValidation[list[dict[str, Any]]]
    system: SkipValidation[str | list[dict[str, Any]]] = ""
    tools: SkipValidation[list[dict[str, Any]] | None] = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    """The earlier name of `output_config.format`."""


class MessagesBody(CountBody):
    """`/v1/messages`."""

    max_tokens: int
    stop_sequences: SkipValidation[list[str] | None] = None


def chat_fields(body: CountBody) -> dict[str, Any]:
    transcript = _Transcript(body)
    messages = transcript.history.messages()
    if not body.messages or not messages:
        check.refuse("messages", "a list of one or more messages", body.messages)
    config = body.output_config or OutputConfig()
    tools = transcript.tools() or None
    fields: dict[str, Any] = {"messages": messages, "tools": tools, "reasoning_effort": config.effort}
    last = messages[-1]
    if last["role"] == "assistant" and "tool_calls" not in last:  # It is the start of the answer.
        if last["content"]:
            fields["continue_final_message"] = True
        else:
            messages.pop()
    if form := config.format or body.output_format:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": form.json_schema}}
    return fields | _tool_choice(body.tool_choice) | _thinking(body.thinking)


def _tool_choice(choice: ToolChoice | None) -> dict[str, Any]:
    if choice is None:
        return {}
    if choice.type == "tool" and not choice.name:
        raise Refusal("tool_choice.name is missing", param="tool_choice")
    chosen = _CHOICES.get(choice.type) or {"type": "function", "function": {"name": choice.name}}
    return {"tool_choice": chosen, "parallel_tool_calls": not choice.disable_parallel_tool_use}


def _thinking(thinking: Thinking | None) -> dict[str, Any]:
    if thinking is None:
        return {}
    if thinking.type == "enabled":
        return {"thinking": True, "thinking_token_budget": thinking.budget_tokens}
    return {"thinking": thinking.type == "adaptive"}


class _Transcript:
    """A body's messages, and its tools as the messages leave them."""

    def __init__(self, body: CountBody) -> None:
        self.history = History()
        self._tools: dict[str, dict[str, Any]] = {}
        self._removed: set[str] = set()
        for tool in parts_of("tools", body.tools):
            self._declare(tool)
        self.history.add_text("system", join_texts(map(_system_text, content_of("system", body.system))))
        for message in parts_of("messages", body.messages):
            self._add_message(message)

    def tools(self) -> list[dict[str, Any]]:
        return [tool for name, tool in self._tools.items() if name not in self._removed]

    def _declare(self, tool: Part) -> None:
        """Anthropic's own tools have another type, and no schema to show the model. They are left out."""
        if tool.text("type", "custom") == "custom":
            schema = tool.mapping("input_schema")
            self._tools[tool.name()] = chat_tool(
                tool.name(), tool.text("description", ""), schema, tool.switch("strict")
            )

    def _add_message(self, message: Part) -> None:
        role = message.choice("role", _BLOCKS)
        blocks = []
        for block in message.content("content"):
            if block.get("type") in _LEFT_OUT:
                continue
            if block.choice("type", _BLOCKS[role]) in _TOOL_CHANGES:
                self._change_tools(block)
            else:
                blocks.append(block)
        if role == "system":
            self.history.add_text("system", join_texts(map(_system_text, blocks)))
        elif role == "assistant":
            self._add_answer(blocks)
        elif blocks or not message.get("content"):  # A message that only changes tools is no turn.
            self._add_user(blocks)

    def _change_tools(self, block: Part) -> None:
        tool = block.child("tool")
        if tool.choice("type", ("tool_reference", "tool_definition")) == "tool_definition":
            tool = tool.child("definition")
            self._declare(tool)
        if block.get("type") == "tool_removal":
            self._removed.add(tool.name())
        else:
            self._removed.discard(tool.name())

    def _add_user(self, blocks: list[Part]) -> None:
        results = [block for block in blocks if block.get("type") == "tool_result"]
        texts = [_text(block) for block in blocks if block.get("type") != "tool_result"]
        # A new user turn makes some templates drop all earlier reasoning, which empties the prefix cache. So the
        # reminders that Claude Code sends beside results join the last result.
        only_reminders = bool(results) and all(text.lstrip().startswith(_REMINDER) for text in texts)
        for result in results:
            reminders = texts if only_reminders and result is results[-1] else []
            self.history.add_result(result.text("tool_use_id"), join_texts([_result_text(result), *reminders]))
        if not only_reminders:
            self.history.add_text("user", join_texts(texts))

    def _add_answer(self, blocks: list[Part]) -> None:
        for block in blocks:
            if block.get("type") == "thinking":
                self.history.add_reasoning(block.text("thinking"))
            elif block.get("type") == "tool_use":
                self.history.add_call(block.text("id"), block.name(), block.mapping("input") or {})
            else:
                self.history.add_text("assistant", block.text("text"))


def _text(block: Part) -> str:
    kind = block.choice("type", _TEXTS)
    if kind == "tool_reference":  # Every tool is shown from the start, deferred or not, so the prefix stays the same.
        return f"The tool {block.name('tool_name')} is available."
    if kind == "document":
        source = block.child("source")
        text = source.text("data") if source.choice("type", _TEXT_SOURCES) == "text" else _passages(source)
        return join_texts([block.text("title", ""), block.text("context", ""), text])
    if kind == "search_result":
        return join_texts([block.text("title", ""), block.text("source", ""), _passages(block)])
    return block.text("text")


def _passages(holder: Part) -> str:
    return join_texts(NO_MEDIA if _is_media(block) else block.text("text") for block in holder.content("content"))


def _system_text(block: Part) -> str:
    """Claude Code's billing line may differ in each request, and would make every prompt miss the cache."""
    text = _text(block)
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING_HEADER) else text


def _result_text(result: Part) -> str:
    text = join_texts(NO_MEDIA if _is_media(block) else _text(block) for block in result.content("content", ""))
    return f"Error: {text}" if result.switch("is_error") else text


def _is_media(block: Part) -> bool:
    kind = block.get("type")
    return kind == "image" or (kind == "document" and block.child("source").get("type") not in _TEXT_SOURCES)
