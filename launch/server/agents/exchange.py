"""What both APIs share: the one chat turn that a body means, and its answer as blocks."""

import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from enfilade.launch.server.agents.blocks import Blocks, Change
from enfilade.launch.server.openai.body import read_body
from enfilade.launch.server.openai.chat import open_turn
from enfilade.launch.server.openai.exchange import to_json
from enfilade.launch.server.openai.protocol import ChatBody
from enfilade.launch.server.openai.reasoning_tokens import reasoning_counter
from enfilade.launch.server.openai.sampling import sampling_params
from enfilade.launch.server.openai.served_model import ServedModel
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.results import Output

_AS_IN_CHAT = (
    "cache_salt",
    "chat_template_kwargs",
    "frequency_penalty",
    "ignore_eos",
    "logit_bias",
    "min_p",
    "presence_penalty",
    "priority",
    "repetition_penalty",
    "seed",
    "stop",
    "stream",
    "structured_outputs",
    "temperature",
    "thinking_token_budget",
    "top_k",
    "top_p",
)
_MAY_END_A_CALL = re.compile(r"(?<=[>}])")


def read_chat(value: Mapping[str, Any], translated: Mapping[str, Any]) -> ChatBody:
    """A chat's body, from an API's `translated` fields and those that its body `value` shares with chat."""
    shared = {name: value.get(name) for name in _AS_IN_CHAT}
    return read_body(ChatBody, shared | {name: each for name, each in translated.items() if each is not None})


def server_event(kind: str, fields: Mapping[str, Any]) -> str:
    return f"event: {kind}\ndata: {to_json({'type': kind, **fields})}\n\n"


class TurnExchange(ABC):
    """One body and its response. It is used as `openai.exchange.Exchange` is, and has one answer."""

    PREFIX: ClassVar[str]

    def __init__(self, chat: ChatBody, model: str) -> None:
        self.id = f"{self.PREFIX}_{uuid.uuid4().hex}"
        self.stream = chat.stream
        self.requests: list[Request] = []
        self._model = model
        self._blocks = Blocks()
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._answer_tokens = 0
        self._is_cut = False
        """Whether the answer reached its limit, or has a call that broke off."""
        self._stop_string: str | None = None

    def _open_turn(self, chat: ChatBody, served: ServedModel, settings: ChatSettings | None) -> None:
        params = sampling_params(chat, served)
        turn, ids = open_turn(chat, served, settings, params)
        # Agents ask for more tokens than a small context has, so the answer gets what room there is.
        ids = served.fit("messages", ids, params, reserves_answer=False)
        self.requests = [Request(ids, turn.params(params), self.id, priority=chat.priority)]
        self._prompt_tokens = len(ids)
        self._parser = turn.parser()
        self._reasoning_tokens = reasoning_counter(turn, served.tokenizer)

    def gather(self, piece: Output, answers: dict[int, Output]) -> None:
        answers.setdefault(0, Output(piece.request_id, 0, piece.prompt_tokens)).extend(piece)

    def response(self, outputs: Iterable[Output]) -> dict[str, Any]:
        for output in outputs:
            for _ in self._read(output):
                pass
        return self._whole()

    def event(self, piece: Output) -> str:
        """The server-sent events for a piece. There are none while the parser holds its text back."""
        return "".join(map(self._events, self._read(piece)))

    @abstractmethod
    def first_events(self) -> str: ...

    @abstractmethod
    def keep_alive(self) -> str:
        """An event for a silent stream. Clients' idle timers do not count comments."""

    @abstractmethod
    def last_events(self) -> str: ...

    @abstractmethod
    def error_events(self, error: BaseException) -> str: ...

    @abstractmethod
    def _events(self, change: Change) -> str: ...

    @abstractmethod
    def _whole(self) -> dict[str, Any]:
        """The response, once the answer has ended. It leaves out a call that was cut."""

    def _read(self, output: Output) -> Iterator[Change]:
        self._cached_tokens = output.cached_tokens
        self._answer_tokens += len(output.token_ids)
        self._reasoning_tokens.add(output.token_ids)
        last = output.finish_reason is not None
        # A reply does not say where its text stood among its calls, so the parser gets no text past a call's end.
        *leading, rest = _MAY_END_A_CALL.split(output.text)
        for text in leading:
            yield from self._blocks.feed(self._parser.feed(text), last=False)
        yield from self._blocks.feed(self._parser.feed(rest, last=last), last)
        if last:
            self._is_cut = output.finish_reason != "stop" or any(block.is_cut for block in self._blocks.all)
            self._stop_string = output.stop_reason if isinstance(output.stop_reason, str) else None
