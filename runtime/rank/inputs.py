"""Turns a step's rounds and chunks into the tensors that the device reads, with one upload."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from enfilade.kernels.layouts import Plan
from enfilade.runtime.rank.staging import upload
from enfilade.runtime.steps import Chunk


class StepInputs(NamedTuple):
    """The arguments of `Round.run` that a CUDA graph keeps: the kernels' plan, and what only the runner needs."""

    plan: Plan
    logits_indices: Tensor | None
    """The token slots that need logits. None is all of them."""
    drafts: bool
    """Whether the step proposes drafts."""
    buffer: Tensor
    """The tensors above are views of this. It holds the lists of `input_columns`, one after another."""


def input_columns(rounds: Sequence[int], width: int, chunks: Sequence[Chunk], sampled: int) -> tuple[list[int], ...]:
    """A plan's rows, offsets and starts, and the logits indices."""
    rows = [*rounds, *(chunk.row for chunk in chunks)]
    offsets = list(accumulate([width] * len(rounds) + [chunk.size for chunk in chunks], initial=0))
    starts = [0] * len(rounds) + [chunk.start for chunk in chunks]
    # Each sampled sequence has `width` logits. A chunk needs only its last token's, and repeats it to fill the rest.
    logits_indices = list(range(len(rounds) * width)) if chunks else []
    for chunk_end in offsets[len(rounds) + 1 : sampled + 1]:
        logits_indices += [chunk_end - 1] * width
    return rows, offsets, starts, logits_indices


def prepare_inputs(
    rounds: Sequence[int], width: int, chunks: Sequence[Chunk], sampled: int, drafts: bool, device: torch.device
) -> StepInputs:
    columns = input_columns(rounds, width, chunks, sampled)
    host_rows, host_offsets, host_starts, host_indices = columns
    buffer = upload(host_rows + host_offsets + host_starts + host_indices, device)
    rows, offsets, starts, logits_indices = buffer.split([len(column) for column in columns])
    plan = Plan(
        rows,
        offsets,
        starts,
        num_tokens=host_offsets[-1],
        num_rounds=len(rounds),
        num_sampled=sampled,
        width=width,
        max_chunk=max((chunk.size for chunk in chunks), default=0),
        max_end=max((chunk.start + chunk.size for chunk in chunks), default=0),
    )
    return StepInputs(plan, logits_indices if chunks else None, drafts, buffer)
