"""The device's work in one step on one stage. Prefill, plain decoding and verification are all this one function."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import NUM_DRAFTS, Plan
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.models.base import FLOORS, Pass
from enfilade.runtime.rank.masks import Masks
from enfilade.runtime.rank.padding import MOST_SAMPLED_CHUNKS
from enfilade.runtime.rank.rows import RowTable
from enfilade.runtime.rank.snapshots import CheckpointStore
from enfilade.runtime.rank.stage import Stage
from enfilade.runtime.rank.staging import upload
from enfilade.runtime.steps import CAPTURE, Admission, Chunk, Fault, RowParams, Step


class Layout(NamedTuple):
    """A step's plan, which of its tokens need logits (None is all of them), and whether it drafts."""

    plan: Plan
    sampled_tokens: Tensor | None
    drafts: bool
    table: Tensor | None = None
    """The columns of `tabulate`, joined. The tensors above are views of it."""


class StepOutput(NamedTuple):
    """What a step leaves. The last stage has `hidden`, and `logits` and `commit` if anything was sampled."""

    intermediates: dict[str, Tensor]
    hidden: Tensor | None = None
    logits: Tensor | None = None
    commit: Tensor | None = None


def tabulate(rounds: Sequence[int], width: int, chunks: Sequence[Chunk], sampled: int) -> tuple[list[int], ...]:
    """A plan's rows, offsets and starts, and the tokens to sample."""
    rows = [*rounds, *(chunk.row for chunk in chunks)]
    offsets = list(accumulate([width] * len(rounds) + [chunk.size for chunk in chunks], initial=0))
    starts = [0] * len(rounds) + [chunk.start for chunk in chunks]
    # Logits come `width` to a sequence. A chunk needs only its last token's, and repeats it to fill the rest.
    tokens = list(range(len(rounds) * width)) if chunks else []
    tokens += [end - 1 for end in offsets[len(rounds) + 1 : sampled + 1] for _ in range(width)]
    return rows, offsets, starts, tokens


def lay_out(
    rounds: Sequence[int], width: int, chunks: Sequence[Chunk], sampled: int, drafts: bool, device: torch.device
) -> Layout:
    rows, offsets, starts, tokens = columns = tabulate(rounds, width, chunks, sampled)
    table = upload(rows + offsets + starts + tokens, device)
    *tables, sampled_tokens = table.split([len(column) for column in columns])
    longest = max((chunk.size for chunk in chunks), default=0)
    end = max((chunk.start + chunk.size for chunk in chunks), default=0)
    plan = Plan(tables[0], tables[1], tables[2], offsets[-1], len(rounds), sampled, width, longest, end)
    return Layout(plan, sampled_tokens if chunks else None, drafts, table)


class Round:
    """Owns a rank's rows, state and scratch."""

    def __init__(
        self,
        config: EngineConfig,
        place: ParallelState,
        stage: Stage,
        rows: int,
        pages: int,
        checkpoints: int,
        device: torch.device,
    ) -> None:
        self.stage, self.device, self._place, self._page_size = stage, device, place, config.options.block_size
        self.table = RowTable(config, rows, place.is_last, device)
        self.state = {name: spec.zeros(rows + 1, device) for name, spec in stage.row_state.items()}
        self.most_sampled = rows + MOST_SAMPLED_CHUNKS
        self.state |= {name: spec.zeros(self.most_sampled, device) for name, spec in stage.scratch.items()}
        for name, spec in stage.paged_state.items():
            self.state[name] = torch.empty(pages + 1, *spec.shape, dtype=spec.dtype, device=device)
        self.state[FLOORS] = self.table.floors
        self.checkpoints = CheckpointStore(stage, self.state, rows, checkpoints, config.options.saves_features, device)
        self._taps = dict.fromkeys(stage.drafter.taps, stage.drafter.tap) if stage.drafter else {}
        # One buffer for every graph's logits, which would otherwise each keep their own.
        positions = self.most_sampled * (config.max_drafts + 1) if place.is_last else 0
        self._logits = torch.empty(positions, config.model.vocab_size, device=device)
        self._masks = Masks(positions, config.model.vocab_size, device)

    def update(self, step: Step) -> list[Fault] | None:
        """Apply a step's deltas. If it has saves or restores, returns those that failed."""
        admissions = [Admission._make([*head, RowParams(*params)]) for *head, params in step.admissions]
        faults = self.checkpoints.update(step, admissions) if step.saves or step.retired or admissions else []
        if admissions:
            self.table.admit(admissions, floors=step.floors)
        for kind, place, _ in faults:
            if kind != CAPTURE:  # No kernel may meet state that does not match the row's position.
                self.table.freeze(admissions[place].row)
        self.table.add_pages(step.pages)
        if step.masks and self._place.is_last:
            self._masks.put(step.masks)
        return faults if step.saves or any(admission.checkpoint for admission in admissions) else None

    def run(self, layout: Layout, intermediates: dict[str, Tensor]) -> StepOutput:
        """Never waits for the device, so it can be captured."""
        plan, rows, drafter = layout.plan, self.table.rows, self.stage.drafter
        step = Pass(ops.prepare(rows, plan, self._page_size), dict(intermediates), self.state, rows)
        if drafter and self._place.is_first:
            step.intermediates.update(
                {name: s.zeros(plan.num_tokens, self.device) for name, s in drafter.intermediates.items()}
            )
        hidden = self.stage.model.forward(step, self._taps)
        if hidden is None:
            return StepOutput(step.intermediates)
        if plan.num_sampled == 0:
            if drafter:
                drafter.absorb(step)
            return StepOutput({}, hidden)

        sampled = hidden if layout.sampled_tokens is None else hidden.index_select(0, layout.sampled_tokens)
        logits = self.stage.model.logits(sampled, self._logits[: len(sampled)]).view(plan.num_sampled, plan.width, -1)
        picks = ops.sample(
            logits, rows, self.table.sampling, step.batch, self._masks.view(plan.num_sampled, plan.width)
        )
        commit = ops.verify(picks, rows, self.table.sampling, step.batch)
        ops.apply_commit(rows, commit)
        if drafter:
            drafter.absorb(step)
        if drafter and layout.drafts:
            row_ids = plan.rows[: plan.num_sampled]
            drafts, counts = drafter.propose(step, rows, self.table.sampling, row_ids)
            commit[:, -drafts.shape[1] :] = drafts
            torch.mul(counts, self.table.speculate.index_select(0, row_ids), out=commit[:, NUM_DRAFTS])
            ops.apply_commit(rows, commit)
        return StepOutput({}, hidden, logits, commit)
