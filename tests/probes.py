"""A worker and a drafter that let tests see into ranks. Ranks import this module, so it must stay light."""

import contextlib
import os
import socket
import sys
import threading
from dataclasses import replace
from unittest import mock

import torch

from enfilade.kernels import ops
from enfilade.kernels.layouts import SPARE_ROW
from enfilade.kernels.reference import sampling as reference_sampling
from enfilade.runtime.drafters.script import ScriptDrafter
from enfilade.runtime.inventory import tensor_bytes
from enfilade.runtime.models.base import Spec
from enfilade.runtime.rank import snapshots
from enfilade.runtime.rank.graphs import Graphs
from enfilade.runtime.rank.worker import Worker
from enfilade.runtime.steps import CAPTURE, FEATURE_RESTORE, RESTORE, Step

CYCLE, POISON = -1, 299
PROBE = {"worker_cls": "tests.probes:ProbeWorker", "show_progress": False}
ORACLE = {"speculative_config": {"method": "tests.probes:OracleDrafter", "num_speculative_tokens": 7}}


class OracleDrafter(ScriptDrafter):
    """Proposes the request's script, wrong from one place on. With `CYCLE` the place moves with the row's length."""

    def __init__(self, config, mesh, weights, target):
        super().__init__(config, mesh, weights, target)
        self.vocab_size = config.model.vocab_size
        self.wrong_from = torch.full((), CYCLE, device=weights.device)

    def propose(self, step, rows, sampling, row_ids):
        drafts, counts = super().propose(step, rows, sampling, row_ids)
        cycling = (rows.length[row_ids] * 5 + rows.length[row_ids] // 8)[:, None] % 8
        wrong_from = torch.where(self.wrong_from == CYCLE, cycling, self.wrong_from)
        wrong = torch.arange(self.max_drafts, device=drafts.device) >= wrong_from
        return (drafts + wrong) % self.vocab_size, counts


class LedgerDrafter(ScriptDrafter):
    """Has per-row state on every stage: the sum of the ids that the row has prefilled, which it cannot recompute."""

    taps = range(4)

    def __init__(self, config, mesh, weights, target):
        super().__init__(config, mesh, weights, target)
        self.row_state = {"ledger": Spec((4,), torch.int64)}

    def tap(self, step, layer, residual):
        plan = step.batch.plan
        for i in range(plan.num_rounds, len(plan.rows)):
            step.state["ledger"][plan.rows[i], layer] += step.batch.ids[plan.offsets[i] : plan.offsets[i + 1]].sum()


class ProbeWorker(Worker):
    def start(self, *arguments):
        self.seen = None
        return super().start(*arguments)

    def pid(self):
        return os.getpid()

    def graph_count(self):
        return len(self.graphs)

    def imported(self, module):
        return module in sys.modules

    def wrong_from(self, place):
        self.stage.drafter.wrong_from.fill_(place)

    def ledger(self):
        return self.round.state["ledger"][1].tolist()

    def layer_bytes(self):
        return tensor_bytes(self.stage.model.layers)

    def spare_row_is_written(self):
        return any(self.round.state[name][0].any() for name in self.stage.row_state)

    def hang(self, rank):
        if rank == self.parallel.rank:
            threading.Event().wait()

    def throw(self, rank):
        if rank == self.parallel.rank:
            raise ZeroDivisionError("planted")

    def poison(self):
        """Fill all that an idle engine with an empty prefix cache must never read."""
        self.round._logits.fill_(torch.nan)
        for name in (*self.stage.paged_state, *self.stage.scratch):
            self.round.state[name].view(torch.uint8).fill_(255)  # NaN in every format.
        for buffer in self.graphs._intermediates.values():
            buffer.fill_(torch.nan)

    def watch_features(self):
        """Like `watch`, for the drafter's feature sum as it is before its norm. Only the last stage has it."""
        if not self.parallel.is_last:
            return None
        backbone, seen = self.stage.drafter.backbone, getattr(self, "features", [])
        self.features = []

        def store(features, step):
            self.features.extend(features.tolist())
            type(backbone).store(backbone, features, step)

        backbone.store = store
        return seen

    def shadow(self):
        """Verify the oracle's drafts, so that some are accepted, and return what the real drafter has proposed."""
        if not self.parallel.is_last:
            return None
        drafter, seen = self.stage.drafter, getattr(self, "proposals", [])
        oracle, self.proposals = OracleDrafter(self.config, self.mesh, self, self.stage.model), []

        def propose(step, rows, sampling, row_ids):
            drafts, counts = type(drafter).propose(drafter, step, rows, sampling, row_ids)
            for row, own, count in zip(row_ids.tolist(), drafts.tolist(), counts.tolist(), strict=True):
                if not rows.finish[row]:
                    self.proposals.append([rows.tokens[row, : rows.length[row]].tolist(), own[:count]])
            return oracle.propose(step, rows, sampling, row_ids)

        drafter.propose = propose
        return seen

    def watch(self):
        """Return what each round found in its row since the last call, and start again."""
        seen, self.seen = self.seen, []
        return seen

    def update_rows(self, step):
        super().update_rows(step)
        if self.seen is not None:
            rows = self.round.table.rows
            for row in step.rounds:
                length, drafts = int(rows.length[row]), rows.drafts[row, : rows.num_drafts[row]].tolist()
                if not rows.finish[row]:
                    self.seen.append([rows.tokens[row, :length].tolist(), drafts])


class PaddingWorker(ProbeWorker):
    """Pads small prefills as a card would, also on the CPU."""

    def start(self, rows, *arguments):
        graphs, self.filled = super().start(rows, *arguments), 0
        if self.device.type == "cpu":
            self.graphs = Graphs(replace(self.config, device="cuda"), self.round, rows, self.parallel)
        return graphs

    def update_rows(self, step):
        super().update_rows(step)
        self.filled += bool(step.chunks and step.rounds and SPARE_ROW in (chunk.row for chunk in step.chunks))

    def padded_steps(self):
        """Of those that had both rounds and chunks."""
        return self.filled


class LenientVerifier(Worker):
    """A planted bias: about one first draft in four is accepted, whatever the target picked."""

    def step(self, message):
        verify = ops.verify

        def lenient(picks, rows, sampling, batch):
            row_ids = batch.plan.rows[: len(picks)]
            lucky = ((sampling.seed[row_ids] + rows.length[row_ids]) % 4 == 0) & (batch.depth[: len(picks)] > 1)
            picks[:, 0] = torch.where(lucky, rows.drafts[row_ids, 0], picks[:, 0])
            return verify(picks, rows, sampling, batch)

        with mock.patch.object(ops, "verify", lenient):
            super().step(message)


class ForgetsTheRejection(Worker):
    """A planted bias in the ratio test: after a rejection it draws from all of the target's distribution."""

    def step(self, message):
        ratio_test = reference_sampling._ratio_test

        def forgetful(scores, cut, drafted, draft, seed, position):
            is_accepted = ratio_test(scores, cut, drafted, draft, seed, position) == draft
            return draft if is_accepted else reference_sampling._draw(scores, cut, seed, position)

        with mock.patch.object(reference_sampling, "_ratio_test", forgetful):
            super().step(message)


class Stumbles(Worker):
    """It raises in the engine's third step."""

    def step(self, message):
        if Step(*message).id == 3:
            raise ZeroDivisionError("planted")
        super().step(message)


class Allergic(ProbeWorker):
    """Its last rank ends when it meets a row that starts with `POISON`. In the driver's own process it raises."""

    def update_rows(self, step):
        super().update_rows(step)
        rows = [*step.rounds, *(chunk.row for chunk in step.chunks)]
        if self.parallel.rank == self.config.num_ranks - 1 and POISON in self.round.table.rows.tokens[rows, 0].tolist():
            if self.config.num_ranks == 1:
                raise MemoryError("planted")
            os._exit(9)

    def corrupt(self, rank):
        if rank == self.parallel.rank:
            self.stage.model.layers[min(self.stage.model.layers)].mlp_norm.weight[3] += 1


SPOILERS = {
    "shape": lambda target: target.new_zeros(2, *target.shape),
    "type": lambda target: target.double(),
    "midway": lambda target: target.as_strided(target.shape, [0] * target.ndim),  # PyTorch refuses to write it.
}


def spoiling(runner, traps):
    """A patch that spoils the last tensor of a snapshot's next copy. `traps` has a spoiler's name by kind of copy."""

    def trapped(pairs, check=snapshots.check):
        if pairs:
            name, (source, target) = list(pairs.items())[-1]
            saved = any(target._base is slots for slots in runner.snapshots.slots.values())
            if how := traps.pop(CAPTURE if saved else FEATURE_RESTORE if name in runner.stage.features else RESTORE, 0):
                pairs[name] = source, SPOILERS[how](target)
        check(pairs)

    return mock.patch.object(snapshots, "check", trapped)


class Clumsy(ProbeWorker):
    """When it is told to, it fails at the end of a snapshot's copy."""

    def start(self, *arguments):
        self.traps = {}
        return super().start(*arguments)

    def spoil(self, rank, kind):
        if rank == self.parallel.rank:
            self.traps[kind] = "midway"

    def update_rows(self, step):
        with spoiling(self.round, self.traps):
            super().update_rows(step)


class DiesLoading(Worker):
    def load(self):
        if self.parallel.rank == 1:
            os.write(2, b"last words\n")
            os._exit(9)
        return super().load()


class Doomed(ProbeWorker):
    """Once the file `doom` is in its model's folder, every round raises. With `stall` there, every round hangs.

    With `no prefill`, every chunk of several tokens raises.
    """

    def update_rows(self, step):
        super().update_rows(step)
        if step.rounds and (self.config.model.folder / "doom").exists():
            raise ZeroDivisionError("planted")
        if any(chunk.size > 1 for chunk in step.chunks) and (self.config.model.folder / "no prefill").exists():
            raise ZeroDivisionError("planted")
        while step.rounds and (self.config.model.folder / "stall").exists():
            torch.ones(256, 256) @ torch.ones(256, 256)


class Sociable(ProbeWorker):
    """Another thread opens a connection of its own just while the ranks connect, as Ray's threads may."""

    def _connect(self, rendezvous):
        listener, new_group = socket.create_server(("127.0.0.1", 0)), torch.distributed.new_group

        def meanwhile(*arguments, **settings):
            if not hasattr(self, "ends"):
                self.ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
            return new_group(*arguments, **settings)

        with listener, mock.patch.object(torch.distributed, "new_group", meanwhile):
            return super()._connect(rendezvous)

    def echo(self):
        with contextlib.suppress(OSError):
            self.ends[0].sendall(b"x")
            return self.ends[1].recv(1)

    def variable(self, name):
        return os.environ.get(name)


class Reciter(ProbeWorker):
    """Every answer is `Reciter.ids`, as far as its stop ids and its length allow. For a rank in the test's process."""

    ids = ()

    def step(self, message):
        step = Step(*message)
        forced = [each._replace(script=self.ids, params=each.params._replace(forced=True)) for each in step.admissions]
        super().step(step._replace(admissions=forced))
