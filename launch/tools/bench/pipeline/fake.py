"""Ranks that compute nothing. The last rank simulates every stage's GPU, and answers when a real one would."""

import queue
import random
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from enfilade.launch.tools.bench.pipeline.times import StageTimes
from enfilade.parallel.executor.group import Emit
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.rank.padding import PrefillPadding, graph_tokens
from enfilade.runtime.steps import Budget, Chunk, RowParams, Step, StepResult

ACCEPTANCE = 0.75
"""The chance that a draft is right, if those before it are."""
LINK = 1e-4
"""Seconds for a transfer between stages, in either direction."""


class Timeline:
    """When each stage runs each step, by the rules of `Worker.step`."""

    def __init__(self, times: StageTimes, layers: Sequence[int]) -> None:
        self._times, self._layers = times, layers
        self._hosts, self._devices = [0.0] * len(layers), [0.0] * len(layers)
        self._commits: dict[int, float] = {}
        self.work: list[tuple[float, list[float]]] = []
        """For each step: when it ended, and how long each stage's device worked on it."""

    def add(self, step: Step, now: float, in_graph: bool = False) -> float:
        """Queue a step that has just arrived, and return when it ends. `in_graph` is for one with chunks."""
        ready = self._commits.get(step.needs, 0.0) + LINK
        last = len(self._layers) - 1
        worked = []
        for stage, layers in enumerate(self._layers):
            launch = max(now, self._hosts[stage])
            self._hosts[stage] = launch + (0 if in_graph else self._times.host(step, layers))
            worked.append(self._times.device(step, layers, stage == last))
            # A device that catches up with its host waits for it.
            self._devices[stage] = max(max(launch, ready, self._devices[stage]) + worked[-1], self._hosts[stage])
            ready = self._devices[stage] + LINK
        self._commits[step.id] = self._devices[last]
        self.work.append((self._devices[last], worked))
        return self._devices[last]


class _Row:
    """Its answer is its prompt, over and over."""

    def __init__(self, prompt: list[int], limit: int, spare: int) -> None:
        self.length, self.limit, self.drafts, self.right = len(prompt), limit, 0, 0
        self.tokens = prompt * ((limit + spare) // len(prompt) + 1)


class TimedWorker:
    def __init__(self, config: EngineConfig, rank: int, rendezvous: Any, emit: Emit) -> None:
        self._simulates, self._max_drafts, self._emit = config.parallel_state(rank).is_last, config.max_drafts, emit
        self._on_gpu = replace(config, device="cuda")
        self._pad = PrefillPadding(self._on_gpu, config.max_num_seqs)
        self._rows: dict[int, _Row] = {}
        self._random = random.Random(0)
        self._due: queue.SimpleQueue[tuple[float, StepResult]] = queue.SimpleQueue()
        threading.Thread(target=self._answer, daemon=True).start()

    def load(self) -> str:
        return "a simulated rank"

    def files_read(self) -> list[Any]:
        return []

    def link_speeds(self) -> dict[str, float]:
        return {}

    def measure(self) -> Budget:
        return Budget(spare=2**40, row=1, page=1, row_state=0, graph_tokens=graph_tokens(self._on_gpu))

    def start(self, rows: int, pages: int, snapshots: int, sliding_groups: int) -> int:
        return 0

    def play(self, times: Sequence[Any], layers: Sequence[int]) -> None:
        """From now on, be stages with these times and these numbers of layers."""
        self._timeline = Timeline(StageTimes(*times), layers)

    def work(self) -> list[tuple[float, list[float]]]:
        return self._timeline.work

    def step(self, message: Sequence[Any]) -> None:
        if not self._simulates:
            return
        step = Step(*message)
        step = step._replace(chunks=[Chunk(*chunk) for chunk in step.chunks])
        filled = self._pad(step)
        due = self._timeline.add(filled or step, time.monotonic(), in_graph=bool(filled))
        for row, _, tokens, *_, params in step.admissions:
            self._rows[row] = _Row(tokens, RowParams(*params).limit, self._max_drafts)
        rows = [*step.rounds, *(chunk.row for chunk in step.chunks)][: step.num_sampled]
        outcomes: list[Any] = [self._round(self._rows[row], step) for row in rows]
        self._due.put((due, StepResult(step.id, outcomes, [], [])))

    def _round(self, row: _Row, step: Step) -> tuple[list[int], str | None, int, list[int]]:
        verified, start = min(row.drafts, step.width - 1), row.length
        row.length = min(start + 1 + min(row.right, verified), row.limit)
        row.drafts, row.right = self._max_drafts if step.drafts else 0, 0
        while row.right < row.drafts and self._random.random() < ACCEPTANCE:
            row.right += 1
        proposal = row.tokens[row.length : row.length + row.drafts]
        if row.right < row.drafts:
            proposal[row.right] ^= 1
        return row.tokens[start : row.length], "length" if row.length == row.limit else None, verified, proposal

    def _answer(self) -> None:
        while True:
            due, result = self._due.get()
            time.sleep(max(due - time.monotonic(), 0))
            self._emit("result", result)

    def _nothing(self, *_: Any) -> None:
        pass

    load_if_new = settle = close = interrupt = _nothing
