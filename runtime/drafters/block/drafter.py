"""A block drafter across ranks. Every stage adds to the feature sum, and the last one runs the rest."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from enfilade.kernels.layouts import LIVE, Rows, Sampling
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.engine import EngineConfig, ModelInfo, SpeculativeConfig
from enfilade.runtime.drafters.base import Drafter
from enfilade.runtime.drafters.block.backbone import Backbone, Blocks
from enfilade.runtime.drafters.block.config import BlockConfig, read_block_config
from enfilade.runtime.drafters.block.pickers import Confidence, MarkovPicker, Picker, SelectorPicker
from enfilade.runtime.drafters.checkpoint import read_checkpoint
from enfilade.runtime.drafters.feature_sum import FeatureSum
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.embedding import VocabParallelEmbedding
from enfilade.runtime.layers.state import Pass
from enfilade.runtime.loader.formats.choice import Quantization, has_matrix
from enfilade.runtime.loader.weights import Weights
from enfilade.runtime.models import model_class
from enfilade.runtime.models.base import Model

_PREFIX = "drafter"
"""The engine lists a drafter's checkpoint under this name, beside the target's."""
_check = Checks(ConfigError)


def _read(raw: Mapping[str, Any], target: ModelInfo) -> BlockConfig:
    return read_block_config(raw, *model_class(target.architecture).depth_and_width(target), target.vocab_size)


class BlockDrafter(Drafter):
    settings = ("model", "revision", "confidence_threshold", "quantization")
    tap_weights = (f"{_PREFIX}.fc.",)

    @classmethod
    def configure(cls, config: SpeculativeConfig, target: ModelInfo) -> SpeculativeConfig:
        folder, raw = read_checkpoint(config.settings)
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
        has_distributions = not block.selector and cls.propose is BlockDrafter.propose
        return replace(
            config, num_speculative_tokens=count, folder=folder, raw=raw, has_distributions=has_distributions
        )

    def __init__(self, config: EngineConfig, mesh: Mesh, weights: Weights, target: Model) -> None:
        super().__init__(config, mesh, weights, target)
        assert config.speculative is not None
        self.block = block = _read(config.speculative.raw, config.model)
        self.threshold = config.speculative.settings.get("confidence_threshold", 0)
        raw, asked = config.speculative.raw, config.speculative.settings.get("quantization")
        build = Builder(config, mesh, weights, Quantization.read(raw, asked, config.fp8_activations, f"{_PREFIX}."))
        self.fc = FeatureSum(build, _PREFIX, target, block.taps, block.backbone.hidden_size)
        self.taps, self.intermediates = block.taps, self.fc.intermediates
        self.tapped_bytes = self.fc.token_bytes
        if mesh.parallel.is_last:
            self._build_last_stage(build, _PREFIX, target)

    def _build_last_stage(self, build: Builder, prefix: str, target: Model) -> None:
        block, hidden_size, vocab_size = self.block, self.block.backbone.hidden_size, self.block.backbone.vocab_size

        def has_own(name: str) -> bool:
            return block.own_tables and has_matrix(build.weights, f"{prefix}.{name}")

        self.backbone = Backbone(block, build, prefix)
        if has_own("embed_tokens"):
            self.embedding = VocabParallelEmbedding(build, f"{prefix}.embed_tokens", vocab_size, hidden_size)
        else:
            self.embedding = target.input_embedding(build)
        # Z Lab's drafters for Gemma read its scaled embeddings. speculators trains on a plain copy of the table.
        self.embedding_scale = block.embedding_scale * (1 if block.own_tables else target.embedding_scale)
        self.head = target.head
        if block.draft_vocab_size < vocab_size or has_own("lm_head"):
            self.head = VocabParallelEmbedding(
                build, f"{prefix}.lm_head", block.draft_vocab_size, hidden_size, is_head=True
            )
        picker = SelectorPicker if block.selector else MarkovPicker if block.markov else Picker
        self.picker = picker(block, build, prefix, self.head)
        self.confidence = Confidence(block, build, prefix, self.picker) if block.confidence_inputs else None
        self.paged_state, self.row_state = self.backbone.all_state()
        self.features, self.feature_span = tuple(self.row_state), max(block.windows)
        self.scratch = self.picker.scratch

    def ignores(self, name: str) -> bool:
        """Frozen copies of the target's tensors, and what only training reads."""
        copies = ("drafter.embed_tokens.", "drafter.lm_head.", "drafter.verifier_")
        return name == "drafter.t2d" or (name.startswith(copies) and name != "drafter.lm_head.bias")

    def tap(self, step: Pass, layer: int, residual: Tensor) -> None:
        self.fc.add(step, layer, residual)

    def absorb(self, step: Pass) -> None:
        self.backbone.store(self.fc.whole(step), step)

    def propose(self, step: Pass, rows: Rows, sampling: Sampling, row_ids: Tensor) -> tuple[Tensor, Tensor]:
        block, length = self.block, rows.length.index_select(0, row_ids)
        anchors = rows.tokens[row_ids, (length - 1).clamp_(min=0)]
        ids = anchors.new_full((len(anchors), block.block_size), block.mask_id)
        ids[:, 0] = anchors
        residual = self.embedding.embed(ids.flatten())
        if self.embedding_scale != 1:
            residual *= self.embedding_scale
        # A draft's penalties count the committed tokens only. The mask id stands in for the drafts before it.
        blocks = Blocks(rows._replace(drafts=torch.full_like(rows.drafts, block.mask_id)), row_ids, step.state)
        # Fewer drafts come from the whole block too: without causal attention a shorter one would change every row.
        first = 0 if block.anchor_first else 1
        hidden = self.backbone(residual, blocks).view(*ids.shape, -1)[:, first : first + self.max_drafts].contiguous()
        drafts = self.picker(hidden, anchors, step, blocks, sampling)

        counts = (block.max_positions - length).clamp_(0, self.max_drafts)
        if self.confidence and self.threshold:
            confident = (self.confidence(hidden, anchors, drafts) >= self.threshold).cumprod(1, dtype=torch.int32)
            counts = torch.minimum(counts, confident.sum(1, dtype=torch.int32))
        return drafts, counts.masked_fill_(rows.finish.index_select(0, row_ids) != LIVE, 0)
