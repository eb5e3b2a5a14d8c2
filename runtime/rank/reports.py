"""Tells the driver what each step did. A thread of its own waits for the device, so that the worker never does."""

import queue
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from enfilade.kernels.layouts import (
    AT_LIMIT,
    COUNT,
    FINISH,
    HEADER,
    LIVE,
    NOT_FINITE,
    NUM_DRAFTS,
    SPARE_ROW,
    STOPPED,
    VERIFIED,
)
from enfilade.parallel.executor.group import Emit
from enfilade.runtime.rank.round import StepOutput
from enfilade.runtime.rank.staging import download
from enfilade.runtime.sampling import logprobs
from enfilade.runtime.steps import Outcome, Step, StepResult

_FINISH = {LIVE: None, STOPPED: "stop", AT_LIMIT: "length", NOT_FINITE: "error"}


class _Pending(NamedTuple):
    step: Step
    commit: Tensor | None
    scores: dict[int, list[Tensor]]
    prompt_scores: list[list[Tensor]]
    ready: torch.cuda.Event | None


def _outcome(commit: list[int]) -> Outcome:
    """Read one sequence's row of a commit: the header, slots for its new tokens, and one slot fewer for its drafts."""
    first_draft = (len(commit) + HEADER + 1) // 2
    tokens = commit[HEADER : HEADER + commit[COUNT]]
    proposal = commit[first_draft : first_draft + commit[NUM_DRAFTS]]
    return Outcome(tokens, _FINISH[commit[FINISH]], commit[VERIFIED], proposal)


class Reporter:
    def __init__(self, emit: Emit, device: torch.device, on_error: Callable[[Exception], None]) -> None:
        self._emit = emit
        self._device = device
        self._on_error = on_error
        self._queue: queue.SimpleQueue[_Pending | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="enfilade-reports", daemon=True)
        self._thread.start()

    def report(
        self, step: Step, output: StepOutput, scores: dict[int, list[Tensor]], prompt_scores: list[list[Tensor]]
    ) -> None:
        commit = None if output.commit is None else download(output.commit)
        scores = {top: [download(t) for t in tensors] for top, tensors in scores.items()}
        prompt_scores = [[download(tensor) for tensor in tensors] for tensors in prompt_scores]
        ready = None
        if self._device.type == "cuda":
            ready = torch.cuda.Event(blocking=True)
            ready.record()
        self._queue.put(_Pending(step, commit, scores, prompt_scores, ready))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(5)

    def _serve(self) -> None:
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            while pending := self._queue.get():
                if pending.ready:
                    pending.ready.synchronize()
                self._emit("result", self._result(pending))
        except Exception as error:
            self._on_error(error)

    @staticmethod
    def _result(pending: _Pending) -> StepResult:
        step = pending.step
        commits = [] if pending.commit is None else pending.commit.tolist()[: step.num_sampled]
        outcomes = [_outcome(commit) for commit in commits]
        scored = []
        taken = dict.fromkeys(pending.scores, 0)  # Each sequence has `width` positions in the scores for its `top`.
        for sequence, top in step.logprobs:
            span = slice(taken[top], taken[top] + len(outcomes[sequence].tokens))
            scored.append(logprobs.to_lists(pending.scores[top], span))
            taken[top] += step.width
        prompts = [logprobs.to_lists(scores, slice(None)) for scores in pending.prompt_scores]
        # The driver does not know of the padding.
        rows = [*step.rounds, *(chunk.row for chunk in step.chunks)]
        outcomes = [outcome for outcome, row in zip(outcomes, rows, strict=False) if row != SPARE_ROW]
        return StepResult(step.id, outcomes, scored, prompts)
