"""The parts that time single steps: decoding against its byte floor, and prefill against cuBLAS."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import torch

from enfilade.launch.tools.bench.run import time_batch
from enfilade.launch.tools.bench.shard.clock import now
from enfilade.launch.tools.bench.shard.run import run_shard
from enfilade.launch.tools.bench.suite.figures import Figure, Measured, Sizes
from enfilade.launch.tools.bench.workload import Job, check_capacity, head_start
from enfilade.launch.tools.device import release_memory
from enfilade.launch.tools.floor import copy_bandwidth
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.inventory import contents
from enfilade.runtime.layers.embedding import VocabParallelEmbedding
from enfilade.runtime.layers.linear import Linear
from enfilade.runtime.llm import LLM
from enfilade.runtime.loader.weights import Survey
from enfilade.runtime.rank.stage import Stage

_PREFILLS = 7


def dense(sizes: Sizes) -> Measured:
    name, options = sizes.dense.name, sizes.dense.options(max_num_seqs=sizes.batch)
    with _timing(options, sizes.answer) as (llm, step):
        greedy, sampled = step(1, sizes.context), step(1, sizes.context, temperature=0.7, top_p=0.9)
        long = step(1, sizes.long_context)
        counts = [count for count in (1, 2, 4, 8, 16, 32) if count < sizes.batch] + [sizes.batch]
        batches = [step(count, sizes.short_context) for count in counts]
        prefill, matmuls = _prefill(llm, sizes.context)
    filtered = "The same with temperature 0.7 and top-p 0.9"
    figures = [
        _over_floor(f"{name}, batch 1 at {sizes.context:,} tokens", greedy, 1.30),
        Figure(filtered, sampled["mean_step_ms"], "ms", 1.05, "greedy", greedy["mean_step_ms"]),
        _over_floor(f"{name}, batch {sizes.batch} at {sizes.short_context:,} tokens", batches[-1], 1.40),
        _over_floor(f"{name}, batch 1 at {sizes.long_context:,} tokens", long, 1.40),
        Figure(f"{name}, prefill of {sizes.context:,} tokens", prefill, "ms", 1.45, "cuBLAS's matmuls", matmuls),
    ]
    return figures, {"greedy": greedy, "sampled": sampled, "long": long, "batches": batches}


def drafts(sizes: Sizes) -> Measured:
    drafter = {"model": str(sizes.drafter.folder)}
    options = sizes.dense.options(speculative_config=drafter, force_single_token_verify=True, max_num_seqs=1)
    with _timing(options, sizes.answer) as (llm, step):
        result, width = step(1, sizes.context), llm.engine.config.max_drafts + 1
    return [_over_floor(f"{sizes.dense.name}, a forced {width}-token {sizes.drafter.name} round", result, 1.55)], result


def moe(sizes: Sizes) -> Measured:
    with _timing(sizes.moe.options(max_num_seqs=1), sizes.answer) as (_, step):
        result = step(1, sizes.context)
    return [_over_floor(f"{sizes.moe.name}, batch 1 at {sizes.context:,} tokens", result, 2.0)], result


def deepseek(sizes: Sizes) -> Measured:
    (result,) = run_shard(sizes.deepseek.options(pp=2, tp=4), 4, 1, [sizes.context])["results"]
    work = f"{sizes.deepseek.name}, one last-stage rank of PP 2 x TP 4, without collectives"
    return [Figure(work, result["step_us"] / 1e3, "ms", 3.5, "the floor", result["floor_us"] / 1e3)], result


def _over_floor(work: str, result: dict[str, Any], bar: float) -> Figure:
    """It compares the mean step, not the median, so that a stall counts."""
    return Figure(work, result["mean_step_ms"], "ms", bar, "the floor", result["floor_ms"])


@contextmanager
def _timing(options: EngineOptions, answer: int) -> Iterator[tuple[LLM, Callable[..., dict[str, Any]]]]:
    """An engine, and a function that times its step at a batch size and a context."""
    config = resolve(options)
    bandwidth = copy_bandwidth(config.device)
    release_memory(config.device)

    def step(batch: int, context: int, **sampling: float) -> dict[str, Any]:
        check_capacity(llm.engine.capacity, batch, context + answer + head_start(config, batch, context))
        result = time_batch(llm.engine, batch, context, answer, bandwidth, False, **sampling)
        return result | {"context_len": context, "copy_bytes_per_s": bandwidth}

    with LLM(**vars(options)) as llm:
        yield llm, step


def _prefill(llm: LLM, tokens: int) -> tuple[float, float]:
    """Milliseconds for a new prompt's first token, and for its layers' matmuls alone. They take turns."""
    config, draw = llm.engine.config, random.Random(0)
    jobs = [Job(draw.choices(range(config.model.vocab_size), k=tokens), 1) for _ in range(_PREFILLS + 1)]
    matmuls, device = _matmuls(config, tokens), torch.device(config.device)

    def seconds(work: Callable[[], object]) -> float:
        time.sleep(0.1)  # Lets the GPU cool, so that one side's heat does not throttle the other.
        start = now(device)
        work()
        return now(device) - start

    pairs = [(seconds(partial(llm.generate, [job.prompt], job.params)), seconds(matmuls)) for job in jobs][1:]
    return 1e3 * median(ours for ours, _ in pairs), 1e3 * median(theirs for _, theirs in pairs)


def _matmuls(config: EngineConfig, tokens: int) -> Callable[[], object]:
    """Every matmul of a prefill but the LM head's, on random values. Matmuls of one shape share their tensors."""
    dtype = getattr(torch, config.dtype)
    stage = Stage.build(config, Mesh(config.parallel_state(0)), Survey(dtype))
    tables = [table.table for table in contents(stage, VocabParallelEmbedding)]
    shapes = [matrix.shape for layer in contents(stage, Linear) if layer not in tables for matrix in layer.matrices]
    draw = partial(torch.randn, dtype=dtype, device=config.device)
    tensors = {(n, k): (draw(tokens, k), draw(n, k).div_(k**0.5).T, draw(tokens, n)) for n, k in set(shapes)}
    return lambda: [torch.mm(x, weight, out=out) for x, weight, out in (tensors[n, k] for n, k in shapes)]
