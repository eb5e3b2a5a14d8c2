"""A block drafter across ranks.

Its first layer, `fc`, is linear in the tapped features. So each stage applies the columns of the taps that it holds and
passes on one float32 sum. Under TP that sum is partial on each shard, and the last stage reduces it once.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import LIVE, Rows, Sampling
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.engine import EngineConfig, ModelInfo, SpeculativeConfig
from enfilade.runtime.drafters.base import Drafter
from enfilade.runtime.drafters.block.backbone import Backbone, Blocks
from enfilade.runtime.drafters.block.config import BlockConfig, read_block_config
from enfilade.runtime.drafters.block.pickers import Confidence, MarkovPicker, Picker, SelectorPicker
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.linear import VocabTable, Weights
from enfilade.runtime.loader.folder import read_json
from enfilade.runtime.loader.hub import locate
from enfilade.runtime.models import model_class
from enfilade.runtime.models.base import Model, Pass, Spec

_check = Checks(ConfigError)


def _read(raw: Mapping[str, Any], target: ModelInfo) -> BlockConfig:
    return read_block_config(raw, *model_class(target.architecture).depth_and_width(target), target.vocab_size)


class BlockDrafter(Drafter):
    settings = ("model", "revision", "confidence_threshold")

    @classmethod
    def configure(cls, config: SpeculativeConfig, target: ModelInfo) -> SpeculativeConfig:
        name, revision = config.settings.get("model"), config.settings.get("revision")
        if not (isinstance(name, str) and name):
            _check.refuse("speculative_config's model", "the drafter's name or folder", name)
        folder = locate(name, revision, markers=("config.json",))
        raw = read_json(folder / "config.json")
        block = _read(raw, target)
        if (folder / "mask_embedding.pt").exists():
            raise ConfigError("the drafter has a mask_embedding.pt, which is not supported")
        threshold = _check.real("confidence_threshold", config.settings.get("confidence_threshold", 0), 0, 1)
        if threshold and not block.confidence_inputs:
            raise ConfigError("confidence_threshold is set, but the drafter has no confidence head")
        count = config.num_speculative_tokens
        if config.automatic:
            count = min(block.max_drafts, cls.max_count)
        elif count > block.max_drafts:
            raise ConfigError(f"num_speculative_tokens is {count}, but the drafter's block gives {block.max_drafts}")
        return replace(config, num_speculative_tokens=count, folder=folder, raw=raw)

    def __init__(self, config: EngineConfig, mesh: Mesh, weights: Weights, target: Model) -> None:
        super().__init__(config, mesh, weights, target)
        assert config.speculative is not None
        self.block = block = _read(config.speculative.raw, config.model)
        self.mesh, hidden, vocab_size = mesh, block.geometry.hidden, config.model.vocab_size
        self.intermediates = {"drafter.features": Spec((hidden,), torch.float32)}
        self.taps, self.columns = block.taps, mesh.parallel.columns(hidden)
        self.fc: dict[int, list[Tensor]] = {}
        for i, layer in enumerate(block.taps):
            if target.holds(layer):
                part = range(i * hidden + self.columns.start, i * hidden + self.columns.stop)
                shape = hidden, len(block.taps) * hidden
                self.fc.setdefault(layer, []).append(weights.read("drafter.fc.weight", shape, part, dim=1))
        if not mesh.parallel.is_last:
            return

        self.backbone = Backbone(block, config, mesh, weights)
        if block.own_tables and weights.has("drafter.embed_tokens.weight"):
            self.embedding = VocabTable(weights, mesh, "drafter.embed_tokens", vocab_size, hidden)
        else:
            self.embedding = target.input_table(weights)
        self.head = target.head
        if block.draft_vocab_size < vocab_size or (block.own_tables and weights.has("drafter.lm_head.weight")):
            self.head = VocabTable(weights, mesh, "drafter.lm_head", block.draft_vocab_size, hidden)
        picker = SelectorPicker if block.selector else MarkovPicker if block.markov else Picker
        self.picker = picker(block, self.head, vocab_size, self.max_drafts, weights)
        self.confidence = Confidence(block, self.picker, weights) if block.confidence_inputs else None
        self.threshold = config.speculative.settings.get("confidence_threshold", 0)
        self.paged_state, self.row_state = self.backbone.paged_state, self.backbone.row_state
        self.features, self.feature_span = tuple(self.row_state), max(block.windows)
        self.scratch = self.picker.scratch

    def ignores(self, name: str) -> bool:
        """Frozen copies of the target's tensors, and what only training reads."""
        copies = ("drafter.embed_tokens.weight", "drafter.lm_head.weight", "drafter.t2d")
        return name in copies or name.startswith("drafter.verifier_")

    def tap(self, step: Pass, layer: int, residual: Tensor) -> None:
        features, own = step.intermediates["drafter.features"], residual[:, self.columns.start : self.columns.stop]
        for weight in self.fc[layer]:
            x = own.clamp(-65504, 65504) if weight.dtype == torch.float16 else own
            features += ops.linear(x.to(weight.dtype), weight, out=torch.empty_like(features))

    def absorb(self, step: Pass) -> None:
        self.backbone.store(self.mesh.all_reduce(step.intermediates["drafter.features"]), step)

    def propose(self, step: Pass, rows: Rows, sampling: Sampling, row_ids: Tensor) -> tuple[Tensor, Tensor]:
        block, length = self.block, rows.length.index_select(0, row_ids)
        anchors = rows.tokens[row_ids, (length - 1).clamp_(min=0)]
        ids = anchors.new_full((len(anchors), block.block_size), block.mask_id)
        ids[:, 0] = anchors
        residual = self.embedding.embed(ids.flatten())
        if block.embedding_scale != 1:
            residual *= block.embedding_scale
        # A draft's penalties count the committed tokens only. The mask id stands in for the drafts before it.
        blocks = Blocks(rows._replace(drafts=torch.full_like(rows.drafts, block.mask_id)), row_ids, step.state)
        # Fewer drafts come from the whole block too: without causal attention a shorter one would change every row.
        first = 0 if block.anchor_first else 1
        hidden = self.backbone(residual, blocks).view(*ids.shape, -1)[:, first : first + self.max_drafts].contiguous()
        drafts = self.picker(hidden, anchors, step, blocks, sampling)

        counts = (block.rope.max_positions - length).clamp_(0, self.max_drafts)
        if self.confidence and self.threshold:
            confident = (self.confidence(hidden, anchors, drafts) >= self.threshold).cumprod(1, dtype=torch.int32)
            counts = torch.minimum(counts, confident.sum(1, dtype=torch.int32))
        return drafts, counts.masked_fill_(rows.finish.index_select(0, row_ids) != LIVE, 0)
