"""A request's JSON, and the fields that every route reads alike."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from enfilade.launch.server.openai.errors import Refusal
from enfilade.launch.server.openai.json_limits import check_nesting, weigh
from enfilade.runtime.chat.token_limit import TokenLimit
from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.checks import Checks, longest_text
from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.errors import InvalidRequest, PromptTooLong
from enfilade.runtime.sampling.params import SamplingParams

check = Checks(InvalidRequest)


def fields_of(name: str, value: Any) -> dict[str, Any]:
    """An object without its nulls, which mean unset. Null itself is an empty object."""
    if value is not None and not isinstance(value, Mapping):
        check.refuse(name, "an object", value)
    return {key: each for key, each in (value or {}).items() if each is not None}


class Body(dict[str, Any]):
    """The fields that a request sets, and the engine that it is for. With `names`, its `model` must be one of them."""

    def __init__(self, value: Any, engine: Engine, names: Sequence[str] = ()) -> None:
        super().__init__(fields_of("the body", value))
        check_nesting(dict(self))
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

    @contextmanager
    def token_limit(self, name: str, params: SamplingParams | None) -> Iterator[TokenLimit | None]:
        """The `limit` to tokenise a field under. With no `params` it is no prompt, and has none."""
        try:
            yield TokenLimit(self.engine.capacity.max_model_len, params) if params else None
        except PromptTooLong:
            self.too_long(f"there are more than that in {name}", name)

    def encode(self, text: str, params: SamplingParams | None) -> list[int]:
        self.check_size("prompt", text)
        with self.token_limit("prompt", params) as limit:
            return self.tokenizer.encode(text, self.switch("add_special_tokens", True), limit=limit)


def check_model(model: str, names: Sequence[str]) -> None:
    if model not in names:
        cause = f"the model {reprlib.repr(model)} does not exist; this server has {', '.join(names)}"
        raise Refusal(cause, 404, "model_not_found", "model")
