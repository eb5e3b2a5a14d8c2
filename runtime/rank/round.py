"""The device's work in one step on one stage. Prefill, plain decoding and verification are all this one function."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import NUM_DRAFTS, Batch, Plan
from enfilade.parallel.collectives import Mesh
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.layers.sampler import Sampler
from enfilade.runtime.layers.state import Pass
from enfilade.runtime.models.base import FLOORS
from enfilade.runtime.rank.inputs import StepInputs, prepare_inputs
from enfilade.runtime.rank.kv_cache import KVCache
from enfilade.runtime.rank.masks import Masks
from enfilade.runtime.rank.padding import MOST_SAMPLED_CHUNKS
from enfilade.runtime.rank.rows import RowTable
from enfilade.runtime.rank.snapshots import SnapshotStore
from enfilade.runtime.rank.stage import Stage
from enfilade.runtime.steps import CAPTURE, Admission, Chunk, Fault, RowParams, Step


class StepOutput(NamedTuple):
    """What a step leaves on a stage. The last stage has `hidden`, and `logits` and `commit` if anything was sampled."""

    intermediates: dict[str, Tensor]
    hidden: Tensor | None = None
    logits: Tensor | None = None
    """Of this shard's ids."""
    commit: Tensor | None = None


class Round:
    """Owns a rank's rows, state and scratch."""

    def __init__(
        self,
        config: EngineConfig,
        parallel: ParallelState,
        stage: Stage,
        rows: int,
        pages: int,
        snapshots: int,
        device: torch.device,
        sliding_groups: int = 0,
    ) -> None:
        self.stage = stage
        self.device = device
        self._parallel = parallel
        self._page_size = config.options.block_size
        self.table = RowTable(config, rows, parallel.is_last, device, sliding_groups)
        self.most_sampled = rows + MOST_SAMPLED_CHUNKS

        # Row 0 and page 0 take the padding's writes.
        self.state = {name: spec.zeros(rows + 1, device) for name, spec in stage.row_state.items()}
        self.state |= {name: spec.zeros(self.most_sampled, device) for name, spec in stage.scratch.items()}
        self.kv_cache = KVCache(stage.paged_state, pages, sliding_groups, device)
        self.state |= self.kv_cache.tensors
        self.state[FLOORS] = self.table.first_valid_positions
        self.snapshots = SnapshotStore(
            stage, self.state, self.kv_cache, rows, snapshots, config.options.saves_features, device
        )

        self._taps = dict.fromkeys(stage.drafter.taps, stage.drafter.tap) if stage.drafter else {}
        # One buffer for every graph's logits, which would otherwise each keep their own.
        positions = self.most_sampled * (config.max_drafts + 1) if parallel.is_last else 0
        self._logits = torch.empty(positions, parallel.vocab_share(config.model.vocab_size), device=device)
        self.masks = Masks(positions, config.model.vocab_size, device)
        self.sampler = Sampler(stage.model.head.mesh if parallel.is_last else Mesh(parallel))

    def update(self, step: Step) -> list[Fault] | None:
        """Apply a step's changes to the rows. If it has saves or restores, returns those that failed."""
        admissions = [Admission._make([*head, RowParams(*params)]) for *head, params in step.admissions]
        faults = []
        if step.saves or step.retired or admissions:
            faults = self.snapshots.update(step, admissions)
        if admissions:
            self.table.admit(admissions, step.first_valid_positions)
        for fault in faults:
            if fault.kind != CAPTURE:  # No kernel may meet state that does not match the row's position.
                self.table.freeze(admissions[fault.entry].row)
        self.table.add_pages(step.pages, step.bundles)
        if step.masks and self._parallel.is_last:
            self.masks.put(step.masks)
        self.set_gathering(self._has_wide_top_k(step))
        has_copies = step.saves or any(admission.snapshot_slot for admission in admissions)
        return faults if has_copies else None

    def set_gathering(self, always: bool) -> None:
        """Whether the next runs gather all their logits, however many there are."""
        self.sampler = self.sampler._replace(always_gathers=always)

    def run(self, inputs: StepInputs, intermediates: dict[str, Tensor]) -> StepOutput:
        """Forward, sample, verify and draft. It never waits for the device, so a CUDA graph can capture it."""
        plan = inputs.plan
        rows = self.table.rows
        drafter = self.stage.drafter
        batch, window_batches = self._prepare(plan)
        step = Pass(batch, dict(intermediates), self.state, rows, window_batches=window_batches)
        if drafter and self._parallel.is_first:
            step.intermediates.update(
                {name: s.zeros(plan.num_tokens, self.device) for name, s in drafter.intermediates.items()}
            )
        hidden = self.stage.model.forward(step, self._taps)
        if hidden is None:
            return StepOutput(step.intermediates)
        step = step._replace(hidden=hidden, proposes=bool(inputs.drafts and plan.num_sampled), sampler=self.sampler)
        if plan.num_sampled == 0:
            if drafter:
                drafter.absorb(step)
            return StepOutput({}, hidden)

        sampled = hidden if inputs.logits_indices is None else hidden.index_select(0, inputs.logits_indices)
        logits = self.stage.model.logits(sampled, self._logits[: len(sampled)]).view(plan.num_sampled, plan.width, -1)
        masks = self.masks.view(plan.num_sampled, plan.width)
        picks = self.sampler(logits, rows, self.table.sampling, step.batch, masks)
        commit = ops.verify(picks, rows, self.table.sampling, step.batch)
        ops.apply_commit(rows, commit)
        if drafter:
            drafter.absorb(step)
        if drafter and step.proposes:
            row_ids = plan.rows[: plan.num_sampled]
            drafts, counts = drafter.propose(step, rows, self.table.sampling, row_ids)
            commit[:, -drafter.max_drafts :][:, : drafts.shape[1]] = drafts
            torch.mul(counts, self.table.speculate.index_select(0, row_ids), out=commit[:, NUM_DRAFTS])
            ops.apply_commit(rows, commit)
        return StepOutput({}, hidden, logits, commit)

    def run_drafter(self, chunks: Sequence[Chunk]) -> None:
        """Have the drafter alone read tokens that it has skipped."""
        assert self.stage.drafter
        batch, _ = self._prepare(prepare_inputs([], 1, chunks, 0, False, self.device).plan)
        self.stage.drafter.absorb(Pass(batch, {}, self.state, self.table.rows))

    def _has_wide_top_k(self, step: Step) -> bool:
        if self._parallel.tp == 1 or not self.table.wide_top_k:
            return False
        sampled = [*step.rounds, *(row for row, *_ in step.chunks)][: step.num_sampled]
        return not self.table.wide_top_k.isdisjoint(sampled)

    def _prepare(self, plan: Plan) -> tuple[Batch, dict[str, Batch]]:
        """The full group's batch, and that of each cache in a sliding group. One kernel finds all their slots."""
        if not self.kv_cache.sliding_group_of:
            return ops.prepare(self.table.rows, plan, self._page_size), {}
        tables = self.table.page_tables
        stacked = ops.prepare(self.table.rows._replace(page_table=tables), plan, self._page_size)
        groups = zip(tables, stacked.slots, strict=True)
        batches = [stacked._replace(page_table=table, slots=slots) for table, slots in groups]
        return batches[0], {name: batches[group] for name, group in self.kv_cache.sliding_group_of.items()}
