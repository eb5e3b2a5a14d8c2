"""Times transformers with its defaults: eager decoding with a growing cache, and its continuous batching."""

import inspect
import time
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import Any

import torch

from enfilade.launch.tools.bench.workload import Job
from enfilade.launch.tools.device import release_memory
from enfilade.launch.tools.transformers_model import load_transformers
from enfilade.parallel.executor.group import describe
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.errors import EnfiladeError

_MOST_STEPS = 32


def time_transformers(
    config: EngineConfig, batches: Sequence[int], context: int, output_len: int
) -> tuple[dict[int, dict[str, float]], str | None]:
    """Timings by batch size, and why some are absent. A failure here must not cost the engine's results."""
    timings, failure, steps = {}, None, min(output_len - 1, _MOST_STEPS)
    try:
        model = load_transformers(config, config.dtype, config.device)
        for batch in sorted(batches):
            prompts = torch.randint(config.model.vocab_size, (batch, context), device=config.device)
            _decode(model, prompts, steps)  # Warms up every length, since attention may plan for each.
            arrivals = _decode(model, prompts, steps)
            step = median(after - before for before, after in pairwise(arrivals))
            timings[batch] = {"step_ms": 1e3 * step, "first_token_ms": 1e3 * arrivals[0]}
    except Exception as error:
        failure = f"Not every batch was timed in transformers, which {describe(error)}"
    model = None
    release_memory(config.device)
    return timings, failure


@torch.no_grad()
def _decode(model: Any, ids: torch.Tensor, steps: int) -> list[float]:
    """The seconds after which the first token, and each of `steps` more, was on the host."""
    from transformers import DynamicCache

    # The argument's name depends on the release of transformers.
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = {keyword: DynamicCache(config=model.config)}
    ids[0, 0].item()  # Waits for the device.
    arrivals, start = [], time.perf_counter()
    for _ in range(steps + 1):
        ids = model(input_ids=ids, use_cache=True, logits_to_keep=1, **cache).logits.argmax(-1)
        ids.tolist()
        arrivals.append(time.perf_counter() - start)
    return arrivals


def time_continuous_batching(config: EngineConfig, jobs: Sequence[Job], warm_up: Sequence[Job]) -> tuple[float, str]:
    """The seconds for `jobs`, and the attention that it chose."""
    from transformers import GenerationConfig

    model = load_transformers(config, config.dtype, config.device)
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=max(job.answer for job in jobs))
    with model.continuous_batching_context_manager(generation_config=greedy) as manager:
        _serve(manager, warm_up)
        return _serve(manager, jobs), model.config._attn_implementation


def _serve(manager: Any, jobs: Sequence[Job]) -> float:
    start = time.perf_counter()
    wanted = {manager.add_request(job.prompt, max_new_tokens=job.answer): job.answer for job in jobs}
    while wanted:
        if (result := manager.get_result(timeout=1)) is None:
            if not manager.is_running():
                raise EnfiladeError("transformers' continuous batching stopped")
            continue
        count, answer = len(result.generated_tokens), wanted.pop(result.request_id)
        if count != answer:
            raise EnfiladeError(f"transformers gave {count} of an answer's {answer} tokens: {result.error}")
    return time.perf_counter() - start
