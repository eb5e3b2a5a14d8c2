"""The model that a body asks for, and the limits that its context sets on a prompt."""

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from enfilade.launch.server.openai.errors import ContextOverflow, Refusal
from enfilade.launch.server.openai.json_limits import weigh
from enfilade.runtime.chat.token_limit import TokenLimit
from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.checks import longest_text
from enfilade.runtime.errors import InvalidRequest, PromptTooLong
from enfilade.runtime.replicas.client import EngineClient
from enfilade.runtime.sampling.params import SamplingParams


class ServedModel:
    """An engine, and the names that a body may call it by. With no `names`, any name will do."""

    def __init__(self, engine: EngineClient, names: Sequence[str] = ()) -> None:
        self.engine = engine
        self.names = names
        self.max_model_len = engine.capacity.max_model_len

    @property
    def default_name(self) -> str:
        return self.names[0] if self.names else self.engine.config.options.model

    @property
    def tokenizer(self) -> Tokenizer:
        if self.engine.tokenizer is None:
            raise InvalidRequest("the model has no tokenizer, so it takes only completions of token ids")
        return self.engine.tokenizer

    def encode(self, prompt: str, add_special_tokens: bool, params: SamplingParams | None) -> list[int]:
        self.check_size("prompt", prompt)
        with self.token_limit("prompt", params) as limit:
            return self.tokenizer.encode(prompt, add_special_tokens, limit=limit)

    def check_size(self, field: str, value: Any) -> None:
        """Refuse a value that is too large, before the work of rendering and tokenising it."""
        size = weigh(value)
        longest = longest_text(self.max_model_len)
        if size > longest:
            self._too_long(f"{field} has {size} characters, of which no more than {longest} are ever read", field)

    @contextmanager
    def token_limit(self, field: str, params: SamplingParams | None) -> Iterator[TokenLimit | None]:
        """The limit to tokenise a field under. `/tokenize` has no `params`, and its text may pass the context."""
        try:
            yield TokenLimit(self.max_model_len, params) if params else None
        except PromptTooLong:
            self._too_long(f"there are more than that in {field}", field)

    def fit(self, field: str, ids: list[int], params: SamplingParams, reserves_answer: bool) -> list[int]:
        """A prompt's ids, truncated if `params` say so. With `reserves_answer`, `max_tokens` must fit after them."""
        reserved = (params.max_tokens or 1) if reserves_answer else 1
        room = self.max_model_len - reserved
        if room > 0:
            ids = params.truncate(ids, room)
        if len(ids) > room:
            needed = len(ids) + reserved
            cause = f"the request needs {needed}: {len(ids)} in {field}, {reserved} to answer"
            self._too_long(cause, field, len(ids), room)
        return ids

    def _too_long(self, cause: str, field: str, prompt_tokens: int = 0, room: int = 0) -> NoReturn:
        """Clients know this error by its code or by its first words, and answer it by shortening their history."""
        context = f"This model's maximum context length is {self.max_model_len} tokens"
        raise ContextOverflow(f"{context}, and {cause}", field, prompt_tokens, room)


def check_model(model: str, names: Sequence[str]) -> None:
    if model not in names:
        cause = f"the model {reprlib.repr(model)} does not exist; this server has {', '.join(names)}"
        raise Refusal(cause, 404, "model_not_found", "model")
