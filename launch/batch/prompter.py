"""Makes a prompt from the command line, or a line of a file, into requests."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from enfilade.launch.batch.input import CHAT_FIELDS, Line
from enfilade.launch.batch.results import openai_line, result_line
from enfilade.launch.server.openai.body import Body
from enfilade.launch.server.openai.chat import open_turn
from enfilade.launch.server.openai.routes import URLS, open_exchange
from enfilade.launch.server.openai.sampling import constraint
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.chat.token_limit import TokenLimit
from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.driver.requests import Request, check_prompt_size
from enfilade.runtime.errors import ConfigError, InvalidRequest
from enfilade.runtime.results import Output
from enfilade.runtime.sampling.params import SamplingParams

_THINKING = ("thinking", "enable_thinking", "reasoning_effort")


class Job(NamedTuple):
    requests: Sequence[Request]
    result: Callable[[Sequence[Output]], bytes]
    """The line of output, from all their answers in the order of their indices."""


class Prompter:
    """A request's own sampling fields come first, then those in `sampling`, then the model's defaults.

    `chat_options` are keywords of `Tokenizer.open_chat`.
    """

    def __init__(
        self,
        engine: Engine,
        sampling: Mapping[str, Any],
        chat: bool,
        *,
        settings: ChatSettings | None = None,
        **chat_options: Any,
    ) -> None:
        self._settings = settings or ChatSettings()
        if chat and not (engine.tokenizer and (self._settings.template or engine.tokenizer.has_chat_format)):
            raise ConfigError("--chat needs a chat template, and the model has none")
        self.engine = engine
        self._sampling = sampling
        self._defaults = {"max_tokens": None, **engine.config.model.default_sampling, **sampling}
        self._chat = engine.tokenizer if chat else None
        self._chat_options = chat_options
        if chat_options:
            self.request("")  # Options that the model cannot follow are refused once, not on every line of a file.

    def request(self, prompt: Any, **fields: Any) -> Request:
        params = SamplingParams.from_mapping(self._defaults | fields)
        if self._chat and isinstance(prompt, str):
            check_prompt_size(prompt, context := self.engine.capacity.max_model_len)
            messages, limit = [{"role": "user", "content": prompt}], TokenLimit(context, params)
            turn = self._chat.open_chat(messages, settings=self._settings, limit=limit, **self._chat_options)
            return Request(turn.ids, turn.params(params))
        return Request(prompt, params)

    def job(self, line: Line, place: int) -> Job:
        """`place` counts the requests before it in its file."""
        if line.fault:
            raise InvalidRequest(line.fault)
        if line.is_openai:
            return self._openai_job(line, place)
        own = {name: value for name, value in line.items() if name not in ("custom_id", *CHAT_FIELDS)}
        fields = self._seed(place) | own
        if "messages" not in line:
            return Job([self.request(**fields)], lambda answers: result_line(answers, custom_id=line.custom_id))
        body = Body(self._with_thinking(line), self.engine)
        params = SamplingParams.from_mapping(self._defaults | fields | {"structured_outputs": constraint(body)})
        turn, ids = open_turn(body, self._settings, params)

        def result(answers: Sequence[Output]) -> bytes:
            replies = [turn.parser().feed(answer.text, last=True) for answer in answers]
            return result_line(answers, replies=replies, custom_id=line.custom_id)

        return Job([Request(ids, turn.params(params))], result)

    def _seed(self, place: int) -> dict[str, Any]:
        """Each line gets a seed of its own from the flag's, which is the same again when a run is resumed."""
        if (seed := self._sampling.get("seed", -1)) == -1:
            return {}
        return {"seed": int.from_bytes(hashlib.sha256(f"{seed} {place}".encode()).digest()[:7])}

    def _openai_job(self, line: Line, place: int) -> Job:
        given = {name: value for name, value in line["body"].items() if value is not None}
        body = {**self._sampling, **self._seed(place), **self._with_thinking(given), "stream": False}
        url = next((url for url in URLS if url == f"/v1{line.get('url')}"), line.get("url", ""))  # Azure has no /v1.
        exchange = open_exchange(url, body, self.engine, settings=self._settings)
        return Job(exchange.requests, lambda answers: openai_line(line.custom_id, 200, exchange.response(answers)))

    def _with_thinking(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """The flags count for a line that does not itself say whether to think."""
        keywords = given if isinstance(given := fields.get("chat_template_kwargs"), dict) else {}
        if any(name in fields or name in keywords for name in _THINKING):
            return fields
        return {**self._chat_options, **fields}
