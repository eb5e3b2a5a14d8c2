"""The real scheduler, prefix cache, receipts and copies, on two stages whose only maths is a digest of the tokens."""

import random
import zlib
from collections import deque
from functools import cache
from types import SimpleNamespace

import torch

from enfilade.kernels.layouts import LIVE
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.driver.blame import CrashBlame
from enfilade.runtime.driver.capacity import fit
from enfilade.runtime.driver.receipts import Receipts
from enfilade.runtime.driver.seqs import Seq
from enfilade.runtime.models.base import FLOORS, Spec
from enfilade.runtime.rank.memory import budget
from enfilade.runtime.rank.round import Round
from enfilade.runtime.rank.stage import Stage
from enfilade.runtime.steps import Outcome, RowParams
from tests.probes import spoiling
from tests.runtime.test_scheduler import FakeRanks, answer, make_scheduler

PAGE, SPAN, LONGEST, ROWS, DRAFTS = 4, 6, 48, 3, 2
NAN, JUNK = 7, -1
"""A sequence with this token overflows."""
FEATURES = {"ring": Spec((SPAN,), torch.int64), "kept": Spec((2,), torch.int64)}


def digest(tokens):
    return zlib.crc32(bytes(tokens)) + 1 if tokens else 0


def make_stage(last, recurrent):
    state = {"matrix": Spec((2,), torch.int64), "tail": Spec((3 + last,), torch.int64)} if recurrent else {}
    features = FEATURES if last else {}
    drafter = SimpleNamespace(
        features=tuple(features), feature_span=SPAN, taps=(), tap=None, lookahead=0, may_fall_behind=False
    )
    model = SimpleNamespace(head=SimpleNamespace(mesh=None))  # Nothing is sampled.
    return Stage(model, drafter, {}, {"kv": Spec((PAGE,), torch.int64)}, state | features, {})


@cache
def configure(folder, **options):
    sizes = {"max_model_len": LONGEST, "max_num_seqs": ROWS, "max_num_batched_tokens": 16, "block_size": PAGE}
    drafter = {"method": "ngram", "num_speculative_tokens": DRAFTS}
    return resolve(
        EngineOptions.from_keywords(folder, pp=2, device="cpu", speculative_config=drafter, **sizes | options)
    )


def assert_holds(tensors, tokens, first_valid):
    """That a row's or a slot's tensors, by name, are those of `tokens`."""
    for name, tensor in tensors.items():
        if name == "ring":
            seen, ring = range(max(first_valid, len(tokens) - SPAN), len(tokens)), tensor.tolist()
            assert [ring[at % SPAN] for at in seen] == [digest(tokens[: at + 1]) for at in seen]
        elif name != "kept" or len(tokens) > first_valid:
            assert set(tensor.tolist()) == {digest(tokens)}, name


