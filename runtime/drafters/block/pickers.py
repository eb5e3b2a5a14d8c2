"""From a block's hidden states to drafts: each row alone (DFlash), by a selector (DFlash2), or in a chain (DSpark).

All three draw with the noise that the target will use at the same position, so a good draft is the target's own pick.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import Sampling
from enfilade.runtime.drafters.block.backbone import Blocks
from enfilade.runtime.drafters.block.config import BlockConfig
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.layers.embedding import VocabParallelEmbedding
from enfilade.runtime.layers.linear import Linear
from enfilade.runtime.layers.state import Pass, Spec


class Picker(Layer):
    """DFlash's. `hidden` is [sequences, K, hidden size], and the drafts are [sequences, K]."""

    def __init__(self, block: BlockConfig, build: Builder, prefix: str, head: VocabParallelEmbedding) -> None:
        super().__init__(prefix)
        self.block, self.head = block, head
        weights, drafts, vocab_size = build.weights, build.engine.max_drafts, block.backbone.vocab_size
        # With another vocabulary a shard has other ids than the target's, so the logits are gathered.
        width = head.padded_size if block.draft_vocab_size == vocab_size else block.draft_vocab_size
        self.scratch = {"drafter.logits": Spec((drafts, width), torch.float32)}
        self.target_ids: Tensor | None = None
        if block.draft_vocab_size < vocab_size:
            offsets = weights.read_integers(f"{prefix}.d2t", (block.draft_vocab_size,))
            self.target_ids = (offsets + torch.arange(len(offsets), device=weights.device)).clamp(0, vocab_size - 1)
            self.scratch["drafter.widened"] = Spec((drafts, vocab_size), torch.float32)

    def __call__(self, hidden: Tensor, anchors: Tensor, step: Pass, blocks: Blocks, sampling: Sampling) -> Tensor:
        return self._draw(self._logits(hidden, blocks), step, blocks, sampling)

    def _logits(self, hidden: Tensor, blocks: Blocks) -> Tensor:
        flat = hidden.flatten(0, 1)
        logits = self.head.logits(flat, blocks.state["drafter.logits"].flatten(0, 1)[: len(flat)])
        return self._shaped(logits).view(*hidden.shape[:2], -1)

    def _shaped(self, logits: Tensor) -> Tensor:
        if self.block.logit_scale != 1:
            logits.mul_(self.block.logit_scale)
        if cap := self.block.logit_cap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits

    def _draw(self, logits: Tensor, step: Pass, blocks: Blocks, sampling: Sampling, first_draft: int = 0) -> Tensor:
        """The target's sampler, with the row's own settings, at the positions from the row's length on."""
        count, width, _ = logits.shape
        if self.target_ids is not None:
            widened = blocks.state["drafter.widened"].flatten(0, 1)[: count * width].view(count, width, -1)
            logits = widened.fill_(-torch.inf).index_copy_(2, self.target_ids, logits)
        batch = step.batch._replace(depth=torch.full_like(blocks.row_ids, width))
        return step.sampler(logits, blocks.rows, sampling, batch, first_draft=first_draft).clamp_(min=0)


class SelectorPicker(Picker):
    """DFlash2's: the best few tokens of each row, and a path through them that scores each pair of neighbours."""

    def __init__(self, block: BlockConfig, build: Builder, prefix: str, head: VocabParallelEmbedding) -> None:
        super().__init__(block, build, prefix, head)
        assert block.selector is not None
        weights, config, rank = build.weights, block.backbone, block.selector.rank
        name, self.candidates = f"{prefix}.candidate_selector", block.selector.candidates
        self.projection = Linear(build, f"{name}.hidden_projection", config.hidden_size, rank)
        self.codebooks = [
            weights.read(f"{book}.weight" if weights.has(f"{book}.weight") else book, (config.vocab_size, rank))
            for book in (f"{name}.predecessor_codebook", f"{name}.successor_codebook")
        ]
        self.scratch = {"drafter.logits": Spec((build.engine.max_drafts, head.padded_size), torch.float32)}

    def __call__(self, hidden: Tensor, anchors: Tensor, step: Pass, blocks: Blocks, sampling: Sampling) -> Tensor:
        flat, mesh = hidden.flatten(0, 1), self.head.mesh
        logits = self.head.own_logits(flat, blocks.state["drafter.logits"].flatten(0, 1)[: len(flat)])
        values, ids = ops.top_candidates(self._shaped(logits), self.candidates)
        if mesh.parallel.tp > 1:
            # One gather for both. Shards hold rising ids, so ties in the merge still go to the lower id.
            gathered = mesh.all_gather(torch.stack([values.view(torch.int32), ids + self.head.first_id]))
            bits, all_ids = gathered.permute(1, 2, 0, 3).flatten(2)
            values, places = ops.top_candidates(bits.view(torch.float32), self.candidates)
            ids = all_ids.gather(1, places.long())
        values, ids, gates = (x.view(*hidden.shape[:2], -1) for x in (values, ids, self.projection(flat)))
        predecessors, successors = self.codebooks
        return ops.walk_candidates(values, ids, gates, predecessors, successors, blocks.rows, sampling, blocks.row_ids)


