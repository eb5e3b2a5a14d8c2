"""DSpark: a few layers that draft a whole block in one pass, over a window of the target's features.

Each draft then biases the next one's logits. Every shard holds the whole feature projection and that chain's weights,
so only the sampler needs any traffic.
"""

from dataclasses import replace
from itertools import count, takewhile
from typing import Annotated, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import LIVE, Rows, Sampling, Tokens
from enfilade.parallel.topology import scaled
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.engine import ModelInfo, SpeculativeConfig
from enfilade.runtime.config.model import Integer, Size
from enfilade.runtime.drafters.deepseek.base import DraftHead
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.linear import Linear
from enfilade.runtime.layers.state import Pass, Spec
from enfilade.runtime.models.base import Model
from enfilade.runtime.models.deepseek.config import DeepSeekV4Config
from enfilade.runtime.models.deepseek.hyper_connection import HyperNorm
from enfilade.runtime.models.deepseek.model import DeepSeekV4Layer

_FEATURES, _LOGITS = "drafter.features", "drafter.logits"
_HEADROOM = 64
"""The first token's streams pass float16's range in the last layers, so they are projected this much smaller."""
_check = Checks(ConfigError)


class DSparkConfig(DeepSeekV4Config):
    dspark_block_size: Annotated[Size, Field(le=DraftHead.max_count)]
    dspark_target_layer_ids: list[Integer]
    dspark_noise_token_id: Annotated[Integer, Field(ge=0)]
    dspark_markov_rank: Annotated[Size, Field(le=2**16)]

    @model_validator(mode="after")
    def _check_ids(self) -> Self:
        layers = self.dspark_target_layer_ids
        known = set(layers) & set(range(self.num_hidden_layers))
        if not layers or len(known) < len(layers):
            raise ValueError(
                f"config.json's dspark_target_layer_ids must be some layers, each named once, not {layers}"
            )
        if self.dspark_noise_token_id >= self.vocab_size:
            raise ValueError(f"config.json's dspark_noise_token_id must be below {self.vocab_size}")
        return self


class _Blocks:
    """The rows that draft in one step."""

    def __init__(self, step: Pass, rows: Rows, sampling: Sampling, row_ids: Tensor, drafts: int) -> None:
        self._rows, self._sampling, self._ids, self._sampler = rows, sampling, row_ids, step.sampler
        self._batch = step.batch._replace(depth=torch.ones_like(row_ids))
        self._lengths = rows.length + torch.arange(drafts, dtype=torch.int32, device=row_ids.device)[:, None]
        self.live = (rows.finish.index_select(0, row_ids) == LIVE).to(torch.int32)
        self.anchor_positions = (rows.length.index_select(0, row_ids) - 1).clamp_(min=0)
        self.anchors = rows.tokens[row_ids, self.anchor_positions]

    def tokens(self, size: int) -> Tokens:
        """`size` tokens for each row, from its anchor on. Finished rows are padding."""
        first = self.anchor_positions
        before = torch.arange(size, dtype=torch.int32, device=first.device)
        fields = torch.broadcast_tensors(self._ids[:, None], first[:, None] + before, before, size - 1 - before)
        rows, positions, before, after = (torch.stack(fields) * self.live[:, None]).flatten(1)
        return Tokens(rows, positions, before, after, 0)

    def draw(self, logits: Tensor, draft: int) -> Tensor:
        """What the target's sampler would pick from `logits`, [sequences, ids], at that draft's position."""
        ahead = self._rows._replace(length=self._lengths[draft])
        return self._sampler(logits[:, None], ahead, self._sampling, self._batch, first_draft=draft)[:, 0].clamp_(min=0)