class Ranks(FakeRanks):
    """Every read is checked. A row that a stage has frozen gives junk, as its state on the others would."""

    def __init__(self, config, stages, capacity):
        super().__init__(capacity, random.Random(0))
        sizes = capacity.max_num_seqs, capacity.num_pages, capacity.num_snapshots
        self.rounds = [
            Round(config, config.parallel_state(i), s, *sizes, torch.device("cpu")) for i, s in enumerate(stages)
        ]
        self.receipts, self.traps = [deque(), deque()], [{}, {}]

    def run(self, step):
        for rank, runner in enumerate(self.rounds):
            with spoiling(runner, self.traps[rank]):
                if (faults := runner.update(step)) is not None:
                    self.receipts[rank].append((step.id, faults))
        without_features, admitted = (
            dict(step.first_valid_positions),
            {admission.row: admission for admission in step.admissions},
        )
        for row in {*step.retired, *admitted}:
            if (
                row not in admitted
                or row in without_features
                or not admitted[row].snapshot_slot
                or self._frozen(row)[1]
            ):
                assert not any(self.rounds[1].state[name][row].any() for name in FEATURES), "features outlived a row"
        return super().run(step)

    def _frozen(self, row):
        return [runner.table.rows.finish[row] != LIVE for runner in self.rounds]

    def compute(self, row, tokens, start):
        spoilt = any(self._frozen(row))
        wanted = [digest(tokens[: at + 1]) for at in range(len(tokens))]
        for runner in self.rounds:
            table, kv = runner.table.rows.page_table[row].tolist(), runner.state["kv"].numpy()
            places = [table[at // PAGE] for at in range(len(tokens))], [at % PAGE for at in range(len(tokens))]
            kv[places[0][start:], places[1][start:]] = JUNK if spoilt else wanted[start:]
            if not spoilt:
                assert kv[places].tolist() == wanted
                own = {name: runner.state[name][row] for name in runner.stage.row_state}
                assert_holds(own, tokens[:start], int(runner.state[FLOORS][row]))
        self._store(row, tokens[: len(self.rows[row]["tokens"])], start)

    def _store(self, row, tokens, start):
        spoilt = any(self._frozen(row))
        for runner in self.rounds:
            for name in runner.stage.row_state:
                line = runner.state[name].numpy()[row]
                for at in range(start, len(tokens)):
                    line[at % SPAN if name == "ring" else ...] = JUNK if spoilt else digest(tokens[: at + 1])

    def commit(self, row, drafts, step):
        state = self.rows[row]
        if NAN in state["tokens"]:
            state["finish"], self.last_commit[row] = "error", step.id
            return Outcome([], "error", 0)
        start, outcome = len(state["tokens"]), super().commit(row, drafts, step)
        self._store(row, state["tokens"][:-1], start)
        return outcome._replace(tokens=[9] * len(outcome.tokens)) if any(self._frozen(row)) else outcome


class Rig:
    """Steps run as they are planned. Their results and receipts arrive when a test says so."""

    def __init__(self, folder, slots, pages=60, features="on", recurrent=True):
        self.stages = [make_stage(last, recurrent) for last in (False, True)]
        size = sum(spec.bytes for spec in self.stages[1].snapshot_state(True).values())
        options = {"prefix_checkpoint_bytes": slots * size, "num_gpu_blocks_override": pages}
        self.config = config = configure(folder, prefix_features=features, **options)
        self.capacity = fit(
            config, [budget(config, config.parallel_state(i), s, 2**30, 0) for i, s in enumerate(self.stages)]
        )
        self.scheduler, self.receipts = make_scheduler(self.capacity, 2, (DRAFTS,)), Receipts(2)
        self.cache, self.table = self.scheduler.cache, self.scheduler.cache.snapshots
        self.ranks, self.results = Ranks(config, self.stages, self.capacity), deque()
        self.blame, self.wanted = CrashBlame(self.scheduler), {}

    def submit(self, prompt, count=1, **fields):
        seq = Seq(list(prompt), RowParams(len(prompt), min(len(prompt) + count, LONGEST)), **fields)
        self.wanted[seq] = list(prompt) if NAN in prompt else answer(prompt, seq.params.limit)
        self.scheduler.add(seq)
        return seq

    def plan(self):
        while step := self.scheduler.schedule():
            self.receipts.expect(step)
            self.results.append(self.ranks.run(step))

    def deliver(self, result=True, ranks=(0, 1)):
        """The next message of each of these kinds."""
        if result and self.results:
            self.receipts.on_result(self.results.popleft())
        for rank in ranks:
            if self.ranks.receipts[rank]:
                self.receipts.on_receipt(rank, *self.ranks.receipts[rank].popleft())
        for complete in self.receipts.complete():
            for seq, _, finish, *_ in self.blame.on_progress(self.scheduler.confirm(complete)):
                assert seq.tokens == self.wanted[seq][: len(seq.tokens)], "a wrong token got out"
                assert (finish == "error") == (NAN in seq.tokens)
                if finish:
                    assert seq.tokens == self.wanted.pop(seq)
        self.plan()

    def drain(self):
        for _ in range(2000):
            if not self.wanted and not self.scheduler.in_flight:
                return
            self.deliver()
        raise AssertionError("a request never ended")

    def run(self, prompt, **fields):
        seq = self.submit(prompt, **fields)
        self.drain()
        return seq

    def lose_ranks(self):
        self.results.clear()
        self.receipts.clear()
        self.ranks = Ranks(self.config, self.stages, self.capacity)
        self.wanted.pop(self.blame.on_failure(0), None)
