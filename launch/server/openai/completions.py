"""`/v1/completions`."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from enfilade.launch.server.openai.body import check
from enfilade.launch.server.openai.errors import Refusal
from enfilade.launch.server.openai.exchange import Exchange
from enfilade.launch.server.openai.logprobs import Columns
from enfilade.launch.server.openai.protocol import CompletionBody
from enfilade.launch.server.openai.sampling import sampling_params
from enfilade.launch.server.openai.served_model import ServedModel
from enfilade.runtime.driver.requests import check_logprob_count
from enfilade.runtime.replicas.client import EngineClient, max_running
from enfilade.runtime.results import Output
from enfilade.runtime.sampling.params import SamplingParams


class Completions(Exchange):
    PREFIX = "cmpl"
    OBJECT = "text_completion"
    CHUNK = "text_completion"

    def __init__(self, body: CompletionBody, served: ServedModel) -> None:
        engine = served.engine
        self._only_echo = body.echo and body.asked_max_tokens == 0
        params = _params(body, served, self._only_echo)
        prompts = []
        self._echoes: list[str] = []
        for prompt in _prompts(body.prompt, params.n, engine):
            is_text = isinstance(prompt, str)
            ids = served.encode(prompt, body.add_special_tokens, params) if is_text else prompt
            if not isinstance(ids, list):
                check.refuse("prompt", "a list of token ids", ids)
            kept = served.fit("prompt", ids, params, reserves_answer=body.asked_max_tokens is not None)
            kept = check.ids("prompt", kept, engine.config.model.vocab_size)
            prompts.append(kept)
            if body.echo and is_text and len(kept) == len(ids):
                self._echoes.append(prompt)
            elif body.echo:
                self._echoes.append(engine.tokenizer.decode(kept) if engine.tokenizer else "")
        check_logprob_count(params, list(map(len, prompts)), engine.config, served.max_model_len)
        super().__init__(body, served, prompts, params)
        spelling = self._spelling
        self._columns: dict[int, Columns] = defaultdict(lambda: Columns(spelling, params.skip_special_tokens))

    def _counted(self, output: Output, whole: bool) -> dict[str, Any]:
        if self._only_echo:  # Drop the one token that the engine had to generate.
            output = replace(output, token_ids=[], text="", logprobs=[], finish_reason="length", stop_reason=None)
        return super()._counted(output, whole)

    def _choice(self, index: int, output: Output, first: bool, whole: bool) -> dict[str, Any]:
        echo = self._echoes[index // self._params.n] if first and self._echoes else ""
        logprobs = None
        if self._params.logprobs is not None:
            echoed = output.prompt_logprobs if self._echoes else None
            logprobs = self._columns[index].of(output.logprobs or (), echoed or (), echo)
        text = echo + output.text
        choice = {"index": index, "text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}
        return choice | self._prompt_fields(index, output) if first else choice


def _params(body: CompletionBody, served: ServedModel, only_echo: bool) -> SamplingParams:
    top = body.logprobs
    if isinstance(top, bool):
        top = 1 if top else None
    overrides = {"logprobs": top}
    if body.echo and body.prompt_logprobs is None:
        overrides["prompt_logprobs"] = top
    if only_echo:  # The engine generates one token at least.
        overrides["max_tokens"] = 1
    return sampling_params(body, served, default_max_tokens=16, **overrides)


def _prompts(prompt: Any, n: int, engine: EngineClient) -> list[Any]:
    """The prompts in a body's `prompt`, which is a string, a list of ids, or a list of either."""
    if not isinstance(prompt, str | list):
        check.refuse("prompt", "a string, a list of token ids, or a list of either", prompt)
    is_batch = isinstance(prompt, list) and len(prompt) > 0 and isinstance(prompt[0], str | list)
    prompts: Any = prompt if is_batch else [prompt]
    count = len(prompts) * n
    most = max_running(engine) + engine.config.options.max_queued_requests
    if count > most:
        raise Refusal(f"{count} answers are asked for, and the engine never holds more than {most}", param="prompt")
    return prompts