class MarkovPicker(Picker):
    """DSpark's: each draft biases the next one's logits. Every shard holds all the weights of that."""

    def __init__(self, block: BlockConfig, build: Builder, prefix: str, head: VocabParallelEmbedding) -> None:
        super().__init__(block, build, prefix, head)
        assert block.markov is not None
        name, self.kind = f"{prefix}.markov_head", block.markov.kind
        rank, hidden_size = block.markov.rank, block.backbone.hidden_size
        self.embedding = build.weights.read(f"{name}.markov_w1.weight", (block.backbone.vocab_size, rank))
        self.projection = Linear(build, f"{name}.markov_w2", rank, block.draft_vocab_size)
        if self.kind == "gated":
            self.mixer = Linear(build, f"{name}.gate_proj", hidden_size + rank, rank, bias=True)
        elif self.kind == "rnn":
            self.mixer = Linear(build, f"{name}.joint_proj", 2 * rank + hidden_size, 3 * rank, bias=True)
        self.scratch["drafter.bias"] = Spec((block.draft_vocab_size,), torch.float32)

    def __call__(self, hidden: Tensor, anchors: Tensor, step: Pass, blocks: Blocks, sampling: Sampling) -> Tensor:
        hidden = hidden.transpose(0, 1).contiguous()
        lengths = blocks.rows.length + torch.arange(len(hidden), dtype=torch.int32, device=hidden.device)[:, None]
        bias, tokens = blocks.state["drafter.bias"][: len(anchors)], [anchors]
        memory = hidden.new_zeros(len(anchors), self.embedding.shape[1])
        all_logits = self._logits(hidden, blocks)
        if self.target_ids is None:
            all_logits = step.sampler.for_chain(all_logits, sampling)
        ids = self.head.ids_of(all_logits)
        for states, logits, length in zip(hidden, all_logits, lengths, strict=True):
            latent = self.embedding.index_select(0, tokens[-1])
            if self.kind == "gated":
                latent = latent * self.mixer(torch.cat([states, latent], 1)).sigmoid()
            elif self.kind == "rnn":
                gate, candidate, output = self.mixer(torch.cat([memory, latent, states], 1)).chunk(3, 1)
                memory, latent = torch.lerp(candidate.tanh(), memory, gate.sigmoid()), output.tanh()
            logits[:, : len(ids)].add_(self.projection(latent, out=bias)[:, ids.start : ids.stop])
            ahead = blocks._replace(rows=blocks.rows._replace(length=length))
            tokens.append(self._draw(logits[:, None], step, ahead, sampling, len(tokens) - 1)[:, 0])
        return torch.stack(tokens[1:], dim=1)


class Confidence(Layer):
    """DSpark's estimate that a draft is accepted, given that those before it are."""

    def __init__(self, block: BlockConfig, build: Builder, prefix: str, picker: Picker) -> None:
        super().__init__(f"{prefix}.confidence_head.proj")
        self.weight = build.read_decoded(self.prefix, 1, block.confidence_inputs).float()
        self.bias = build.weights.read(f"{self.prefix}.bias", (1,)).float()
        reads_markov = block.confidence_inputs > block.backbone.hidden_size
        self.embedding = picker.embedding if reads_markov and isinstance(picker, MarkovPicker) else None

    def __call__(self, hidden: Tensor, anchors: Tensor, drafts: Tensor) -> Tensor:
        if self.embedding is not None:
            hidden = torch.cat([hidden, self.embedding[torch.cat([anchors[:, None], drafts[:, :-1]], 1)]], 2)
        return F.linear(hidden.float(), self.weight, self.bias)[..., 0].sigmoid()
