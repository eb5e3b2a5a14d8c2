"""One run of the bench: the bandwidth, the engine at each batch size, and then the baseline."""

import platform
import random
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from statistics import median, median_low
from typing import Any

import torch

from enfilade.launch.output import progress
from enfilade.launch.tools.bench.baseline import time_transformers
from enfilade.launch.tools.bench.timing import run_batch, summarise
from enfilade.launch.tools.bench.workload import check_capacity, fit_context, head_start
from enfilade.launch.tools.device import device_name, release_memory
from enfilade.launch.tools.floor import copy_bandwidth, step_bytes
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.llm import LLM

FORMAT, VERSION = "enfilade-bench", 1
_WARM_UP_TOKENS, _HIT_REPEATS = 16, 3


def run_bench(
    options: EngineOptions,
    batches: Sequence[int],
    context_len: int | None,
    output_len: int,
    transformers: bool,
    *,
    hits: bool = False,
) -> dict[str, Any]:
    """The report, as it is written to JSON."""
    if hits and not options.enable_prefix_caching:
        raise ConfigError("--prefix-hit needs the prefix cache, which is off")
    config, largest = resolve(options), max(batches)
    fit_context(config, config.max_model_len, largest, context_len, output_len)  # Refuses before the ranks load.
    if config.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("the bench measures a GPU's bandwidth for its floor, so run it on a node that has one")
    bandwidth = copy_bandwidth(config.device)
    release_memory(config.device)
    with LLM(**vars(options)) as llm:
        capacity = llm.engine.capacity
        context = fit_context(config, capacity.max_model_len, largest, context_len, output_len)
        check_capacity(capacity, largest, context + output_len + head_start(config, largest, context))
        results = [time_batch(llm.engine, batch, context, output_len, bandwidth, hits) for batch in batches]
    notes = caveats(config)
    if transformers:
        progress(options.show_progress, "Timing transformers")
        timings, failure = time_transformers(config, batches, context, output_len)
        results = [result | {"transformers": timings.get(result["batch_size"])} for result in results]
        if failure:
            notes.append(failure)
    resolved = {name: getattr(capacity, name) for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens")}
    resolved |= {"expert_parallel_size": options.expert_groups, "block_size": capacity.page_size}
    return {
        "format": FORMAT,
        "version": VERSION,
        "device": device_name(config.device),
        "versions": versions(),
        "options": vars(options) | resolved | {"dtype": config.dtype, "device": config.device},
        "context_len": context,
        "output_len": output_len,
        "copy_bytes_per_s": bandwidth,
        "results": results,
        "notes": notes,
    }


def caveats(config: EngineConfig) -> list[str]:
    notes = []
    if config.ranks_per_gpu > 1:
        notes.append("Ranks take turns on a shared GPU, so these times mean nothing.")
    if config.device == "cpu" and config.num_ranks > 1:
        notes.append("CPU ranks share one memory, and the floor assumes that each has its own.")
    if config.speculative:
        notes.append("A step is a round of drafts. Tokens a step on random prompts say nothing about real text.")
    return notes


def time_batch(
    engine: Engine, batch: int, context: int, output_len: int, bandwidth: float, hits: bool = False, **sampling: Any
) -> dict[str, Any]:
    """One entry of the report's results."""
    progress(engine.config.options.show_progress, f"Timing a batch of {batch}")
    generator, lead = random.Random(batch), head_start(engine.config, batch, context)
    run_batch(engine, batch, context, lead + min(output_len, _WARM_UP_TOKENS), generator, **sampling)
    same_prompts = copy(generator)
    timing = summarise(run_batch(engine, batch, context, lead + output_len, generator, **sampling), context)
    hit = _time_hit(engine, batch, context, same_prompts) if hits else None
    # The byte floor is that of the median step, which with an automatic draft length may run no drafter.
    config = engine.config if timing.drafting_share >= 0.5 else replace(engine.config, speculative=None)
    read = step_bytes(config, batch, timing.mean_context)
    floor_ms = 1e3 * sum(read) / bandwidth
    floor = {"weight_bytes": read.weights, "cache_bytes": read.cache, "floor_ms": floor_ms}
    ratio = timing.step_ms / floor_ms
    return {"batch_size": batch, **timing._asdict(), **floor, "ratio": ratio, "hit": hit, "transformers": None}


def _time_hit(engine: Engine, batch: int, context: int, generator: random.Random) -> dict[str, float]:
    """Send the last batch's prompts again. The figures are the median row's of a few times."""
    runs = [run_batch(engine, batch, context, 1, copy(generator), cached=True) for _ in range(_HIT_REPEATS)]
    firsts = [row[0] for rows in runs for row in rows]
    return {
        "first_token_ms": 1e3 * median(first.seconds for first in firsts),
        "cached_tokens": median_low(first.cached for first in firsts),
    }


def versions() -> dict[str, str | None]:
    def installed(package: str) -> str | None:
        try:
            return version(package)
        except PackageNotFoundError:
            return None

    packages = {package: installed(package) for package in ("enfilade", "torch", "triton", "transformers")}
    return packages | {"cuda": torch.version.cuda, "python": platform.python_version()}
