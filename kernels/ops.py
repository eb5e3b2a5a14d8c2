"""The one door to the kernels. Each op here has a PyTorch reference, which is also the CPU path, and a Triton version.

On a GPU no op waits for the device, and the same inputs always give the same bits.
"""

from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from enfilade.kernels.layouts import Batch, Plan, Rows, Sampling


def route_name(device: torch.device) -> str:
    """The family of kernels that serves a device."""
    return "triton" if device.type == "cuda" else "reference"


@cache
def _route(device: torch.device) -> ModuleType:
    return import_module(f"enfilade.kernels.{route_name(device)}")


def prepare(rows: Rows, plan: Plan, page_size: int) -> Batch:
    """Lay out a step's tokens. A round takes its anchor and as many drafts as the width and the row's limit allow."""
    return _route(rows.tokens.device).prepare(rows, plan, page_size)


def embed(ids: Tensor, weight: Tensor, first_id: int) -> Tensor:
    """Look ids up in a table that starts at `first_id`, as float32. Ids outside it give zeros."""
    return _route(ids.device).embed(ids, weight, first_id)


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    """Add `update` to the float32 `residual` in place, and return its RMS norm in the weight's type."""
    return _route(residual.device).add_norm(residual, update, weight, eps)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`. `out` is contiguous, and of x's type or float32."""
    return _route(x.device).linear(x, weight, bias, out)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`, where the weight's rows are the gate's followed by the up projection's."""
    return _route(x.device).gated_linear(x, weight, bias)


def rope_store(
    qkv: Tensor, cache: Tensor, batch: Batch, rotation: Tensor, q_norm: Tensor | None, k_norm: Tensor | None, eps: float
) -> Tensor:
    """Norm and rotate queries and keys, write keys and values to the cache, and return the queries.

    `qkv` is [tokens, (heads + 2 * KV heads) * head size], and the result [tokens, heads, head size].
    `cache` is [pages, 2, KV heads, page size, head size]. `rotation` is float32 [positions, head size]: the cosines,
    then the sines, of the angles by which the head's first half turns toward its second.
    """
    return _route(qkv.device).rope_store(qkv, cache, batch, rotation, q_norm, k_norm, eps)


def attend(q: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
    """Causal attention over the paged cache, as [tokens, heads * head size]. Padding tokens give zeros.

    Cache slots past a sequence's end may hold anything, NaN included.
    """
    return _route(q.device).attend(q, cache, batch, scale)


def sample(logits: Tensor, rows: Rows, sampling: Sampling, batch: Batch, allowed: Tensor | None = None) -> Tensor:
    """Pick the target's token at each position, as if the drafts before it were accepted.

    `logits` is float32 [sampled, width, vocabulary], and is left as it is. `allowed` is an optional bit mask,
    [sampled, width, ceil(vocabulary / 32)]. The result is [sampled, width]: -1 past a sequence's depth, and where a
    logit is NaN or +inf or no token is left.

    The order is bias, penalties, masks, temperature, min-p, top-k, top-p; tokens tied at a cut all stay. The pick is
    the argmax after Gumbel noise keyed by (seed, position, token id), with ties to the lower id.
    """
    return _route(logits.device).sample(logits, rows, sampling, batch, allowed)


def verify(picks: Tensor, rows: Rows, sampling: Sampling, batch: Batch) -> Tensor:
    """Accept drafts while they equal the picks, cut at a stop id or the limit, and return the commit.

    This counts the new tokens in `sampling.marks`, and leaves `rows` to `apply_commit`. Unused columns are zero.
    """
    return _route(picks.device).verify(picks, rows, sampling, batch)


def apply_commit(rows: Rows, commit: Tensor) -> None:
    """Move rows to the state that a commit describes. Lines from another generation are ignored."""
    _route(commit.device).apply_commit(rows, commit)


def ngram_draft(rows: Rows, row_ids: Tensor, shortest: int, longest: int) -> tuple[Tensor, Tensor]:
    """Propose what followed the latest earlier occurrence of each row's longest matching suffix.

    Returns drafts [sequences, K] and their counts: K, or zero (with zeros for drafts) for no match or a finished row.
    A continuation that runs into the row's end repeats.
    """
    return _route(row_ids.device).ngram_draft(rows, row_ids, shortest, longest)
