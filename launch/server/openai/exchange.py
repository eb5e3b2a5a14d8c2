"""What completions and chat share: the requests that a body makes, and the frame around their choices."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from enfilade.launch.server.openai.errors import Refusal, error_response
from enfilade.launch.server.openai.logprobs import prompt_logprobs
from enfilade.launch.server.openai.protocol import GenerationBody
from enfilade.launch.server.openai.request_ids import usable_id
from enfilade.launch.server.openai.served_model import ServedModel
from enfilade.launch.server.openai.spelling import Spelling
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.results import Output
from enfilade.runtime.sampling.params import SamplingParams

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
"""It writes ASCII: some clients take U+2028 for the end of a line."""
_SLICE = 256


def to_json_in_parts(value: Any) -> str:
    """`to_json` for a value that may hold many logprobs. The encoder holds the GIL, so it gets a slice at a time."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{to_json(key)}:{to_json_in_parts(each)}" for key, each in value.items()) + "}"
    if not isinstance(value, list):
        return to_json(value)
    are_choices = value and isinstance(value[0], dict) and "finish_reason" in value[0]
    if are_choices:
        parts = [to_json_in_parts(choice) for choice in value]
    else:
        parts = [to_json(value[start : start + _SLICE])[1:-1] for start in range(0, len(value), _SLICE)]
    return f"[{','.join(parts)}]"


class Exchange(ABC):
    """One body and its response. Submit `requests`, and pass what comes back to `response`, or to `event` if `stream`.

    Both make their choices with `_choice`, so a stream's pieces join to the whole.
    """

    PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(
        self, body: GenerationBody, served: ServedModel, prompts: Sequence[list[int]], params: SamplingParams
    ) -> None:
        if body.stream and body.prompt_logprobs is not None:
            raise Refusal("prompt_logprobs cannot be streamed", param="prompt_logprobs")
        unique = uuid.uuid4().hex
        given_id = usable_id(body.request_id)
        self.id = f"{self.PREFIX}-{given_id or unique}"
        engine_id = f"{self.id}-{unique}" if given_id else self.id  # A caller may use one id for several requests.
        self.stream = body.stream
        self._prompts = prompts
        # The prompts are truncated already.
        self._params = replace(params, truncate_prompt_tokens=None) if params.truncate_prompt_tokens else params
        self.requests = [
            Request(ids, self._params, f"{engine_id}-{number}", priority=body.priority)
            for number, ids in enumerate(prompts)
        ]
        self._first_choice = {request.request_id: number * params.n for number, request in enumerate(self.requests)}

        self._spelling = Spelling(served.engine.tokenizer, body.return_tokens_as_token_ids)
        self._shows_ids = body.return_token_ids
        self._scores_prompt = body.prompt_logprobs is not None
        self._ends_with_usage = body.stream_options and body.stream_options.include_usage
        self._always_usage = body.stream_options and body.stream_options.continuous_usage_stats
        model = body.model or served.default_name
        self._head = {"id": self.id, "object": self.OBJECT, "created": int(time.time()), "model": model}
        self._event_head = to_json(self._head | {"object": self.CHUNK})[:-1]  # Each event goes on from here.

        self._started: set[int] = set()
        self._prompt_tokens = sum(map(len, prompts))
        self._answer_tokens = 0
        self._cached_tokens = 0

    def response(self, outputs: Iterable[Output]) -> dict[str, Any]:
        """The whole response, from all the answers or their pieces. It raises the error of an answer that failed."""
        answers: dict[int, Output] = {}
        for output in outputs:
            if output.error:
                raise output.error
            self.gather(output, answers)
        choices = [self._counted(answers[index], whole=True) for index in sorted(answers)]
        return self._head | {"choices": choices, "usage": self._usage()} | self._about_prompt(answers[0])

    def gather(self, piece: Output, answers: dict[int, Output]) -> None:
        """Add a piece to its answer, by the index of its choice."""
        index = self._first_choice[piece.request_id] + piece.index
        if index not in answers:
            answers[index] = Output(piece.request_id, piece.index, piece.prompt_tokens)
        answers[index].extend(piece)

    def event(self, piece: Output) -> str:
        """The server-sent event for a piece."""
        extra = self._about_prompt(piece) if not self._started else None
        encode = to_json_in_parts if piece.prompt_logprobs else to_json
        choice = encode(self._counted(piece, whole=False))
        tail = f",{to_json(extra)[1:-1]}" if extra else ""
        if self._ends_with_usage:
            tail += f',"usage":{to_json(self._usage()) if self._always_usage else "null"}'
        return f'data: {self._event_head},"choices":[{choice}]{tail}}}\n\n'

    def last_events(self) -> str:
        """The end of a stream. The usage has an event with no choices, which is where benchmarks look for it."""
        usage = f'data: {self._event_head},"choices":[],"usage":{to_json(self._usage())}}}\n\n'
        return (usage if self._ends_with_usage else "") + "data: [DONE]\n\n"

    def error_events(self, error: BaseException) -> str:
        """The end of a stream that failed."""
        _, body = error_response(error)
        return f"data: {to_json(body)}\n\ndata: [DONE]\n\n"

    @abstractmethod
    def _choice(self, index: int, output: Output, first: bool, whole: bool) -> dict[str, Any]:
        """`first` is whether the output begins its answer, and `whole` whether the response is not streamed."""

    def _about_prompt(self, output: Output) -> dict[str, Any]:
        """What stands beside the choices, in the response or in the first event."""
        return {}

    def _counted(self, output: Output, whole: bool) -> dict[str, Any]:
        """The choice for an output, whose tokens are added to the usage."""
        index = self._first_choice[output.request_id] + output.index
        first = index not in self._started
        if first:
            self._started.add(index)
            if output.index == 0:
                self._cached_tokens += output.cached_tokens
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
