"""A request's JSON: its limits, and the fields that every route reads alike."""

import itertools
import json
import json.scanner
import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from enfilade.launch.limits import MAX_CONTAINERS, MAX_NESTING, longest_text
from enfilade.launch.openai.errors import Refusal
from enfilade.runtime.checkpoint.tokenizer import Tokenizer
from enfilade.runtime.checks import Checks
from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.errors import InvalidRequest

_MANY_VALUES = 2**17
_TOO_DEEP = f"the body is nested more than {MAX_NESTING} levels deep"
check = Checks(InvalidRequest)


def parse_json(data: bytes) -> Any:
    def no_constant(name: str) -> NoReturn:
        raise ValueError(f"it has no {name}")

    decoder = json.JSONDecoder(parse_constant=no_constant)
    if sum(map(data.count, b",[{")) > _MANY_VALUES:
        _slow_down(decoder)
    try:
        return decoder.decode(data.decode("utf-8-sig"))
    except RecursionError:
        raise InvalidRequest(_TOO_DEEP) from None
    except InvalidRequest:
        raise
    except ValueError as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from None


def _slow_down(decoder: Any) -> None:
    """Parse in Python, and count the containers. The parser in C would stop every other thread until it is done."""
    containers = itertools.count(1)

    def counted(parse: Callable[..., Any], *arguments: Any) -> Any:
        if next(containers) > MAX_CONTAINERS:
            raise InvalidRequest(f"the body has more than {MAX_CONTAINERS} objects and arrays")
        return parse(*arguments)

    decoder.parse_array = partial(counted, decoder.parse_array)
    decoder.parse_object = partial(counted, decoder.parse_object)
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]


def weigh(value: Any, levels: int = MAX_NESTING) -> int:
    """The characters of its strings, and one for each other value. It refuses one that is nested too deeply."""
    if not isinstance(value, dict | list):
        return len(value) if isinstance(value, str) else 1
    if not levels:
        raise InvalidRequest(_TOO_DEEP)
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return 1 + sum(1 if type(item) is int else weigh(item, levels - 1) for item in items)


def fields_of(name: str, value: Any) -> dict[str, Any]:
    """An object without its nulls, which mean unset. Null itself is an empty object."""
    if value is not None and not isinstance(value, Mapping):
        check.refuse(name, "an object", value)
    return {key: each for key, each in (value or {}).items() if each is not None}


class Body(dict[str, Any]):
    """The fields that a request sets, and the engine that it is for. With `names`, its `model` must be one of them."""

    def __init__(self, value: Any, engine: Engine, names: Sequence[str] = ()) -> None:
        super().__init__(fields_of("the body", value))
        weigh(self)
        # A program in a language with one kind of number may write 16 as 16.0.
        self.update({name: int(each) for name, each in self.items() if isinstance(each, float) and each.is_integer()})
        self.engine = engine
        if not isinstance(model := self.get("model", ""), str):
            check.refuse("model", "a string", model)
        if model and names:
            check_model(model, names)
        self.model = model or (names[0] if names else engine.config.options.model)

    @property
    def tokenizer(self) -> Tokenizer:
        if self.engine.tokenizer is None:
            raise InvalidRequest("the model has no tokenizer, so it takes only completions of token ids")
        return self.engine.tokenizer

    def switch(self, name: str, default: bool = False) -> bool:
        return check.switch(name, self.get(name, default))

    def needed(self, name: str) -> Any:
        if name not in self:
            raise Refusal(f"{name} is missing", param=name)
        return self[name]

    def check_size(self, name: str, value: Any) -> None:
        """Before the work of rendering and tokenising it."""
        if (size := weigh(value)) > (longest := longest_text(self.engine.capacity.max_model_len)):
            self.too_long(f"{name} has {size} characters, of which no more than {longest} are ever read", name)

    def too_long(self, cause: str, param: str) -> NoReturn:
        """Clients know this error by its code or by its first words, and answer it by shortening their history."""
        context = f"This model's maximum context length is {self.engine.capacity.max_model_len} tokens"
        raise Refusal(f"{context}, and {cause}", code="context_length_exceeded", param=param)

    def encode(self, text: str) -> list[int]:
        self.check_size("prompt", text)
        return self.tokenizer.encode(text, self.switch("add_special_tokens", True))


def check_model(model: str, names: Sequence[str]) -> None:
    if model not in names:
        cause = f"the model {reprlib.repr(model)} does not exist; this server has {', '.join(names)}"
        raise Refusal(cause, 404, "model_not_found", "model")
