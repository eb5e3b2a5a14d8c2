"""A small language model as the drafter. All of it runs on the last stage, divided among that stage's shards.

Its keys lie in the target's pages, each at its own token's position, so a prefix hit covers both models.
"""

from dataclasses import replace

import torch
from torch import Tensor

from enfilade.kernels.layouts import Batch
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.engine import EngineConfig, ModelInfo, SpeculativeConfig
from enfilade.runtime.drafters.autoregressive.base import AutoregressiveDrafter
from enfilade.runtime.drafters.autoregressive.drafting import Drafting
from enfilade.runtime.drafters.checkpoint import read_checkpoint
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.state import Pass
from enfilade.runtime.loader.formats.choice import Quantization
from enfilade.runtime.loader.model_info import read_model_info
from enfilade.runtime.loader.weights import Weights
from enfilade.runtime.models import model_class
from enfilade.runtime.models.base import Model

_PREFIX = "drafter."


class DraftModel(AutoregressiveDrafter):
    settings = ("model", "revision", "quantization", "draft_sample_method")
    longest_automatic = 5
    may_fall_behind = True

    @classmethod
    def configure(cls, config: SpeculativeConfig, target: ModelInfo) -> SpeculativeConfig:
        folder, _ = read_checkpoint(config.settings)
        try:
            model = read_model_info(str(folder))
            model_class(model.architecture).config_class.read(model.raw)
        except ConfigError as error:
            raise ConfigError(f"the draft model {config.name} cannot run: {error}") from None
        return super().configure(replace(config, folder=folder, raw=model.raw, draft_model=model), target)

    def __init__(self, config: EngineConfig, mesh: Mesh, weights: Weights, target: Model) -> None:
        super().__init__(config, mesh, weights, target)
        if not mesh.parallel.is_last:
            return
        speculative = config.speculative
        assert speculative and speculative.draft_model
        info, asked = speculative.draft_model, speculative.settings.get("quantization")
        family = model_class(info.architecture)
        quantization = Quantization.read(info.raw, asked, config.fp8_activations, _PREFIX)
        self.model = family.build(info, Builder(config, mesh, weights, quantization, one_stage=True), _PREFIX)
        _require_full_attention(self.model, speculative.name)
        self.paged_state, self.token_bytes = self.model.paged_state, self.model.token_bytes
        self.max_positions = family.max_positions(info)

        # The tokenizers agree, so only padding is in one vocabulary and not in the other.
        is_narrower = info.vocab_size < self.vocab_size
        self.use_head(self.model.head, torch.arange(info.vocab_size, device=weights.device) if is_narrower else None)

    def ignores(self, name: str) -> bool:
        return self.model.ignores(name.removeprefix(_PREFIX))

    def absorb(self, step: Pass) -> None:
        """Only prefill. Of a round's tokens, it read the drafts as it made them, and `first_pass` reads the rest."""
        if step.batch.plan.max_chunk:
            self._read(Pass(_only_chunks(step.batch), {}, step.state, step.rows))

    def first_pass(self, drafting: Drafting) -> tuple[Tensor, Tensor]:
        """If every draft was accepted, it has not read the last one. So it starts one token before the anchor."""
        hidden = self._read(drafting.catch_up())[1::2].contiguous()
        return hidden, hidden

    def forward(self, step: Pass, carried: Tensor) -> tuple[Tensor, Tensor]:
        return self._read(step), carried

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        return self.model.logits(hidden, out)[:, : self.vocab_size]

    def _read(self, step: Pass) -> Tensor:
        hidden = self.model.forward(step, {})
        assert hidden is not None
        return hidden


def _require_full_attention(model: Model, name: str) -> None:
    if model.row_state:
        kind = "is a hybrid, with state beside its KV cache"
    elif any(spec.window for spec in model.paged_state.values()):
        kind = "has sliding-window attention"
    else:
        return
    raise ConfigError(f"the draft model {name} {kind}; a draft model must have full attention in every layer")


def _only_chunks(batch: Batch) -> Batch:
    """The batch without its rounds, which come first."""
    plan = batch.plan
    rounds, tokens = plan.num_rounds, plan.num_rounds * plan.width
    if not rounds:
        return batch
    chunks = plan._replace(
        rows=plan.rows[rounds:],
        offsets=plan.offsets[rounds:] - tokens,
        starts=plan.starts[rounds:],
        num_tokens=plan.num_tokens - tokens,
        num_rounds=0,
        num_sampled=plan.num_sampled - rounds,
        width=1,
    )
    first, counts, depth = (column[rounds:] for column in (batch.first, batch.counts, batch.depth))
    ids, positions, slots = (column[tokens:] for column in (batch.ids, batch.positions, batch.slots))
    return Batch(chunks, batch.page_table, first, counts, depth, ids, positions, slots)