class DSparkHead(DraftHead):
    settings = (*DraftHead.settings, "confidence_threshold")

    @classmethod
    def configure(cls, config: SpeculativeConfig, target: ModelInfo) -> SpeculativeConfig:
        config = replace(super().configure(config, target), has_distributions=cls.propose is DSparkHead.propose)
        block_size = DSparkConfig.read(target.raw).dspark_block_size
        _check.real("confidence_threshold", config.settings.get("confidence_threshold", 0), 0, 1)
        return replace(config, num_speculative_tokens=block_size) if config.automatic else config

    def _build(self, build: Builder, prefix: str, target: Model) -> None:
        engine = build.engine
        assert engine.speculative is not None
        config = DSparkConfig.read(engine.model.raw)
        hidden_size, self.taps = config.hidden_size, config.dspark_target_layer_ids
        self.noise_id, self.dtype = config.dspark_noise_token_id, build.dtype
        self.threshold = engine.speculative.settings.get("confidence_threshold", 0)
        # Fewer drafts come from the whole block too: a shorter one would change every row. More lengthen it.
        self.size = max(config.dspark_block_size, self.max_drafts)

        # Each stage projects the layers that it holds, with their columns of one matrix, and passes on the sum.
        self.projections = {}
        for place, layer in enumerate(self.taps):
            if target.holds(layer):
                columns, inputs = scaled(range(place, place + 1), hidden_size), len(self.taps) * hidden_size
                name = f"{prefix}.0.main_proj"
                self.projections[layer] = Linear(build, name, inputs, hidden_size, part=columns, dim=1)
        last_stage = engine.parallel_state(engine.num_ranks - 1).layers(config.num_hidden_layers)
        if min(self.taps) < last_stage.start:
            self.intermediates = {_FEATURES: Spec((hidden_size,), torch.float32)}
        if self.projections or self.intermediates:
            self.tapped_bytes = torch.float32.itemsize * hidden_size
        if build.parallel.is_last:
            self._build_block(config, build, prefix)

    def _build_block(self, config: DSparkConfig, build: Builder, prefix: str) -> None:
        weights, rank = build.weights, config.dspark_markov_rank
        stored = sum(1 for _ in takewhile(lambda i: weights.has(f"{prefix}.{i}.attn_norm.weight"), count()))
        declared = max(len(config.compress_ratios) - config.num_hidden_layers, 1)
        self.layers = [
            DeepSeekV4Layer(config, build, f"{prefix}.{i}", "draft block") for i in range(stored or declared)
        ]
        self.row_state = {name: spec for layer in self.layers for name, spec in layer.attention.row_state.items()}
        self.context_norm = self._norm(build, f"{prefix}.0.main_norm")

        last = self.layers[-1].prefix
        self.norm = HyperNorm(config, build, f"{last}.hc_head", f"{last}.norm", is_head=True)
        self.markov_embedding = weights.read(f"{last}.markov_head.markov_w1.weight", (config.vocab_size, rank))
        self.markov_proj = Linear(build.unquantized(), f"{last}.markov_head.markov_w2", rank, config.vocab_size)
        self.confidence = build.read_decoded(f"{last}.confidence_head.proj", 1, config.hidden_size + rank)
        self.scratch = {_LOGITS: Spec((self.max_drafts, self.head.padded_size), torch.float32)}

    def tap(self, step: Pass, layer: int, residual: Tensor) -> None:
        if self.dtype == torch.float16:
            x = residual.mul(1 / _HEADROOM).clamp_(-65504, 65504).to(self.dtype)
            features = self.projections[layer](x, float32=True).mul_(_HEADROOM)
        else:
            features = self.projections[layer](residual.to(self.dtype), float32=True)
        if _FEATURES in step.intermediates:
            features += step.intermediates[_FEATURES]
        step.intermediates[_FEATURES] = features

    def absorb(self, step: Pass) -> None:
        context, tokens = self.context_norm(step.intermediates[_FEATURES]), ops.locate(step.batch)
        for layer in self.layers:
            layer.attention.store(context, step, tokens)

    def propose(self, step: Pass, rows: Rows, sampling: Sampling, row_ids: Tensor) -> tuple[Tensor, Tensor]:
        drafting, sequences = _Blocks(step, rows, sampling, row_ids, self.max_drafts), len(row_ids)
        ids = drafting.anchors.new_full((sequences, self.size), self.noise_id)
        ids[:, 0] = drafting.anchors
        block = step._replace(batch=step.batch._replace(ids=ids.flatten()), tokens=drafting.tokens(self.size))
        streams, update = self.embedding.embed(block.batch.ids)[:, None].repeat(1, self.config.hc_mult, 1), None
        for layer in self.layers:
            update = layer(streams, update, block)
        hidden, collapsed = (
            x.view(sequences, self.size, -1)[:, : self.max_drafts] for x in self.norm.with_gates(streams, update)
        )

        by_draft, scratch = hidden.transpose(0, 1).flatten(0, 1).contiguous(), step.state[_LOGITS].flatten(0, 1)
        own_logits = self.head.logits(by_draft, scratch[: len(by_draft)]).view(self.max_drafts, sequences, -1)
        all_logits = step.sampler.for_chain(own_logits, sampling)
        token_ids = self.head.ids_of(all_logits)
        markov_proj, bias = self.markov_proj.select_outputs(token_ids), scratch.new_empty(sequences, len(token_ids))
        chain, latents = [drafting.anchors], []
        for i, logits in enumerate(all_logits):
            latents.append(self.markov_embedding.index_select(0, chain[-1]))
            logits[:, : len(token_ids)].add_(markov_proj(latents[-1], out=bias))
            chain.append(drafting.draw(logits, i))
        drafts = torch.stack(chain[1:], dim=1)
        if not self.threshold:
            return drafts, drafting.live * self.max_drafts
        confidence = (torch.cat([collapsed, torch.stack(latents, dim=1)], dim=2) * self.confidence).sum(2).sigmoid()
        return drafts, drafting.live * (confidence >= self.threshold).cumprod(1).sum(1, dtype=torch.int32)
