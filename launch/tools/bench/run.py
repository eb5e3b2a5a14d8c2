"""One run of the bench: the bandwidth, the engine at each batch size, and then the baseline."""

import platform
import random
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from statistics import fmean, median, median_low
from typing import Any

import torch

from enfilade.launch.output import progress
from enfilade.launch.tools.bench.baseline import time_transformers
from enfilade.launch.tools.bench.prompt_file import Prompt
from enfilade.launch.tools.bench.real_prompts import encode_prompts, time_prompts
from enfilade.launch.tools.bench.timing import Timing, run_batch, summarise
from enfilade.launch.tools.bench.workload import check_capacity, fit_context, head_start
from enfilade.launch.tools.device import device_name, release_memory
from enfilade.launch.tools.floor import copy_bandwidth, step_bytes
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.driver.seqs import Capacity
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.llm import LLM
from enfilade.runtime.replicas.client import EngineClient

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
    bandwidth = _bandwidth(config)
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
    return _report(options, config, capacity, context, output_len, bandwidth) | {"results": results, "notes": notes}


def run_prompts(
    options: EngineOptions, batches: Sequence[int], prompts: Sequence[Prompt], output_len: int
) -> dict[str, Any]:
    """The report for real prompts. A drafter is compared with a second engine that has none."""
    config, largest = resolve(options), max(batches)
    if largest > len(prompts):
        raise ConfigError(f"a batch of {largest} needs at least that many prompts, not {len(prompts)}")
    if largest > config.max_num_seqs:
        raise ConfigError(f"a batch of {largest} needs --max-num-seqs of at least that, not {config.max_num_seqs}")
    ids = encode_prompts(config, prompts, output_len)
    bandwidth = _bandwidth(config)

    def time_all(options: EngineOptions, what: str) -> tuple[Capacity, list[Timing]]:
        with LLM(**vars(options)) as llm:
            check_capacity(llm.engine.capacity, 1, max(map(len, ids)) + output_len)
            check_capacity(llm.engine.capacity, largest, round(fmean(map(len, ids))) + output_len)
            timings = []
            for batch in batches:
                progress(options.show_progress, f"Timing {len(ids)} prompts{what}, {batch} at a time")
                timings.append(time_prompts(llm.engine, ids, batch, output_len))
            return llm.engine.capacity, timings

    capacity, timings = time_all(options, "")
    results = [_result(config, batch, timing, bandwidth) for batch, timing in zip(batches, timings, strict=True)]
    if config.speculative:
        release_memory(config.device)
        plain = replace(options, speculative_config=None, force_single_token_verify=False, trace_rounds=None)
        for result, ours, theirs in zip(results, timings, time_all(plain, " with no drafter")[1], strict=True):
            result["no_drafts"] = theirs._asdict()
            result["speed_up"] = ours.overall_tokens_per_s / theirs.overall_tokens_per_s
            result["decode_speed_up"] = ours.decode_tokens_per_s / theirs.decode_tokens_per_s
    report = _report(options, config, capacity, round(fmean(map(len, ids))), output_len, bandwidth)
    return report | {"prompts": len(ids), "results": results, "notes": caveats(config, real_prompts=True)}


def _bandwidth(config: EngineConfig) -> float:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("the bench measures a GPU's bandwidth for its floor, so run it on a node that has one")
    bandwidth = copy_bandwidth(config.device)
    release_memory(config.device)
    return bandwidth


def _report(
    options: EngineOptions, config: EngineConfig, capacity: Capacity, context: int, output_len: int, bandwidth: float
) -> dict[str, Any]:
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
    }


def caveats(config: EngineConfig, real_prompts: bool = False) -> list[str]:
    notes = []
    if config.ranks_per_gpu > 1:
        notes.append("Ranks take turns on a shared GPU, so these times mean nothing.")
    if config.device == "cpu" and config.num_ranks > 1:
        notes.append("CPU ranks share one memory, and the floor assumes that each has its own.")
    if config.speculative and not real_prompts:
        notes.append("A step is a round of drafts. Random prompts say nothing of acceptance: use --prompts for that.")
    if config.speculative and real_prompts and config.options.load_format == "dummy":
        notes.append("Random weights say nothing of acceptance.")
    return notes


def time_batch(
    engine: EngineClient,
    batch: int,
    context: int,
    output_len: int,
    bandwidth: float,
    hits: bool = False,
    **sampling: Any,
) -> dict[str, Any]:
    """One entry of the report's results."""
    progress(engine.config.options.show_progress, f"Timing a batch of {batch}")
    generator, lead = random.Random(batch), head_start(engine.config, batch, context)
    run_batch(engine, batch, context, lead + min(output_len, _WARM_UP_TOKENS), generator, **sampling)
    same_prompts = copy(generator)
    timing = summarise(run_batch(engine, batch, context, lead + output_len, generator, **sampling), context)
    hit = _time_hit(engine, batch, context, same_prompts) if hits else None
    return _result(engine.config, batch, timing, bandwidth) | {"hit": hit}


def _result(config: EngineConfig, batch: int, timing: Timing, bandwidth: float) -> dict[str, Any]:
    # The byte floor is that of the median step, which with an automatic draft length may run no drafter.
    config = config if timing.drafting_share >= 0.5 else replace(config, speculative=None)
    if config.speculative and config.speculative.autoregressive and timing.median_drafts:
        config = replace(config, speculative=replace(config.speculative, num_speculative_tokens=timing.median_drafts))
    read = step_bytes(config, batch, timing.mean_context)
    floor_ms = 1e3 * sum(read) / bandwidth
    floor = {"weight_bytes": read.weights, "cache_bytes": read.cache, "floor_ms": floor_ms}
    ratio = timing.step_ms / floor_ms
    return {"batch_size": batch, **timing._asdict(), **floor, "ratio": ratio, "hit": None, "transformers": None}


def _time_hit(engine: EngineClient, batch: int, context: int, generator: random.Random) -> dict[str, float]:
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
