"""The parts that keep the engine loaded with requests of mixed lengths: on one device, and in a simulated pipeline."""

import time
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any

from enfilade.launch.tools.bench.baseline import time_continuous_batching
from enfilade.launch.tools.bench.idle import profile
from enfilade.launch.tools.bench.pipeline.measure import measure_stages
from enfilade.launch.tools.bench.pipeline.run import simulate
from enfilade.launch.tools.bench.pipeline.times import StageTimes
from enfilade.launch.tools.bench.suite.figures import Figure, Measured, Sizes
from enfilade.launch.tools.bench.suite.text import stand_in_tokenizer
from enfilade.launch.tools.bench.workload import Job, mixed_jobs
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.llm import LLM
from enfilade.runtime.loader.model_info import read_model_info

_WAVES = 6
"""A simulation has this many requests for each row."""


def throughput(sizes: Sizes) -> Measured:
    options = sizes.dense.options(max_num_seqs=sizes.rows)
    jobs = _jobs(sizes, sizes.rows)
    # The warm-up has the same lengths, since attention may plan for each, and other tokens, to miss the prefix cache.
    same_lengths = [Job([token // 2 for token in job.prompt], job.answer) for job in jobs]
    with stand_in_tokenizer(sizes.dense) as tokenizer, LLM(**vars(options) | {"tokenizer": tokenizer}) as llm:
        _generate(llm, same_lengths)
        ours = _generate(llm, jobs)
    theirs, attention = time_continuous_batching(resolve(options), jobs, same_lengths)
    tokens, work = sum(job.answer for job in jobs), f"{sizes.dense.name}, {len(jobs)} requests of mixed lengths"
    against = f"transformers' continuous batching, with {attention.removeprefix('paged|')}"
    details = {"prompt_tokens": sum(len(job.prompt) for job in jobs), "output_tokens": tokens, "seconds": ours}
    return [Figure(work, tokens / ours, "tokens/s", 3, against, tokens / theirs, at_least=True)], details


def idle(sizes: Sizes) -> Measured:
    options, jobs = sizes.dense.options(max_num_seqs=sizes.rows), _jobs(sizes, sizes.rows)
    with stand_in_tokenizer(sizes.dense) as tokenizer, LLM(**vars(options) | {"tokenizer": tokenizer}) as llm:
        _generate(llm, _jobs(sizes, sizes.rows, answer=4, seed=1))
        details = profile(partial(_generate, llm, jobs))
    return [Figure(f"The GPU's idle time on those {len(jobs)} requests", 100 * details["idle"], "%", 5)], details


def stages(sizes: Sizes) -> Measured:
    return [], measure_stages(_drafting(sizes), sizes.short_context // 2)._asdict()


def pipeline(sizes: Sizes, times: StageTimes) -> Measured:
    figures, details, jobs = [], {}, _jobs(sizes, _WAVES * sizes.rows)
    with stand_in_tokenizer(sizes.dense) as tokenizer:
        for count in (2, 4):
            runs = simulate(_drafting(sizes, pp=count, tokenizer=tokenizer), times, jobs)
            details[str(count)] = dict(zip(("even", "balanced"), runs, strict=True))
            work = f"Simulation: how busy {count} stages of {', '.join(map(str, runs[-1]['layers']))} layers are"
            figures.append(Figure(work, 100 * fmean(runs[-1]["busy"]), "%", 90, at_least=True))
    return figures, details


def _drafting(sizes: Sizes, **options: Any) -> EngineOptions:
    """The draft length is fixed, since an automatic one may be zero under load."""
    drafter = {"model": str(sizes.drafter.folder), "num_speculative_tokens": sizes.drafts}
    limits = {"max_num_seqs": sizes.rows, "max_num_batched_tokens": sizes.step_tokens}
    return sizes.dense.options(speculative_config=drafter, **limits, **options)


def _jobs(sizes: Sizes, count: int, answer: int | None = None, seed: int = 0) -> list[Job]:
    vocab_size = read_model_info(str(sizes.dense.folder), None).vocab_size
    return mixed_jobs(count, vocab_size, sizes.short_context, answer or sizes.answer, seed)


def _generate(llm: LLM, jobs: Sequence[Job]) -> float:
    prompts, params, start = [job.prompt for job in jobs], [job.params for job in jobs], time.perf_counter()
    llm.generate(prompts, params)
    return time.perf_counter() - start
