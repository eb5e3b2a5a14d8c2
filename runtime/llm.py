"""`LLM`: the engine for Python programs."""

import os
import queue
import sys
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from copy import deepcopy
from dataclasses import fields, replace
from typing import Any, Self

from tqdm.auto import tqdm

from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.chat.token_limit import TokenLimit
from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.driver.streams import stream_request
from enfilade.runtime.errors import GenerationError, InvalidRequest
from enfilade.runtime.prompts import Messages, Prompt, conversation_batch, one_each, prompt_batch, to_request
from enfilade.runtime.replicas.start import start_engines_here
from enfilade.runtime.results import Output, Result
from enfilade.runtime.sampling.params import SamplingParams

UseTqdm = bool | Callable[..., Any] | None
Params = SamplingParams | Sequence[SamplingParams] | None
_check = Checks(InvalidRequest)


class LLM:
    """A model on its ranks. `options` are the fields of `EngineOptions`, `pp` and `tp`, and vLLM's usual keywords.

    The ranks end with `close`, with a `with` block, or once nothing refers to this object.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        chat_template: str | os.PathLike[str] | None = None,
        reasoning_parser: str | None = None,
        **options: Any,
    ) -> None:
        template = None if chat_template is None else os.fspath(chat_template)
        self._chat_settings = ChatSettings(template, reasoning_parser=reasoning_parser or None)
        self._users_tokenizer: Any = None
        self.engine = start_engines_here(EngineOptions.from_keywords(model, **options))
        weakref.finalize(self, self.engine.close_soon)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = None,
        lora_request: None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[Result]:
        """A result for each prompt, in order. A prompt is a text, a list of ids, a `TextPrompt` or a `TokensPrompt`.

        `sampling_params` and `priority` are one for all or one for each. With no params, the model's defaults apply.
        """
        _refuse_lora(lora_request)
        batch = prompt_batch(prompts)
        params = self._params_for(sampling_params, len(batch))
        priorities = self._priorities_for(priority, len(batch))
        return self._run(list(map(to_request, batch, params, priorities)), use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = None,
        lora_request: None = None,
        *,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Result]:
        """Like `generate`, for one conversation or a list of them. As in vLLM, reasoning and calls stay in the text.

        `chat_template_content_format` has no effect: messages take the form that the template reads.
        """
        _refuse_lora(lora_request)
        _check.choice("chat_template_content_format", chat_template_content_format, ("auto", "string", "openai"))
        tokenizer = self._tokenizer()
        settings = replace(self._chat_settings, template=chat_template) if chat_template else self._chat_settings
        batch = conversation_batch(messages)
        all_params = self._params_for(sampling_params, len(batch))
        priorities = self._priorities_for(priority, len(batch))
        requests = []
        for conversation, params, own_priority in zip(batch, all_params, priorities, strict=True):
            turn = tokenizer.open_chat(
                conversation,
                tools=tools,
                template_kwargs=chat_template_kwargs,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                settings=settings,
                limit=TokenLimit(self.engine.capacity.max_model_len, params),
            )
            requests.append(Request(turn.ids, turn.params(params), priority=own_priority))
        results = self._run(requests, use_tqdm)
        for result in results:
            result.prompt = tokenizer.decode(result.prompt_token_ids)
        return results

    def run(self, requests: Sequence[Request]) -> list[Result]:
        """Like `generate`, for whole `Request`s. They reach the scheduler together."""
        return self._run([replace(request, params=_checked(request.params)) for request in requests], use_tqdm=False)

    async def stream(self, prompt: Prompt, sampling_params: SamplingParams | None = None) -> AsyncIterator[Output]:
        """Yield what each round adds to the answer. Closing the iterator or cancelling its task aborts it."""
        params = self.default_params() if sampling_params is None else _checked(sampling_params)
        async with aclosing(stream_request(self.engine, to_request(prompt, params))) as pieces:
            async for piece in pieces:
                yield piece

    def default_params(self, **overrides: Any) -> SamplingParams:
        """The sampling settings of the model's generation_config.json, with `overrides` on top."""
        return SamplingParams.from_mapping({**self.engine.config.model.default_sampling, **overrides})

    def get_default_sampling_params(self) -> SamplingParams:
        return self.default_params()

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers has it. It is a copy, so a change to it leaves the engine's alone."""
        if self._users_tokenizer is None:
            self._users_tokenizer = deepcopy(self._tokenizer().hf)
        return self._users_tokenizer

    def reset_prefix_cache(self) -> bool:
        """Later requests find nothing that is cached now. Unlike vLLM's, it cannot fail."""
        self.engine.reset_prefix_cache()
        return True

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tokenizer(self) -> Tokenizer:
        if self.engine.tokenizer is None:
            raise InvalidRequest("the model has no tokenizer; give one with the option tokenizer")
        return self.engine.tokenizer

    def _params_for(self, given: Params, count: int) -> Sequence[SamplingParams]:
        if isinstance(given, list | tuple):
            return one_each("sampling params", [_checked(params) for params in given], count)
        return [self.default_params() if given is None else _checked(given)] * count

    def _priorities_for(self, given: int | Sequence[int] | None, count: int) -> Sequence[int]:
        """As in vLLM's `LLM`, they count only under the policy "priority"."""
        priorities = one_each("priorities", 0 if given is None else given, count)
        return priorities if self.engine.config.options.scheduling_policy == "priority" else [0] * count

    def _progress_bar(self, use_tqdm: UseTqdm, prompts: int) -> Any:
        """By default there is one only on a terminal, unless `show_progress` is off."""
        if callable(use_tqdm):
            return use_tqdm(total=prompts, desc="Processed prompts")
        if use_tqdm is None:
            use_tqdm = self.engine.config.options.show_progress and sys.stderr.isatty()
        return tqdm(total=prompts, desc="Processed prompts", dynamic_ncols=True) if use_tqdm else None

    def _run(self, requests: Sequence[Request], use_tqdm: UseTqdm) -> list[Result]:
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
            last_pieces = _await_answers(requests, ended, self._progress_bar(use_tqdm, len(requests)))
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


def _checked(params: Any) -> SamplingParams:
    """A copy, since the caller may have set a field, and may again while the request runs."""
    if not isinstance(params, SamplingParams):
        _check.refuse("params", "SamplingParams", params)
    return params.clone()


def _refuse_lora(lora_request: object) -> None:
    if lora_request is not None:
        raise InvalidRequest("lora_request is not supported; merge the adapter into the checkpoint")


def _await_answers(requests: Sequence[Request], ended: queue.SimpleQueue[Output], bar: Any) -> list[Output]:
    """The last piece of every answer. The bar counts the prompts that have all of theirs."""
    unfinished = {request.request_id: request.params.n for request in requests}
    last_pieces = []
    try:
        for _ in range(sum(request.params.n for request in requests)):
            piece = ended.get()
            last_pieces.append(piece)
            unfinished[piece.request_id] -= 1
            if bar is not None and not unfinished[piece.request_id]:
                bar.update(1)
    finally:
        if bar is not None:
            bar.close()
    return last_pieces
