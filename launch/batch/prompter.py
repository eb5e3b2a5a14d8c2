"""Makes a prompt from the command line, or a line of a file, into requests."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from enfilade.launch.batch.input import CHAT_FIELDS, Line
from enfilade.launch.batch.results import openai_line, result_line
from enfilade.launch.server.openai.body import read_body
from enfilade.launch.server.openai.chat import open_turn
from enfilade.launch.server.openai.protocol import Body, ChatPrompt, Constraints
from enfilade.launch.server.openai.routes import URLS, open_exchange
from enfilade.launch.server.openai.sampling import constraint
from enfilade.launch.server.openai.served_model import ServedModel
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.chat.token_limit import TokenLimit
from enfilade.runtime.driver.requests import Request, check_prompt_size
from enfilade.runtime.errors import ConfigError, InvalidRequest
from enfilade.runtime.replicas.client import EngineClient
from enfilade.runtime.results import Output
from enfilade.runtime.sampling.params import SamplingParams

_THINKING = ("thinking", "enable_thinking", "reasoning_effort")


class _ChatLine(Body, ChatPrompt, Constraints):
    """A line with `messages`. Its other fields are those of `SamplingParams`."""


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
        engine: EngineClient,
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
            max_model_len = self.engine.capacity.max_model_len
            check_prompt_size(prompt, max_model_len)
            messages = [{"role": "user", "content": prompt}]
            limit = TokenLimit(max_model_len, params)
            turn = self._chat.open_chat(messages, settings=self._settings, limit=limit, **self._chat_options)
            return Request(turn.ids, turn.params(params))
        return Request(prompt, params)

    def job(self, line: Line, index: int) -> Job:
        """`index` counts the requests before it in its file."""
        if line.fault:
            raise InvalidRequest(line.fault)
        if line.is_openai:
            return self._openai_job(line, index)
        own = {name: value for name, value in line.items() if name not in ("custom_id", *CHAT_FIELDS)}
        fields = self._seed(index) | own
        if "messages" not in line:
            return Job([self.request(**fields)], lambda answers: result_line(answers, custom_id=line.custom_id))
        body = read_body(_ChatLine, self._with_thinking(line))
        params = SamplingParams.from_mapping(self._defaults | fields | {"structured_outputs": constraint(body)})
        turn, ids = open_turn(body, ServedModel(self.engine), self._settings, params)

        def result(answers: Sequence[Output]) -> bytes:
            replies = [turn.parser().feed(answer.text, last=True) for answer in answers]
            return result_line(answers, replies=replies, custom_id=line.custom_id)

        return Job([Request(ids, turn.params(params))], result)

    def _seed(self, index: int) -> dict[str, Any]:
        """Each line gets a seed of its own from the flag's, which is the same again when a run is resumed."""
        seed = self._sampling.get("seed", -1)
        if seed == -1:
            return {}
        return {"seed": int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()[:7])}

    def _openai_job(self, line: Line, index: int) -> Job:
        given = {name: value for name, value in line["body"].items() if value is not None}
        body = {**self._sampling, **self._seed(index), **self._with_thinking(given), "stream": False}
        url = line.get("url", "")
        if f"/v1{url}" in URLS:  # Azure's batch files leave out the /v1.
            url = f"/v1{url}"
        exchange = open_exchange(url, body, self.engine, settings=self._settings)
        return Job(exchange.requests, lambda answers: openai_line(line.custom_id, 200, exchange.response(answers)))

    def _with_thinking(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """Add `--thinking` and `--reasoning-effort` to a line that does not itself say whether to think."""
        keywords = fields.get("chat_template_kwargs")
        if not isinstance(keywords, dict):
            keywords = {}
        if any(name in fields or name in keywords for name in _THINKING):
            return fields
        return {**self._chat_options, **fields}
