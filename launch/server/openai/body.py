"""Reads a request's parsed JSON into one of the classes in `protocol.py`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from enfilade.launch.server.openai.errors import Refusal
from enfilade.launch.server.openai.json_limits import check_nesting
from enfilade.launch.server.openai.protocol import UNSUPPORTED, Body, DetokenizeBody
from enfilade.launch.server.openai.served_model import check_model
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import InvalidRequest
from enfilade.runtime.validation import validated

_Body = TypeVar("_Body", bound=Body)
_ASKED_WHEN_EMPTY = ("web_search_options",)
"""Unsupported fields that ask for something even as {}."""
check = Checks(InvalidRequest)


def read_body(body_class: type[_Body], value: Any, names: Sequence[str] = ()) -> _Body:
    """The body that `value` holds, or an `InvalidRequest`. With `names`, its `model` must be one of them."""
    given = fields_of("the body", value)
    check_nesting(given)
    for name, each in given.items():
        if isinstance(each, float) and each.is_integer():  # A language with one kind of number may write 16 as 16.0.
            given[name] = int(each)

    model = validated(Body, given, InvalidRequest).model
    if model and names:
        check_model(model, names)
    if body_class is not DetokenizeBody:
        _refuse_unsupported(given)
    for name, field in body_class.model_fields.items():
        if name not in given and field.is_required():
            raise Refusal(f"{name} is missing", param=name)
    return validated(body_class, given, InvalidRequest)


def fields_of(name: str, value: Any) -> dict[str, Any]:
    """An object without its nulls, which mean unset. Null itself is an empty object."""
    if value is not None and not isinstance(value, Mapping):
        check.refuse(name, "an object", value)
    return {key: each for key, each in (value or {}).items() if each is not None}


def _refuse_unsupported(given: Mapping[str, Any]) -> None:
    """A field that is empty, or asks for what happens anyway, is let through."""
    harmless = {
        "best_of": (1, given.get("n")),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
    }
    for name, instead in UNSUPPORTED.items():
        is_asked = name in given if name in _ASKED_WHEN_EMPTY else given.get(name)
        if is_asked and given[name] not in harmless.get(name, ()):
            hint = f"; use {instead}" if instead else ""
            raise Refusal(f"{name} is not supported{hint}", code="unsupported_parameter", param=name)
