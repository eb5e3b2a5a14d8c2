"""The bytes of weights that a rank reads in a round. The pipeline's split, the byte floor and the automatic length all
take time to follow them."""

from collections import Counter
from functools import cache
from typing import NamedTuple

import torch

from enfilade.parallel.collectives import Mesh
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.inventory import contents, tensor_bytes
from enfilade.runtime.layers.moe import FusedMoE
from enfilade.runtime.loader.weights import Survey
from enfilade.runtime.rank.stage import Stage

_TABLES = ("embed_tokens.weight", "embed.weight", "head.weight", "markov_w1.weight", "_codebook", "tid2eid", ".ape")
"""A step reads only a few rows of these. An LM head is the exception, and is counted apart."""


class WeightReads(NamedTuple):
    layers: int
    """The target's, on this rank."""
    head: int
    taps: int
    """The drafter's projections of the tapped layers, which every step reads."""
    drafter_pass: int
    """The drafter's layers and the head that it picks from, be that its own or the target's."""

    def in_a_round(self, drafter_passes: int) -> int:
        return self.layers + self.head + self.taps + drafter_passes * self.drafter_pass


def weight_reads(config: EngineConfig, rank: int, rows: int | None) -> tuple[Stage, WeightReads]:
    """For a round of `rows` requests, and with the stage that was surveyed. With None, every expert is read."""
    parallel, survey = config.parallel_state(rank), Survey(getattr(torch, config.dtype))
    stage = Stage.build(config, Mesh(parallel), survey)
    return stage, surveyed_reads(config, parallel, stage, survey, rows)


def surveyed_reads(
    config: EngineConfig, parallel: ParallelState, stage: Stage, survey: Survey, rows: int | None
) -> WeightReads:
    """The same, for a stage that was built from `survey`."""
    drafter = stage.drafter

    def kind_of(name: str) -> str:
        if drafter is None or {"drafter", "mtp"}.isdisjoint(name.split(".")):
            return "layers"
        return "taps" if name.startswith(drafter.tap_weights) else "drafter_pass"

    sizes: Counter[str] = Counter()
    for name, size in survey.sizes.items():
        if not name.endswith(_TABLES):
            sizes[kind_of(name)] += size
    for kind, owner in (("head", stage.model), ("drafter_pass", drafter)):
        if head := getattr(owner, "head", None):
            sizes[kind] += head.own_bytes
    if rows is not None:
        for layer in contents(stage, FusedMoE):
            kind, experts = kind_of(layer.prefix), layer.experts
            width = 1 if drafter and drafter.autoregressive and kind != "layers" else config.max_drafts + 1
            chosen = busiest_group(experts.total, parallel.ep, layer.router.top_k, rows * width)
            routed = tensor_bytes((experts.w13, experts.w2, experts.w13_bias, experts.w2_bias))
            sizes[kind] -= round(routed * (1 - chosen / len(parallel.experts(experts.total))))
    return WeightReads(*(sizes[kind] for kind in WeightReads._fields))


def drafter_share(config: EngineConfig) -> float:
    """What one pass of the drafter reads, over what the target does, for one request."""
    first_shards = range(0, config.num_ranks, config.options.tensor_parallel_size)
    stages = [weight_reads(config, rank, 1)[1] for rank in first_shards]
    return stages[-1].drafter_pass / sum(stage.layers + stage.head for stage in stages)


@cache
def busiest_group(experts: int, groups: int, top_k: int, tokens: int) -> float:
    """How many experts of the busiest group some token chooses, on average, if all choices are as likely."""
    if groups == 1:
        return experts * (1 - (1 - top_k / experts) ** tokens)
    trials = max(8192 // tokens, 4)
    choices = torch.rand(trials, tokens, experts, generator=torch.Generator().manual_seed(0)).topk(top_k).indices
    chosen = torch.zeros(trials, experts).scatter_(1, choices.flatten(1), 1)
    return float(torch.stack([group.sum(1) for group in chosen.tensor_split(groups, dim=1)]).amax(0).mean())
