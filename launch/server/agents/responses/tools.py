"""The Responses API's tools as chat's functions, and the way back from a function's call."""

import json
from typing import Any, NamedTuple

from enfilade.launch.server.agents.fields import Part
from enfilade.launch.server.agents.history import chat_tool, join_texts
from enfilade.launch.server.openai.body import check
from enfilade.runtime.errors import InvalidRequest

_KINDS = ("function", "custom")
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Origin(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    is_custom: bool = False
    """Whether it takes free text, which the model writes as the one argument `input`."""

    @classmethod
    def of(cls, part: Part, is_custom: bool = False) -> "Origin":
        """The tool that a call or a choice names."""
        return cls(part.name(), part.name("namespace") if part.get("namespace") else "", is_custom)

    @property
    def flat_name(self) -> str:
        """The name that the model sees."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class Toolbox:
    """Hosted tools, such as `web_search`, are left out: nothing here could run them."""

    def __init__(self) -> None:
        self.functions: dict[str, dict[str, Any]] = {}
        self._origins: dict[str, Origin] = {}

    def add(self, tool: Part) -> bool:
        """Returns whether the tool is of a kind that is kept."""
        kind = tool.text("type")
        if kind in _KINDS:
            self._add(tool)
        elif kind == "namespace":
            about_group = tool.text("description", "")
            for member in tool.children("tools"):
                self._add(member, tool.name(), about_group)
                about_group = ""  # The model needs to read it only once.
        return kind in (*_KINDS, "namespace")

    def origin(self, flat_name: str) -> Origin:
        return self._origins.get(flat_name) or Origin(flat_name)

    def chat_fields(self, choice: Any) -> dict[str, Any]:
        """Chat's `tools` and `tool_choice`."""
        tools = list(self.functions.values())
        if isinstance(choice, dict):
            given = Part("tool_choice", choice)
            if given.choice("type", (*_KINDS, "allowed_tools")) == "allowed_tools":
                allowed = {self._chosen(each) for each in given.children("tools") if each.text("type") in _KINDS}
                tools = [tool for name, tool in self.functions.items() if name in allowed]
                choice = given.choice("mode", ("auto", "required"))
            else:
                choice = {"type": "function", "function": {"name": self._chosen(given)}}
        return {"tools": tools or None, "tool_choice": choice}

    def _chosen(self, choice: Part) -> str:
        name = Origin.of(choice).flat_name
        if name not in self.functions:
            check.refuse(f"{choice.place}.name", "the name of one of the tools", name)
        return name

    def _add(self, tool: Part, namespace: str = "", about_group: str = "") -> None:
        origin = Origin(tool.name(), namespace, is_custom=tool.choice("type", _KINDS) == "custom")
        name = origin.flat_name
        if self._origins.setdefault(name, origin) != origin:
            raise InvalidRequest(f"{tool.place} and another tool would both be named {name!r}")
        description = join_texts([about_group, tool.text("description", "")])
        if origin.is_custom:
            if grammar := tool.child("format").text("definition", ""):
                description = join_texts([description, f"The input must follow this grammar:\n{grammar}"])
            self.functions[name] = chat_tool(name, description, _ONE_STRING, strict=False)
        else:
            self.functions[name] = chat_tool(name, description, tool.mapping("parameters"), tool.switch("strict"))


def custom_input(arguments: str) -> str:
    """A custom tool's text, from a whole call's arguments. If they are not one string, the tool gets their JSON."""
    match list(json.loads(arguments).values()):
        case [str(text)]:
            return text
    return arguments
