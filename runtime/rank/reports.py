"""Tells the driver what each step did. A thread of its own waits for the device, so that the worker never does."""

import queue
import threading
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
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
    Rows,
)
from enfilade.parallel.executor.group import Emit
from enfilade.runtime.models.base import Model
from enfilade.runtime.rank.round import StepOutput
from enfilade.runtime.rank.staging import download, upload
from enfilade.runtime.sampling import logprobs
from enfilade.runtime.steps import Outcome, Step, StepResult

_FINISH = {LIVE: None, STOPPED: "stop", AT_LIMIT: "length", NOT_FINITE: "error"}


class _Pending(NamedTuple):
    step: Step
    commit: Tensor | None
    scores: dict[int, list[Tensor]]
    prompt_scores: list[list[Tensor]]
    ready: torch.cuda.Event | None


def score_prompts(step: Step, hidden: Tensor, model: Model, rows: Rows, vocab_size: int) -> list[list[Tensor]]:
    """Every shard of the last stage must call this, since the head is cut across them."""
    offsets = list(accumulate((chunk.size for chunk in step.chunks), initial=len(step.rounds) * step.width))

    def score(sequence: int, count: int, top: int) -> list[Tensor]:
        index = sequence - len(step.rounds)
        row, start, _ = step.chunks[index]
        states = hidden[offsets[index] : offsets[index] + count]

        def logits_of(span: slice) -> Tensor:
            return model.logits(states[span], torch.empty(len(states[span]), vocab_size, device=hidden.device))

        return logprobs.score(logits_of, rows.tokens[row, start + 1 : start + 1 + count], top)

    return [score(*entry) for entry in step.prompt_logprobs]


def _score_commits(step: Step, products: StepOutput) -> dict[int, list[Tensor]]:
    """Sequences are scored together if they want as many top logprobs, so that a large request slows no other."""

    def score(top: int) -> list[Tensor]:
        assert products.logits is not None and products.commit is not None
        wanted = [i * step.width + j for i, k in step.logprobs if k == top for j in range(step.width)]
        positions, logits = upload(wanted, products.logits.device, np.int64), products.logits.flatten(0, 1)
        tokens = products.commit[:, HEADER : HEADER + step.width].flatten()[positions]
        return logprobs.score(lambda span: logits[positions[span]], tokens, top)

    return {top: score(top) for top in {top for _, top in step.logprobs}}


def _outcome(line: list[int]) -> Outcome:
    drafts = (len(line) + HEADER + 1) // 2
    tokens, proposal = line[HEADER : HEADER + line[COUNT]], line[drafts : drafts + line[NUM_DRAFTS]]
    return Outcome(tokens, _FINISH[line[FINISH]], line[VERIFIED], proposal)


class Reporter:
    def __init__(self, emit: Emit, device: torch.device, on_error: Callable[[Exception], None]) -> None:
        self._emit, self._device, self._on_error = emit, device, on_error
        self._queue: queue.SimpleQueue[_Pending | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="enfilade-reports", daemon=True)
        self._thread.start()

    def report(self, step: Step, products: StepOutput, prompt_scores: list[list[Tensor]]) -> None:
        commit = None if products.commit is None else download(products.commit)
        scores = {top: [download(t) for t in tensors] for top, tensors in _score_commits(step, products).items()}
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
            while pending := self._queue.get():
                if pending.ready:
                    pending.ready.synchronize()
                self._emit("result", self._result(pending))
        except Exception as error:
            self._on_error(error)

    @staticmethod
    def _result(pending: _Pending) -> StepResult:
        step = pending.step
        lines = [] if pending.commit is None else pending.commit.tolist()[: step.num_sampled]
        outcomes = [_outcome(line) for line in lines]
        scored, taken = [], dict.fromkeys(pending.scores, 0)
        for sequence, top in step.logprobs:
            span = slice(taken[top], taken[top] + len(outcomes[sequence].tokens))
            scored.append(logprobs.to_lists(pending.scores[top], span))
            taken[top] += step.width
        prompts = [logprobs.to_lists(scores, slice(None)) for scores in pending.prompt_scores]
        rows = [*step.rounds, *(chunk.row for chunk in step.chunks)]
        outcomes = [outcome for outcome, row in zip(outcomes, rows, strict=False) if row != SPARE_ROW]
        return StepResult(step.id, outcomes, scored, prompts)
