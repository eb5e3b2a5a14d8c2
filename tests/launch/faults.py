"""Workers with a planted fault, for the `worker_cls` option. Each changes only objects that its own rank has built."""

import torch

from enfilade.kernels.layouts import SPARE_ROW
from enfilade.parallel.collectives import Mesh
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.rank.worker import Worker


class _Tampering(Worker):
    """Shows the model a changed batch. `tamper` never waits for the device, so that graphs capture the fault."""

    def load(self):
        description = super().load()
        forward = self.stage.model.forward
        self.stage.model.forward = lambda step, taps: forward(step._replace(batch=self.tamper(step.batch)), taps)
        return description


class LateRope(_Tampering):
    """Decode steps rotate by the next position. Prefill is right."""

    def tamper(self, batch):
        positions = batch.positions.clone()
        positions[: batch.plan.num_rounds * batch.plan.width] += 1
        return batch._replace(positions=positions)


class LivePadding(_Tampering):
    """Padding rows write their KV over the first token of the batch's first row."""

    def tamper(self, batch):
        plan, slots = batch.plan, batch.slots.clone()
        live = batch.page_table.index_select(0, plan.rows[:1])[:, :1] * self.config.options.block_size
        rounds = slots[: plan.num_rounds * plan.width].view(plan.num_rounds, plan.width)
        rounds.copy_(torch.where(plan.rows[: plan.num_rounds, None] == SPARE_ROW, live, rounds))
        return batch._replace(slots=slots)


class MissingAllReduce(Worker):
    """In one layer, each shard keeps its own part of the MLP's output."""

    def load(self):
        description = super().load()
        layers = list(self.stage.model.layers.values())
        layers[len(layers) // 2].mlp.down_proj.mesh = Mesh(ParallelState())
        return description


class Jitter(Worker):
    """Each step's logits are scaled by an amount that is far within the limits, and never the same twice."""

    def load(self):
        description = super().load()
        logits, noise = self.stage.model.logits, torch.Generator().manual_seed(0)
        self.stage.model.logits = lambda hidden, out: logits(hidden, out).mul_(
            1 + 1e-5 * torch.rand(1, generator=noise)
        )
        return description


class OrderByRows(Worker):
    """A right LM head, which adds its inputs up in two halves if it has several rows."""

    def load(self):
        description = super().load()
        logits = self.stage.model.logits

        def in_halves(hidden, out):
            if len(hidden) == 1:
                return logits(hidden, out)
            first = hidden * (torch.arange(hidden.shape[1], device=hidden.device) < hidden.shape[1] // 2)
            return logits(first, out).add_(logits(hidden - first, torch.empty_like(out)))

        self.stage.model.logits = in_halves
        return description


class RoundedPromptScores(Worker):
    """The hidden states from which prompts are scored are off by a last bit. Decoding is as it was."""

    def _report(self, step, output):
        hidden = output.hidden
        super()._report(step, output._replace(hidden=None if hidden is None else hidden / 3 * 3))


class NotANumber(Worker):
    def load(self):
        description = super().load()
        self.stage.model.norm.weight.fill_(torch.nan)
        return description


class NoDrafts(Worker):
    """Every logprob is right, but nothing is ever drafted."""

    def load(self):
        description = super().load()
        propose = self.stage.drafter.propose

        def nothing(*arguments):
            drafts, counts = propose(*arguments)
            return drafts, counts * 0

        self.stage.drafter.propose = nothing
        return description
