"""The logprobs that a step's requests ask for, in the engine's `logprobs_mode`. They stay on the device."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from enfilade.kernels.layouts import HEADER
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.layers.sampler import gather_logits
from enfilade.runtime.rank.round import Round, StepOutput
from enfilade.runtime.rank.staging import upload
from enfilade.runtime.sampling import logprobs
from enfilade.runtime.sampling.processed_logits import processed_logits
from enfilade.runtime.steps import Step


def score_prompts(step: Step, hidden: Tensor, runner: Round, config: EngineConfig) -> list[list[Tensor]]:
    """Every shard of the last stage must call this, since the LM head is sharded across them.

    A prompt is not sampled, so its logits are never processed.
    """
    offsets = list(accumulate((chunk.size for chunk in step.chunks), initial=len(step.rounds) * step.width))

    def score(sequence: int, count: int, top: int) -> list[Tensor]:
        index = sequence - len(step.rounds)
        row, start, _ = step.chunks[index]
        states = hidden[offsets[index] : offsets[index] + count]

        def logits_of(span: slice) -> Tensor:
            logits = torch.empty(len(states[span]), config.model.vocab_size, device=hidden.device)
            return runner.stage.model.logits(states[span], logits)

        tokens = runner.table.rows.tokens[row, start + 1 : start + 1 + count]
        return logprobs.score(logits_of, tokens, top, config.options.logprobs_mode)

    return [score(*entry) for entry in step.prompt_logprobs]


def score_commits(step: Step, output: StepOutput, runner: Round, mode: str) -> dict[int, list[Tensor]]:
    """Sequences are scored together if they want as many top logprobs, so that a large request slows no other.

    Every shard of the last stage must call this too. They gather the logits of these sequences only.
    """

    def whole_logits(slots: Tensor) -> Tensor:
        assert output.logits is not None
        return gather_logits(
            runner.sampler.mesh, output.logits.flatten(0, 1)[slots], runner.table.sampling.marks.shape[1]
        )

    def score(top: int) -> list[Tensor]:
        assert output.logits is not None and output.commit is not None
        wanted = [i * step.width + j for i, k in step.logprobs if k == top for j in range(step.width)]
        positions = upload(wanted, output.logits.device, np.int64)
        commit = output.commit
        tokens = commit[:, HEADER : HEADER + step.width].flatten()[positions]
        if mode.startswith("raw"):
            return logprobs.score(lambda span: whole_logits(positions[span]), tokens, top, mode)

        def processed(span: slice) -> Tensor:
            slots = positions[span]
            commits, offsets, masks = commit[slots // step.width], slots % step.width, runner.masks.bits[slots]
            return processed_logits(whole_logits(slots), commits, offsets, masks, runner.table.sampling)

        return logprobs.score(processed, tokens, top, mode, logprobs.PROCESSED_SLICE)

    return {top: score(top) for top in sorted({top for _, top in step.logprobs})}
