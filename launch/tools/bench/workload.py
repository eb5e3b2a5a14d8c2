"""Chooses lengths: mixed ones, or those with which a whole batch decodes together."""

import math
import random
from typing import NamedTuple

from enfilade.runtime.checks import Checks
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.driver.seqs import Capacity
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.sampling.params import SamplingParams

DEFAULT_CONTEXT = 4096


class Job(NamedTuple):
    prompt: list[int]
    answer: int
    """The answer's length in tokens."""

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(temperature=0, max_tokens=self.answer, ignore_eos=True)


def mixed_jobs(count: int, vocab_size: int, prompt: int, answer: int, seed: int = 0) -> list[Job]:
    """Prompt lengths are log-uniform from `prompt` / 64 up, and answer lengths are uniform from `answer` / 16 up."""
    draw = random.Random(seed)
    lengths = [(prompt / 64 ** draw.random(), draw.uniform(answer / 16, answer)) for _ in range(count)]
    return [Job(draw.choices(range(vocab_size), k=max(round(p), 1)), max(round(a), 1)) for p, a in lengths]


def head_start(config: EngineConfig, batch: int, context: int) -> int:
    """The most tokens that the first row can decode while the others' prompts are still being read."""
    budget, width = config.max_num_batched_tokens, config.max_drafts + 1
    if batch == 1:
        return 0
    if batch * width >= budget:
        raise ConfigError(f"a batch of {batch} needs --max-num-batched-tokens above {batch * width}, not {budget}")
    prefill_budget = budget - batch * width
    full_steps = 0 if batch * context <= budget else math.ceil((batch - 1) * context / prefill_budget)
    # A pipeline reads the last prompts in shrinking shares, which at least halve with each trip.
    stages = config.options.pipeline_parallel_size
    trips = (min(batch * context, stages * budget) // 1024).bit_length() if stages > 1 else 0
    return width * (full_steps + trips)


def fit_context(config: EngineConfig, max_model_len: int, batch: int, asked: int | None, output_len: int) -> int:
    """The prompt length for batches of up to `batch` rows. Only the default is ever shortened."""
    Checks(ConfigError).integer("--output-len", output_len, 2 * (config.max_drafts + 1) + 1)
    if batch > config.max_num_seqs:
        raise ConfigError(f"a batch of {batch} needs --max-num-seqs of at least that, not {config.max_num_seqs}")
    for context in [asked] if asked else range(DEFAULT_CONTEXT, 0, -1):
        answer = output_len + head_start(config, batch, context)
        if context + answer <= max_model_len:
            return context
    raise ConfigError(
        f"a prompt of {context} tokens and an answer of {answer} do not fit in max_model_len, {max_model_len}; "
        "lower --context-len or --output-len"
    )


def check_capacity(capacity: Capacity, batch: int, length: int) -> None:
    """Refuse a batch of rows of `length` tokens in which some would wait, or be preempted."""
    # The scheduler admits a request only if each KV cache group has a page left for each one that already runs.
    pages = batch * capacity.pages_for(length) + (batch - 1) * capacity.groups.total
    if batch > capacity.max_num_seqs:
        raise ConfigError(f"a batch of {batch} does not fit: memory holds {capacity.max_num_seqs} rows")
    if pages > capacity.num_pages:
        raise ConfigError(
            f"a batch of {batch} needs KV for {capacity.tokens_in(pages)} tokens, and the cache holds "
            f"{capacity.tokens_in(capacity.num_pages)}; lower --batch-sizes or --context-len"
        )
