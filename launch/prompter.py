"""Makes a prompt from the command line or a file into a request."""

from collections.abc import Mapping
from typing import Any

from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.sampling.params import SamplingParams


class Prompter:
    """A request's own sampling fields come first, then those in `sampling`, then the model's defaults.

    `chat_options` are keywords of `Tokenizer.encode_chat`.
    """

    def __init__(self, engine: Engine, sampling: Mapping[str, Any], chat: bool, **chat_options: Any) -> None:
        if chat and not (engine.tokenizer and engine.tokenizer.has_chat_format):
            raise ConfigError("--chat needs a chat template, and the model has none")
        self.engine = engine
        self._defaults = {**engine.config.model.default_sampling, **sampling}
        self._chat = engine.tokenizer if chat else None
        self._chat_options = chat_options
        if chat_options:
            self.request("")  # Options that the model cannot follow are refused once, not on every line of a file.

    def request(self, prompt: Any, **fields: Any) -> Request:
        params = SamplingParams.from_mapping(self._defaults | fields)
        if self._chat and isinstance(prompt, str):
            prompt = self._chat.encode_chat([{"role": "user", "content": prompt}], **self._chat_options)
        return Request(prompt, params)
