"""`/v1/completions`."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from enfilade.launch.server.openai.body import Body, check
from enfilade.launch.server.openai.errors import Refusal
from enfilade.launch.server.openai.exchange import Exchange
from enfilade.launch.server.openai.logprobs import Columns
from enfilade.launch.server.openai.sampling import asked_max_tokens, constraint, fit, sampling_params
from enfilade.runtime.driver.requests import check_logprob_count
from enfilade.runtime.results import Output


class Completions(Exchange):
    PREFIX, OBJECT, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Body) -> None:
        engine, echo = body.engine, body.switch("echo")
        asked = asked_max_tokens(body)
        self._only_echo = echo and asked is not None and check.integer("max_tokens", asked, 0, 2**63 - 1) == 0
        top = body.get("logprobs")
        top = (1 if top else None) if isinstance(top, bool) else top  # Chat's spelling.
        params = sampling_params(
            body,
            default_max_tokens=16,
            logprobs=top,
            prompt_logprobs=body.get("prompt_logprobs", top if echo else None),
            structured_outputs=constraint(body),
            **({"max_tokens": 1} if self._only_echo else {}),
        )
        prompts, self._echoes = [], []
        for prompt in _prompts(body, params.n):
            is_text, vocab_size = isinstance(prompt, str), engine.config.model.vocab_size
            ids = body.encode(prompt, params) if is_text else prompt
            if not isinstance(ids, list):
                check.refuse("prompt", "a list of token ids", ids)
            prompts.append(kept := check.ids("prompt", fit(body, "prompt", ids, params), vocab_size))
            if echo and is_text and len(kept) == len(ids):
                self._echoes.append(prompt)
            elif echo:
                self._echoes.append(engine.tokenizer.decode(kept) if engine.tokenizer else "")
        check_logprob_count(params, list(map(len, prompts)), engine.config, engine.capacity.max_model_len)
        super().__init__(body, prompts, params)
        spelling = self._spelling
        self._columns: dict[int, Columns] = defaultdict(lambda: Columns(spelling, params.skip_special_tokens))

    def _counted(self, output: Output, whole: bool) -> dict[str, Any]:
        if self._only_echo:  # The engine makes one token at least.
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


def _prompts(body: Body, n: int) -> list[Any]:
    """A string, a list of ids, or a list of either."""
    prompt = body.needed("prompt")
    if not isinstance(prompt, str | list):
        check.refuse("prompt", "a string, a list of token ids, or a list of either", prompt)
    prompts = prompt if prompt and isinstance(prompt, list) and isinstance(prompt[0], str | list) else [prompt]
    most = body.engine.capacity.max_num_seqs + body.engine.config.options.max_queued_requests
    if (count := len(prompts) * n) > most:
        raise Refusal(f"{count} answers are asked for, and the engine never holds more than {most}", param="prompt")
    return prompts
