"""A request's tools, and which of them its answer may or must call."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from enfilade.runtime.chat.messages import read_function, read_objects, read_tools
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import InvalidRequest
from enfilade.runtime.sampling.schema_rewrite import enforceable

Schema = Mapping[str, Any]
_NO_ARGUMENTS: Schema = {"type": "object", "properties": {}, "additionalProperties": False}
_check = Checks(InvalidRequest)


@dataclass(frozen=True)
class Tools:
    declared: tuple[Mapping[str, Any], ...] = ()
    """What the model is shown."""
    schemas: Mapping[str, Schema] = field(default_factory=dict)
    """The parameters of each function that it may call."""
    forced: bool = False
    parallel: bool = True
    strict: frozenset[str] = frozenset()
    """The functions that are declared with `strict`."""
    forbidden: bool = False
    """Whether the request rules out calls, with `tool_choice: none`."""

    @property
    def enforced(self) -> Collection[str]:
        """The functions whose calls a grammar holds to their schemas."""
        return self.schemas.keys() if self.forced else self.strict

    @classmethod
    def read(cls, tools: Any, choice: Any, parallel: Any) -> "Tools":
        """From OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`."""
        read_tools("tools", tools)
        parallel = parallel is None or _check.switch("parallel_tool_calls", parallel)
        schemas = {tool["function"]["name"]: _parameters(at, tool) for at, tool in read_objects("tools", tools)}
        if isinstance(choice, Mapping):
            name = read_function("tool_choice", choice)["name"]
            if name not in schemas:
                _check.refuse("tool_choice.function.name", "the name of one of the tools", name)
            return cls(tuple(tools), {name: schemas[name]}, forced=True, parallel=False)._rewritten()
        if choice not in (None, "auto", "none", "required"):
            _check.refuse("tool_choice", "auto, none, required or a function", choice)
        if choice == "required" and not schemas:
            raise InvalidRequest("tool_choice is required, but there are no tools")
        if choice == "none":
            return cls(tuple(tools or ()), forbidden=True)
        strict = frozenset(
            tool["function"]["name"] for at, tool in read_objects("tools", tools) if _is_strict(at, tool)
        )
        return cls(tuple(tools or ()), schemas, choice == "required", parallel, strict)._rewritten()

    def _rewritten(self) -> "Tools":
        """With the enforced schemas as the grammar takes them, so that the parser reads calls by the same ones."""
        rewritten = {name: _enforceable(name, schema) for name, schema in self.schemas.items() if name in self.enforced}
        return replace(self, schemas={**self.schemas, **rewritten})


def _is_strict(place: str, tool: Mapping[str, Any]) -> bool:
    strict = tool["function"].get("strict")
    return strict is not None and _check.switch(f"{place}.function.strict", strict)


def _enforceable(name: str, schema: Schema) -> Schema:
    try:
        return enforceable(schema)
    except InvalidRequest as error:
        raise InvalidRequest(f"calls of the tool {name[:200]} cannot be constrained: {error}") from None


def _parameters(place: str, tool: Mapping[str, Any]) -> Schema:
    schema = tool["function"].get("parameters")
    if schema is not None and not isinstance(schema, Mapping):
        _check.refuse(f"{place}.function.parameters", "a JSON schema", schema)
    return {**schema, "type": "object"} if schema else _NO_ARGUMENTS
