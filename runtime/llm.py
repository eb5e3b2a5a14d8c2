"""`LLM`: the engine for Python programs."""

import os
import queue
import weakref
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import fields, replace
from numbers import Integral
from typing import Any, Self

from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.driver.streams import stream_request
from enfilade.runtime.errors import GenerationError, InvalidRequest
from enfilade.runtime.results import Output, Result
from enfilade.runtime.sampling.params import SamplingParams

Prompt = str | Sequence[int]


def _request(prompt: Any, params: Any) -> Request:
    """vLLM's programs also write a prompt as a dict, perhaps with a `cache_salt`."""
    if isinstance(prompt, dict) and (keys := prompt.keys() - {"cache_salt"}) in ({"prompt"}, {"prompt_token_ids"}):
        if "cache_salt" in prompt and isinstance(params, SamplingParams):
            params = replace(params, cache_salt=prompt["cache_salt"])
        prompt = prompt[keys.pop()]
    return Request(prompt, params)


class LLM:
    """A model on its ranks. `options` are the fields of `EngineOptions`, and `pp` and `tp`.

    The ranks end with `close`, with a `with` block, or once nothing refers to this object.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self.engine = Engine(EngineOptions.from_keywords(model, **options))
        weakref.finalize(self, self.engine.close_soon)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: object = None,
    ) -> list[Result]:
        """A result for each prompt, in order. A prompt is a text or a list of ids.

        `sampling_params` is one for all or one for each; None takes the model's generation_config.json. vLLM's
        `use_tqdm` is accepted, and does nothing.
        """
        if hasattr(prompts, "tolist"):
            prompts = prompts.tolist()
        if isinstance(prompts, bytes) or not isinstance(prompts, Iterable):
            raise InvalidRequest(f"prompts must be texts or lists of token ids, not {type(prompts).__name__}")
        batch: list[Any] = [prompts] if isinstance(prompts, str | dict) else list(prompts)
        if batch and isinstance(batch[0], Integral):
            batch = [batch]
        params = self.default_params() if sampling_params is None else sampling_params
        each: Sequence[Any] = params if isinstance(params, list | tuple) else [params] * len(batch)
        if len(each) != len(batch):
            raise InvalidRequest(f"there are {len(batch)} prompts and {len(each)} sampling params")
        return self.run([_request(prompt, own) for prompt, own in zip(batch, each, strict=True)])

    def run(self, requests: Sequence[Request]) -> list[Result]:
        """Like `generate`, for whole `Request`s. They reach the scheduler together."""
        answers: dict[tuple[str, int], Output] = {}
        ended: queue.SimpleQueue[Output] = queue.SimpleQueue()

        def sink(piece: Output) -> None:
            key = piece.request_id, piece.index
            if key not in answers:
                answers[key] = Output(*key, piece.prompt_tokens)
            answers[key].extend(piece)
            if piece.finish_reason:
                ended.put(piece)

        prompts = self.engine.submit(requests, sink, bounded=False)
        try:
            last_pieces = [ended.get() for request in requests for _ in range(request.params.n)]
        except BaseException:
            for request in requests:
                self.engine.abort(request.request_id, sink, caller=request.caller)
            raise
        results = []
        for request, prompt in zip(requests, prompts, strict=True):
            outputs = [answers[request.request_id, index] for index in range(request.params.n)]
            first = {field.name: getattr(outputs[0], field.name) for field in fields(Output)}
            text = request.prompt if isinstance(request.prompt, str) else None
            results.append(Result(**first, prompt=text, prompt_token_ids=prompt, outputs=outputs))
        errors = [piece.error for piece in last_pieces if piece.error]
        if errors:
            if isinstance(errors[0], GenerationError):
                errors[0].results = results
            raise errors[0]
        return results

    async def stream(self, prompt: Prompt, sampling_params: SamplingParams | None = None) -> AsyncIterator[Output]:
        """Yield what each round adds to the answer. Closing the iterator or cancelling its task aborts it."""
        request = Request(prompt, self.default_params() if sampling_params is None else sampling_params)
        async with aclosing(stream_request(self.engine, request)) as pieces:
            async for piece in pieces:
                yield piece

    def default_params(self, **overrides: Any) -> SamplingParams:
        """The sampling settings of the model's generation_config.json, with `overrides` on top."""
        return SamplingParams.from_mapping({**self.engine.config.model.default_sampling, **overrides})

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
