"""The byte floor: the bytes that a step must read, and the speed at which the device can move them."""

import math
import time
from functools import cache
from typing import NamedTuple

import psutil
import torch

from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.inventory import contents, tensor_bytes
from enfilade.runtime.layers.moe import FusedMoE
from enfilade.runtime.loader.weights import Survey
from enfilade.runtime.rank.stage import Stage

_TABLES = ("embed_tokens.weight", "embed.weight", "head.weight", "markov_w1.weight", "_codebook", "tid2eid", ".ape")


class StepBytes(NamedTuple):
    weights: int
    cache: int


def step_bytes(config: EngineConfig, batch: int, context: float) -> StepBytes:
    """The bytes on the critical path between two rounds of a request, with `context` tokens in each request.

    Stages run in turn, so they add up. A stage's shards run at once, so the largest counts. The other microbatches
    are in other stages meanwhile, so only the KV cache of the request's own microbatch counts.
    """
    pp, tp = config.options.pipeline_parallel_size, config.options.tensor_parallel_size
    rows = batch / min(batch, pp)
    stages = [
        max((rank_bytes(config, stage * tp + shard, rows, context) for shard in range(tp)), key=sum)
        for stage in range(pp)
    ]
    return StepBytes(*map(sum, zip(*stages, strict=True)))


def rank_bytes(config: EngineConfig, rank: int, rows: float, context: float) -> StepBytes:
    mesh, dtype = Mesh(config.parallel_state(rank)), getattr(torch, config.dtype)
    survey = Survey(dtype)
    stage = Stage.build(config, mesh, survey)
    # A step reads only a few rows of an embedding table, but all of an LM head. A drafter may read that head again.
    owners = [owner for owner in (stage.model, stage.drafter) if owner]
    heads = [owner.head for owner in owners if hasattr(owner, "head")]
    weights = survey.bytes - sum(size for name, size in survey.sizes.items() if name.endswith(_TABLES))
    weights += sum(head.own_bytes for head in heads)
    tokens = math.ceil(rows) * (config.max_drafts + 1)
    for layer in contents(stage, FusedMoE):
        experts, own = layer.experts, len(mesh.parallel.experts(layer.experts.total))
        chosen = busiest_group(experts.total, mesh.parallel.ep, layer.router.top_k, tokens)
        routed = tensor_bytes((experts.w13, experts.w2, experts.w13_bias, experts.w2_bias))
        weights -= round(routed * (1 - chosen / own))
    return StepBytes(weights, round(rows * sum(o.cache_bytes(context, config.options.block_size) for o in owners)))


@cache
def busiest_group(experts: int, groups: int, top_k: int, tokens: int) -> float:
    """How many experts of the busiest group some token chooses, on average, if all choices are as likely."""
    if groups == 1:
        return experts * (1 - (1 - top_k / experts) ** tokens)
    trials = max(8192 // tokens, 4)
    choices = torch.rand(trials, tokens, experts, generator=torch.Generator().manual_seed(0)).topk(top_k).indices
    chosen = torch.zeros(trials, experts).scatter_(1, choices.flatten(1), 1)
    return float(torch.stack([group.sum(1) for group in chosen.tensor_split(groups, dim=1)]).amax(0).mean())


def copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written in a second, at best, by copies far larger than any cache."""
    on_gpu = device == "cuda"
    free = torch.cuda.mem_get_info()[0] if on_gpu else psutil.virtual_memory().available
    size, copies = (2**31, 10) if on_gpu else (2**29, 1)
    source = torch.arange(min(size, free // 4) // 4, dtype=torch.int32, device=device)
    target = source.clone()

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def seconds() -> float:
        start = now()
        for _ in range(copies):
            target.copy_(source)
        return now() - start

    return 2 * copies * source.nbytes / min(seconds() for _ in range(8))
