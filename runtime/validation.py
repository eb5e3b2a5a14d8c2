"""Validation with pydantic, with each failure reported in one line that names the field."""

import dataclasses
import difflib
import functools
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

T = TypeVar("T")

_LONGEST_NAME = 100

# What a value must be, where pydantic's own message speaks of its classes or reads badly after a field's name.
_REQUIREMENTS = {
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "dataclass_type": "an object",
    "dict_type": "an object",
    "float_parsing": "a number",
    "float_type": "a number",
    "greater_than": "above {gt}",
    "greater_than_equal": "at least {ge}",
    "int_from_float": "an integer",
    "int_parsing": "an integer",
    "int_type": "an integer",
    "less_than": "below {lt}",
    "less_than_equal": "at most {le}",
    "list_type": "a list",
    "model_attributes_type": "an object",
    "model_type": "an object",
    "string_too_long": "at most {max_length} characters long",
    "string_too_short": "at least {min_length} characters long",
    "string_type": "a string",
    "too_long": "at most {max_length} items long",
    "too_short": "at least {min_length} items long",
    "tuple_type": "a list",
}


def validated(model_class: type[T], data: Any, error_class: type[Exception], prefix: str = "") -> T:
    """Validate `data` as `model_class`, or raise `error_class` for the first field that is wrong.

    `prefix` goes before the field's name, as in "config.json's hidden_size must be an integer, not 'big'".
    """
    try:
        return _adapter(model_class).validate_python(data)  # type: ignore[arg-type]
    except ValidationError as error:
        raise error_class(describe(error, data, prefix)) from None


def raises(error_class: type[Exception]) -> Callable[[type[T]], type[T]]:
    """Decorate a pydantic dataclass, so that its constructor and `dataclasses.replace` fail as `validated` does."""

    def decorate(cls: Any) -> Any:
        validate = cls.__init__
        positional = [field.name for field in dataclasses.fields(cls) if not field.kw_only]

        @functools.wraps(validate)
        def init(self: Any, *values: Any, **keywords: Any) -> None:
            if len(values) > len(positional):
                raise TypeError(f"{cls.__name__} was given too many positional arguments")
            # Passed by position, a value would be reported by its index.
            named = dict(zip(positional, values, strict=False))
            try:
                validate(self, **named, **keywords)
            except ValidationError as error:
                raise error_class(describe(error, named | keywords)) from None

        cls.__init__ = init
        return cls

    return decorate


def describe(error: ValidationError, data: Any, prefix: str = "") -> str:
    """One line about the first field of `data` that is wrong.

    A validator's `ValueError` that starts with "must" follows the field's name. Any other is given as it is.
    """
    failures = error.errors(include_url=False)
    # A union fails once for each of its members. The member that got furthest into the value is the one meant.
    paths = [_path(failure, data) for failure in failures]
    path = max((path for path in paths if path[: len(paths[0])] == paths[0]), key=len)
    failures = [failure for failure, other in zip(failures, paths, strict=True) if other == path]
    first = failures[0]
    name = prefix + _name(path)

    if first["type"] == "missing":
        return f"{name} is required"
    if first["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"{name} is not a known field"
    if first["type"] == "value_error":
        reason = str(first["ctx"]["error"])
        if not reason.startswith("must "):
            return reason
    requirements = dict.fromkeys(_requirement(failure) for failure in failures)
    return f"{name} must {' or '.join(requirements).replace(' or be ', ' or ')}, not {reprlib.repr(first['input'])}"


def unknown_name(kind: str, name: Any, known: Collection[str]) -> str:
    """The message for a name that is not among `known`, with the nearest that is."""
    message = f"unknown {kind} {reprlib.repr(name)}"
    guess = did_you_mean(str(name), known)
    return f"{message}; {guess}" if guess else message


def did_you_mean(name: str, known: Collection[str], likeness: float = 0.75) -> str:
    """A question that names the nearest of `known`, or nothing if none is that like `name`."""
    nearest = difflib.get_close_matches(name[:_LONGEST_NAME], known, n=1, cutoff=likeness)
    return f"did you mean {nearest[0]}?" if nearest else ""


@functools.cache
def _adapter(model_class: Any) -> TypeAdapter[Any]:
    return TypeAdapter(model_class)


def _path(failure: Mapping[str, Any], data: Any) -> list[str | int]:
    """The keys and indices that lead to the value. pydantic's location also has the names of unions' members."""
    path = []
    for key in failure["loc"]:
        is_key = isinstance(data, Mapping) and key in data
        is_index = isinstance(data, list | tuple) and isinstance(key, int) and key < len(data)
        if is_key or is_index:
            path.append(key)
            data = data[key]
    if failure["type"] == "missing" or not path:
        path.extend(failure["loc"][-1:])
    return path


def _name(path: list[str | int]) -> str:
    """A path as users write it, such as `messages[0].role`."""
    name = ""
    for key in path:
        if isinstance(key, int):
            name += f"[{key}]"
        elif key.isprintable() and len(key) <= _LONGEST_NAME:
            name += f".{key}"
        else:
            name += f"[{reprlib.repr(key)}]"
    return name.removeprefix(".") or "value"


def _requirement(failure: Mapping[str, Any]) -> str:
    """The words that follow "must", such as "be an integer"."""
    context = failure.get("ctx", {})
    if failure["type"] in _REQUIREMENTS:
        return "be " + _REQUIREMENTS[failure["type"]].format(**context)
    if failure["type"] == "value_error":
        return str(context["error"]).removeprefix("must ")
    if failure["type"] == "union_tag_invalid":
        return f"have a {context['discriminator']} among {context['expected_tags']}"
    if failure["type"] == "union_tag_not_found":
        return f"have a {context['discriminator']}"
    _, should, requirement = failure["msg"].partition(" should ")
    return requirement if should else f"be valid ({failure['msg']})"
