"""Times real prompts, whose answers end where the model ends them. A batch is a number of requests kept in flight."""

import queue
import time
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median, median_low

from enfilade.launch.tools.bench.prompt_file import Prompt
from enfilade.launch.tools.bench.timing import Arrival, Timing, arrival_of
from enfilade.runtime.chat.tokenizer import Tokenizer, load_tokenizer
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.errors import ConfigError, InvalidRequest
from enfilade.runtime.replicas.client import EngineClient
from enfilade.runtime.results import Output, PositionCounts
from enfilade.runtime.sampling.params import SamplingParams

_WARM_UP_TOKENS = 16


def encode_prompts(config: EngineConfig, prompts: Sequence[Prompt], output_len: int) -> list[list[int]]:
    """Text becomes a user's message if the model has a chat template, since that is what drafters are trained on."""
    tokenizer = load_tokenizer(config) if any(prompt.ids is None for prompt in prompts) else None
    encoded = []
    for prompt in prompts:
        try:
            ids = _encode(prompt, tokenizer)
            if not all(0 <= token < config.model.vocab_size for token in ids):
                raise InvalidRequest(f"token ids must be from 0 to {config.model.vocab_size - 1}")
            if len(ids) + output_len > config.max_model_len:
                raise InvalidRequest(
                    f"its {len(ids)} tokens and an answer of {output_len} do not fit in max_model_len, "
                    f"{config.max_model_len}"
                )
        except InvalidRequest as error:
            raise ConfigError(f"{prompt.place}: {error}") from None
        encoded.append(ids)
    return encoded


def _encode(prompt: Prompt, tokenizer: Tokenizer | None) -> list[int]:
    if prompt.ids is not None:
        return prompt.ids
    if tokenizer is None:
        raise InvalidRequest("the model has no tokenizer; give one with --tokenizer, or give token ids")
    if prompt.text is not None and not tokenizer.has_chat_format:
        return tokenizer.encode(prompt.text)
    return tokenizer.open_chat(prompt.messages or [{"role": "user", "content": prompt.text}]).ids


def time_prompts(engine: EngineClient, prompts: Sequence[list[int]], batch: int, output_len: int) -> Timing:
    _serve(engine, prompts[:batch], batch, min(output_len, _WARM_UP_TOKENS))
    return summarise_requests(*_serve(engine, prompts, batch, output_len), [len(prompt) for prompt in prompts])


def _serve(
    engine: EngineClient, prompts: Sequence[list[int]], batch: int, max_tokens: int
) -> tuple[list[float], list[list[Arrival]]]:
    """When each request was sent, and what arrived for it and when."""
    requests = [Request(prompt, SamplingParams(temperature=0, max_tokens=max_tokens)) for prompt in prompts]
    rows: dict[str, list[Arrival]] = {request.request_id: [] for request in requests}
    ended: queue.SimpleQueue[Output] = queue.SimpleQueue()

    def sink(piece: Output) -> None:
        row = rows[piece.request_id]
        row.append(arrival_of(piece, row, start))
        if piece.finish_reason:
            ended.put(piece)

    engine.reset_prefix_cache()
    start, sent = time.perf_counter(), [0.0] * batch
    engine.submit(requests[:batch], sink, bounded=False)
    for _ in requests:
        if error := ended.get().error:
            raise error
        if len(sent) < len(requests):
            sent.append(time.perf_counter() - start)
            engine.submit([requests[len(sent) - 1]], sink, bounded=False)
    return sent, list(rows.values())


def summarise_requests(sent: Sequence[float], rows: Sequence[Sequence[Arrival]], lengths: Sequence[int]) -> Timing:
    """Every step counts, also those beside a prefill and those after the batch has begun to drain."""
    steps = [(a, b, length) for row, length in zip(rows, lengths, strict=True) for a, b in pairwise(row)]
    if not steps:
        raise ConfigError("every answer ended with its first token, so there is no decoding to time")
    seconds, tokens = [b.seconds - a.seconds for a, b, _ in steps], [b.tokens - a.tokens for a, b, _ in steps]
    counts = PositionCounts()
    for _, arrival, _ in steps:
        counts.add(arrival.drafts, arrival.accepted)
    return Timing(
        step_ms=1e3 * median(seconds),
        mean_step_ms=1e3 * fmean(seconds),
        timed_steps=round(len(steps) / len(rows)),
        tokens_per_step=fmean(tokens),
        mean_context=fmean(length + a.tokens for a, _, length in steps),
        first_token_ms=1e3 * median(row[0].seconds - at for row, at in zip(rows, sent, strict=True)),
        decode_tokens_per_s=sum(tokens) / _decoding_seconds(rows),
        overall_tokens_per_s=sum(row[-1].tokens for row in rows) / max(row[-1].seconds for row in rows),
        drafting_share=fmean(b.drafts > 0 for _, b, _ in steps),
        accepted_by_position=counts.shares(),
        median_drafts=median_low(b.drafts for _, b, _ in steps),
    )


def _decoding_seconds(rows: Sequence[Sequence[Arrival]]) -> float:
    """For how long some request was between its first token and its last."""
    total = covered = 0.0
    for first, last in sorted((row[0].seconds, row[-1].seconds) for row in rows):
        total += max(last - max(first, covered), 0)
        covered = max(covered, last)
    return total
