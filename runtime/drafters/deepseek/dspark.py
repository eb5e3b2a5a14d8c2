"""DSpark: a few layers that draft a whole block in one pass, over a window of the target's features.

Each draft then biases the next one's logits. Every shard holds the whole feature projection and that chain, so neither
needs any traffic.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import Rows, Sampling
from enfilade.parallel.topology import scaled
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.engine import ModelInfo, SpeculativeConfig
from enfilade.runtime.drafters.deepseek.base import DraftHead, Drafting
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.models.base import Model, Pass, Spec
from enfilade.runtime.models.deepseek.config import Geometry
from enfilade.runtime.models.deepseek.model import Layer
from enfilade.runtime.models.deepseek.parts import Parts

_FEATURES = "drafter.features"
_HEADROOM = 64
"""The first token's streams pass float16's range in the last layers, so they are projected this much smaller."""
_check = Checks(ConfigError)


class _Settings(NamedTuple):
    block_size: int
    noise_id: int
    taps: list[int]
    markov_rank: int

    @classmethod
    def from_config(cls, raw: Mapping[str, Any]) -> "_Settings":
        def integer(name: str, low: int, high: int) -> int:
            return _check.integer(f"config.json's {name}", raw.get(name), low, high)

        g, name = Geometry.from_config(raw), "config.json's dspark_target_layer_ids"
        taps = _check.ids(name, raw.get("dspark_target_layer_ids"), len(g.ratios))
        if not taps or len(set(taps)) < len(taps):
            _check.refuse(name, "some layers, each named once", taps)
        size, noise = (
            integer("dspark_block_size", 1, DraftHead.max_count),
            integer("dspark_noise_token_id", 0, g.vocab_size - 1),
        )
        return cls(size, noise, taps, integer("dspark_markov_rank", 1, 2**16))


class DSparkHead(DraftHead):
    settings = (*DraftHead.settings, "confidence_threshold")

    @classmethod
    def configure(cls, config: SpeculativeConfig, target: ModelInfo) -> SpeculativeConfig:
        config, size = super().configure(config, target), _Settings.from_config(target.raw).block_size
        _check.real("confidence_threshold", config.settings.get("confidence_threshold", 0), 0, 1)
        return replace(config, num_speculative_tokens=size) if config.automatic else config

    def _build(self, parts: Parts, target: Model) -> None:
        config, weights, g = parts.config, parts.weights, self.geometry
        assert config.speculative is not None
        size, self.noise_id, self.taps, rank = _Settings.from_config(config.model.raw)
        # Fewer drafts come from the whole block too: a shorter one would change every row. More lengthen it.
        self.size, self.dtype = max(size, self.max_drafts), weights.dtype
        self.threshold = config.speculative.settings.get("confidence_threshold", 0)
        shape = g.hidden, len(self.taps) * g.hidden
        self.projections = {
            layer: parts.packed.matrix("mtp.0.main_proj", shape, scaled(range(i, i + 1), g.hidden), dim=1)
            for i, layer in enumerate(self.taps)
            if target.holds(layer)
        }
        if min(self.taps) < config.parallel_state(config.num_ranks - 1).layers(len(g.ratios)).start:
            self.intermediates = {_FEATURES: Spec((g.hidden,), torch.float32)}
        if not parts.mesh.parallel.is_last:
            return

        stored = sum(1 for _ in takewhile(lambda i: weights.has(f"mtp.{i}.attn_norm.weight"), count()))
        self.layers = [Layer(f"mtp.{i}", parts) for i in range(stored or max(g.draft_blocks, 1))]
        last = f"mtp.{len(self.layers) - 1}"
        self.context_norm = parts.norm("mtp.0.main_norm")
        self.before_head = parts.hyper(f"{last}.hc_head", f"{last}.norm", head=True)
        self.markov = [weights.read(f"{last}.markov_head.markov_w{i}.weight", (g.vocab_size, rank)) for i in (1, 2)]
        self.confidence = weights.read(f"{last}.confidence_head.proj.weight", (1, g.hidden + rank))
        self._declare_logits(self.max_drafts + 1)

    def tap(self, step: Pass, layer: int, residual: Tensor) -> None:
        if self.dtype == torch.float16:
            x = residual.mul(1 / _HEADROOM).clamp_(-65504, 65504).to(self.dtype)
            features = ops.project(x, self.projections[layer], float32=True).mul_(_HEADROOM)
        else:
            features = ops.project(residual.to(self.dtype), self.projections[layer], float32=True)
        step.intermediates[_FEATURES] = (
            features.add_(step.intermediates[_FEATURES]) if _FEATURES in step.intermediates else features
        )

    def absorb(self, step: Pass) -> None:
        context = ops.add_norm(step.intermediates[_FEATURES], None, self.context_norm, self.geometry.eps)
        tokens = ops.locate(step.batch)
        for layer in self.layers:
            layer.attention.store(context, step.state[layer.attention.name], tokens)

    def propose(self, step: Pass, rows: Rows, sampling: Sampling, row_ids: Tensor) -> tuple[Tensor, Tensor]:
        drafting, sequences = Drafting(step, rows, sampling, row_ids, self.max_drafts), len(row_ids)
        ids = drafting.anchors.new_full((sequences, self.size), self.noise_id)
        ids[:, 0] = drafting.anchors
        tokens = drafting.tokens(drafting.anchor_positions, self.size, direct=False)
        walk = self._walk(ids.flatten(), tokens, step, block=True)
        streams, update = self.embedding.embed(walk.ids)[:, None].repeat(1, self.geometry.streams, 1), None
        for layer in self.layers:
            update = layer(streams, update, walk)
        hidden, collapsed = (
            x.view(sequences, self.size, -1)[:, : self.max_drafts]
            for x in ops.hyper_connection(streams, update, self.before_head)
        )

        all_logits = self._logits(hidden.transpose(0, 1).flatten(0, 1).contiguous(), step)
        bias = step.state["drafter.logits"].flatten(0, 1)[len(all_logits) :][:sequences]
        chain, latents = [drafting.anchors], []
        for i, logits in enumerate(all_logits.split(sequences)):
            latents.append(self.markov[0].index_select(0, chain[-1]))
            chain.append(drafting.draw(logits.add_(ops.linear(latents[-1], self.markov[1], out=bias)), i))
        drafts = torch.stack(chain[1:], dim=1)
        if not self.threshold:
            return drafts, drafting.live * self.max_drafts
        confidence = (torch.cat([collapsed, torch.stack(latents, dim=1)], dim=2) * self.confidence).sum(2).sigmoid()
        return drafts, drafting.live * (confidence >= self.threshold).cumprod(1).sum(1, dtype=torch.int32)
