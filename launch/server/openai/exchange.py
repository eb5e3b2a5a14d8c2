"""What completions and chat share: the requests that a body makes, and the frame around their choices."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from enfilade.launch.server.openai.body import Body, check, fields_of
from enfilade.launch.server.openai.errors import Refusal
from enfilade.launch.server.openai.logprobs import prompt_logprobs
from enfilade.launch.server.openai.spelling import Spelling
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.results import Output
from enfilade.runtime.sampling.params import SamplingParams

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
"""It writes ASCII: some clients take U+2028 for the end of a line."""
_SLICE = 256


def to_json_in_parts(value: Any) -> str:
    """The same for what may hold many logprobs. One call of the encoder stops every other thread until it is done."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{to_json(key)}:{to_json_in_parts(each)}" for key, each in value.items()) + "}"
    if not isinstance(value, list):
        return to_json(value)
    if value and isinstance(value[0], dict) and "finish_reason" in value[0]:
        return f"[{','.join(map(to_json_in_parts, value))}]"
    return f"[{','.join(to_json(value[at : at + _SLICE])[1:-1] for at in range(0, len(value), _SLICE))}]"


class Exchange(ABC):
    """One body and its response. Submit `requests`, and pass what comes back to `response`, or to `event` if `stream`.

    Both make their choices with `_choice`, so a stream's pieces join to the whole.
    """

    PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, body: Body, prompts: Sequence[list[int]], params: SamplingParams) -> None:
        self.id, self.stream = f"{self.PREFIX}-{uuid.uuid4().hex}", body.switch("stream")
        self._prompts, self._params = prompts, replace(params, truncate_prompt_tokens=None)
        self.requests = [Request(ids, self._params, f"{self.id}-{number}") for number, ids in enumerate(prompts)]
        self._firsts = {request.request_id: number * params.n for number, request in enumerate(self.requests)}
        self._spelling = Spelling(body.engine.tokenizer, body.switch("return_tokens_as_token_ids"))
        self._shows_ids, self._scores_prompt = body.switch("return_token_ids"), "prompt_logprobs" in body
        if self.stream and self._scores_prompt:
            raise Refusal("prompt_logprobs cannot be streamed", param="prompt_logprobs")
        options = fields_of("stream_options", body.get("stream_options"))
        self._ends_with_usage, self._always_usage = (
            check.switch(f"stream_options.{name}", options.get(name, False))
            for name in ("include_usage", "continuous_usage_stats")
        )
        self._head = {"id": self.id, "object": self.OBJECT, "created": int(time.time()), "model": body.model}
        self._event_head = to_json(self._head | {"object": self.CHUNK})[:-1]
        self._started: set[int] = set()
        self._prompt_tokens, self._answer_tokens, self._cached_tokens = sum(map(len, prompts)), 0, 0

    def response(self, outputs: Iterable[Output]) -> dict[str, Any]:
        """From all the answers, whole or in pieces. It raises the error of one that failed."""
        answers: dict[int, Output] = {}
        for output in outputs:
            if output.error:
                raise output.error
            self.gather(output, answers)
        choices = [self._counted(answers[index], whole=True) for index in sorted(answers)]
        return self._head | {"choices": choices, "usage": self._usage()} | self._about_prompt(answers[0])

    def gather(self, piece: Output, answers: dict[int, Output]) -> None:
        """Add a piece to its answer, by the index of its choice."""
        index = self._firsts[piece.request_id] + piece.index
        if index not in answers:
            answers[index] = Output(piece.request_id, piece.index, piece.prompt_tokens)
        answers[index].extend(piece)

    def event(self, piece: Output) -> str:
        """The server-sent event for a piece."""
        extra = self._about_prompt(piece) if not self._started else None
        choice = (to_json_in_parts if piece.prompt_logprobs else to_json)(self._counted(piece, whole=False))
        tail = f",{to_json(extra)[1:-1]}" if extra else ""
        if self._ends_with_usage:
            tail += f',"usage":{to_json(self._usage()) if self._always_usage else "null"}'
        return f'data: {self._event_head},"choices":[{choice}]{tail}}}\n\n'

    def last_events(self) -> str:
        """Benchmarks read the usage only from an event with no choices."""
        usage = f'data: {self._event_head},"choices":[],"usage":{to_json(self._usage())}}}\n\n'
        return (usage if self._ends_with_usage else "") + "data: [DONE]\n\n"

    @abstractmethod
    def _choice(self, index: int, output: Output, first: bool, whole: bool) -> dict[str, Any]:
        """`first` is whether the output begins its answer, and `whole` whether the response is not streamed."""

    def _about_prompt(self, output: Output) -> dict[str, Any]:
        """What stands beside the choices, in the response or in the first event."""
        return {}

    def _counted(self, output: Output, whole: bool) -> dict[str, Any]:
        index = self._firsts[output.request_id] + output.index
        first = index not in self._started
        if first:
            self._started.add(index)
            self._cached_tokens += 0 if output.index else output.cached_tokens
        self._answer_tokens += len(output.token_ids)
        choice = self._choice(index, output, first, whole)
        if output.finish_reason:
            choice["stop_reason"] = output.stop_reason
        if self._shows_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many answers it has."""
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._answer_tokens,
            "total_tokens": self._prompt_tokens + self._answer_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _prompt_fields(self, index: int, output: Output) -> dict[str, Any]:
        fields: dict[str, Any] = {"prompt_token_ids": self._prompts[index // self._params.n]} if self._shows_ids else {}
        if self._scores_prompt:
            fields["prompt_logprobs"] = prompt_logprobs(output.prompt_logprobs or (), self._spelling)
        return fields
