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


def store_context(
    kv: Tensor, cache: Tensor, batch: Batch, rotation: Tensor, k_norm: Tensor, eps: float, window: int
) -> None:
    """Norm and rotate a drafter's context keys, and store them with their values. Padding tokens store nothing.

    `kv` is [tokens, 2 * KV heads * head size]. With a `window` of zero, `cache` is paged, as for `rope_store`.
    Otherwise it is [rows, 2, KV heads, ring size, head size]: position p is at p modulo the ring size, which may be any
    number, and of a chunk that is longer only the end is stored.
    """
    _route(kv.device).store_context(kv, cache, batch, rotation, k_norm, eps, window)


def attend_block(
    qkv: Tensor,
    cache: Tensor,
    rows: Rows,
    row_ids: Tensor,
    rotation: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    eps: float,
    window: int,
    causal: bool,
) -> Tensor:
    """Attention of each row's block, which starts at its anchor, over the context before the anchor and the block.

    `qkv` is [sequences * block size, (heads + 2 * KV heads) * head size], not yet normed or rotated, and is not stored.
    `cache` is as `store_context` left it, and may hold NaN elsewhere. Position p sees position k if |p - k| < `window`
    (zero is no window) and, if `causal`, k <= p. The scale is 1 / sqrt(head size). Finished rows give zeros.
    """
    return _route(qkv.device).attend_block(qkv, cache, rows, row_ids, rotation, q_norm, k_norm, eps, window, causal)


def convolve_block(x: Tensor, base: Tensor, deltas: Tensor, size: int) -> Tensor:
    """DFlash2's dynamic convolution inside blocks of `size` tokens, in x's type, which may be float32.

    `out[j, c]` is the sum over taps t of `(base[t, c] + deltas[j, t, c // group size]) * x[j - t, c]`, with zeros
    before the block. `deltas` is [tokens, taps, groups], and may have any stride between tokens.
    """
    return _route(x.device).convolve_block(x, base, deltas, size)


def top_candidates(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` highest logits of each line, best first, and their places. Ties go to the lower place.

    `logits` is float32 [lines, vocabulary], with any stride between lines, and `count` is 64 at most. NaN counts as
    -inf. An entry that is -inf, as those past the end of a short vocabulary are, has the place 0.
    """
    return _route(logits.device).top_candidates(logits, count)


def walk_candidates(
    values: Tensor,
    ids: Tensor,
    gates: Tensor,
    predecessors: Tensor,
    successors: Tensor,
    rows: Rows,
    sampling: Sampling,
    row_ids: Tensor,
) -> Tensor:
    """DFlash2's path through the candidates, left to right from each row's anchor, as [sequences, K].

    `values` and `ids` are [sequences, K, candidates], `gates` [sequences, K, rank], and the codebooks [vocabulary,
    rank]. After token a, candidate b scores its value plus the sum of `predecessors[a] * gate * successors[b]`. A row
    with a temperature divides by it and adds `sample`'s noise for that position. NaN counts as -inf, ties go to the
    first candidate, and finished rows give zeros.
    """
    return _route(ids.device).walk_candidates(values, ids, gates, predecessors, successors, rows, sampling, row_ids)
