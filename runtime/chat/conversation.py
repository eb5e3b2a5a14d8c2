"""A checked request for the assistant's turn, before any model's format is applied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from enfilade.runtime.chat.messages import read_objects, read_text
from enfilade.runtime.chat.tools import Tools
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import InvalidRequest

THINKING_SWITCHES = ("enable_thinking", "thinking")
RESERVED_VARIABLES = frozenset(
    ["messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message", "tokenize"]
)
"""What the request itself decides, so that no template variable may have its name."""
_check = Checks(InvalidRequest)


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Mapping[str, Any]]
    tools: Tools = field(default_factory=Tools)
    thinking: bool | None = None
    reasoning_effort: str | None = None
    response_format: Mapping[str, Any] | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    verbatim: bool = False
    """Whether messages, roles and the effort reach the model's format as given, with no translation from OpenAI's."""

    def __post_init__(self) -> None:
        if not list(read_objects("messages", self.messages)):
            raise InvalidRequest("messages must hold at least one message")
        if not isinstance(self.template_kwargs, Mapping):
            _check.refuse("chat_template_kwargs", "an object", self.template_kwargs)
        if self.thinking is not None:
            _check.switch("thinking", self.thinking)
        if self.reasoning_effort is not None:
            read_text("reasoning_effort", self.reasoning_effort)
        _check.switch("add_generation_prompt", self.add_generation_prompt)
        _check.switch("continue_final_message", self.continue_final_message)

    @property
    def opens_turn(self) -> bool:
        return self.add_generation_prompt and not self.continue_final_message

    @property
    def wants_json(self) -> bool:
        form = self.response_format
        return isinstance(form, Mapping) and form.get("type") in ("json_object", "json_schema")

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Conversation":
        """Add a server's template variables. If the request says whether to think, in any way, that holds."""
        thinking = self.wants_thinking()
        if thinking is not None:
            defaults = {name: thinking if name in THINKING_SWITCHES else value for name, value in defaults.items()}
        given = {name: value for name, value in self.template_kwargs.items() if value is not None}
        return replace(self, template_kwargs={**self.template_kwargs, **defaults, **given})

    def wants_thinking(self) -> bool | None:
        """Whether the model should reason, by the first field that says so. None leaves it to the model."""
        if self.thinking is not None or self.verbatim:
            return self.thinking
        for name in THINKING_SWITCHES:
            given = self.template_kwargs.get(name)
            if given is not None:
                return _check.switch(f"chat_template_kwargs.{name}", given)
        if self.reasoning_effort is not None:
            return self.reasoning_effort != "none"
        return None
