"""The interface to the kernels. Each op has a PyTorch reference, which is also the CPU path, and tuned backends.

On a GPU no op waits for the device, and the same inputs always give the same bits.
"""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from enfilade.kernels import backends
from enfilade.kernels.formats import Matrix
from enfilade.kernels.layouts import (
    PLAIN_HEADS,
    Activation,
    Batch,
    Compression,
    DeltaNet,
    DeltaState,
    Entries,
    Experts,
    HeadOptions,
    HyperConnection,
    Leaves,
    NormedUpdate,
    Plan,
    Router,
    Routes,
    Rows,
    Sampling,
    Tokens,
    Update,
    VocabShard,
)


def backend_name(device: torch.device) -> str:
    """The backend that serves a device, on this thread."""
    return _backend(device).__name__.rpartition(".")[2]


def _backend(device: torch.device) -> ModuleType:
    return _import_backend(device, backends.chosen.name, backends.chosen.invariant)


@cache
def _import_backend(device: torch.device, name: str | None, invariant: bool) -> ModuleType:
    if name is None and device.type == "cuda":
        name = backends.default_backend(torch.cuda.get_device_capability(device))
    elif name is None:
        name = "reference"
    return import_module(f"enfilade.kernels.invariant.{name}" if invariant else f"enfilade.kernels.{name}")


def prepare(rows: Rows, plan: Plan, page_size: int) -> Batch:
    """Lay out a step's tokens. A round takes its anchor and as many drafts as the width and the row's limit allow.

    `rows.page_table` may be a stack of tables, [KV cache groups, rows, max pages]. `slots` is then [groups, tokens].
    """
    return _backend(rows.tokens.device).prepare(rows, plan, page_size)


def embed(ids: Tensor, weight: Tensor, first_id: int) -> Tensor:
    """Look ids up in a table that starts at `first_id`, as float32. Ids outside it give zeros."""
    return _backend(ids.device).embed(ids, weight, first_id)


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, *, plus_one: bool = False) -> Tensor:
    """Add `update` to the float32 `residual` in place, and return its RMS norm in the weight's type.

    With `plus_one` the gain is 1 + `weight`, which is not rounded.
    """
    return _backend(residual.device).add_norm(residual, update, weight, eps, plus_one=plus_one)


def sandwich_norm(
    residual: Tensor, update: NormedUpdate | None, gains: Tensor | None, eps: float, dtype: torch.dtype
) -> Tensor | None:
    """Add the norm of `update` to the float32 `residual` in place, and return RMS norms of the sum in `dtype`.

    `gains` is float32 [norms, hidden], and the result [norms, tokens, hidden]. With no `gains` this only adds.
    """
    return _backend(residual.device).sandwich_norm(residual, update, gains, eps, dtype)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    """`cap * tanh(logits / cap)` in place, for float32 logits with any stride between rows. Infinities become NaN."""
    return _backend(logits.device).soft_cap(logits, cap)


def linear(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    *,
    groups: int = 1,
    float32: bool = False,
) -> Tensor:
    """`x @ weight.T + bias`, for a weight in any format. `formats.rounds_activations` says when x is rounded to FP8.

    The result has x's type, or with `float32` is not rounded to it. `out` is of x's type or float32, and may have any
    stride between rows. With `groups`, x's columns and the weight's outputs are each cut into that many parts, and part
    g meets part g.
    """
    backend = _backend(x.device)
    if isinstance(weight, Tensor) and groups == 1 and not float32:
        return backend.linear(x, weight, bias, out)
    if out is None:
        out = x.new_empty(len(x), weight.shape[0], dtype=torch.float32 if float32 else x.dtype)
    return backend.project(x, weight, bias, out, groups)


def linear_pair(x: Tensor, weight: Matrix, plain: Tensor) -> tuple[Tensor, Tensor]:
    """`linear` with each of two weights, in one launch if the tokens are few. The second result is float32."""
    out, wide = x.new_empty(len(x), weight.shape[0]), x.new_empty(len(x), len(plain), dtype=torch.float32)
    backend = _backend(x.device)
    if not backend.try_pair(x, weight, plain, out, wide):
        backend.project(x, weight, None, out, 1)
        backend.project(x, plain, None, wide, 1)
    return out, wide


def add_linear(residual: Tensor, x: Tensor, weight: Matrix) -> None:
    """Add `x @ weight.T`, unrounded, to the float32 `residual` in place. It is tuned for many rows only."""
    _backend(x.device).add_linear(residual, x, weight)


def tree_linear(x: Tensor, weight: Matrix, bias: Tensor | None, leaves: Leaves) -> Tensor:
    """A row-parallel `linear` in float32, in an order that 1, 2, 4 or 8 shards share. Invariant backends have it.

    Each leaf of x's columns is summed from zero, and the first also gets the bias. The leaves are then added pairwise.
    """
    return _backend(x.device).tree_linear(x, weight, bias, leaves)


def gated_linear(
    x: Tensor, weight: Matrix, bias: Tensor | None = None, activation: Activation = Activation.SILU
) -> Tensor:
    """The `activation` of two projections. The weight's rows are the gate's, followed by the up projection's."""
    return _backend(x.device).gated_linear(x, weight, bias, activation)


def norm_linear(x: Tensor, norm: Tensor, eps: float, weight: Matrix) -> Tensor:
    """`linear` of x's RMS norm, which is rounded to x's type. `x` may have any stride between tokens."""
    return _backend(x.device).norm_project(x, norm, eps, weight)


def sum_squares(qkv: Tensor, q_size: int, k_size: int, factors: tuple[float, float]) -> Tensor:
    """Each token's sums of squares of its queries and of its keys, times `factors`, as float32 [tokens, 2]."""
    return _backend(qkv.device).sum_squares(qkv, q_size, k_size, factors)


def tree_squares(qkv: Tensor, bounds: Tensor, widest: int, factors: tuple[float, float]) -> Tensor:
    """`sum_squares` in an order that 1, 2, 4 or 8 shards share. Invariant backends have it instead.

    `bounds` is int32 [2, leaves + 1]: the `Leaves` of the queries and of the keys, in qkv's columns. None is wider than
    `widest`. Each leaf's sum is multiplied by its factor, and the leaves are then added pairwise.
    """
    return _backend(qkv.device).tree_squares(qkv, bounds, widest, factors)


def rope_store(
    qkv: Tensor,
    cache: Tensor,
    batch: Batch,
    cos_sin_cache: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    cache_scales: Tensor | None = None,
    options: HeadOptions = PLAIN_HEADS,
) -> Tensor:
    """Norm and rotate queries and keys, write keys and values to the cache, and return the queries.

    `qkv` is [tokens, (heads + 2 * KV heads) * head size], and the result [tokens, heads, head size].
    `cache` is [pages, 2, KV heads, page size, head size], with any multiple of 16 bytes between pages. `cos_sin_cache`
    is float32 [positions, head size]: the cosines, then the sines, of the angles by which the head's first half turns
    toward its second. A narrower one turns only that many of the head's first channels. The gains may be float32.

    An FP8 cache is uint8, its head size is a multiple of 16, and it comes with `cache_scales`: float32 [2, KV heads],
    for the keys and the values. It holds the e4m3 code nearest to x / scale, with ties to even and at most 448 in size.
    An x that is not finite becomes NaN, so that an overflow still fails its request.
    """
    norms = q_norm, k_norm, eps
    return _backend(qkv.device).rope_store(qkv, cache, batch, cos_sin_cache, *norms, cache_scales, options)


def paged_attention(
    q: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    cache_scales: Tensor | None = None,
    *,
    window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention over the paged cache, as [tokens, heads * head size]. Padding tokens give zeros.

    Heads have up to 512 values. With a `window`, position p sees only the positions after p - `window`. `sinks` is
    float32 [heads]: one more logit in each head's softmax, which is not scaled and has no value. No position before
    `batch.first_key` is read.

    Cache slots past a sequence's end may hold anything, NaN included, and so may those before the window of its first
    token. The page table may name any page of the cache for them. An FP8 cache is as for `rope_store`.
    """
    return _backend(q.device).paged_attention(q, cache, batch, scale, cache_scales, window=window, sinks=sinks)


def sigmoid_gate(x: Tensor, gates: Tensor) -> Tensor:
    """`x * sigmoid(gates)`. `gates` may have any stride between tokens."""
    return _backend(x.device).sigmoid_gate(x, gates)


def gated_delta(x: Tensor, net: DeltaNet, state: DeltaState, batch: Batch) -> Tensor:
    """A Gated DeltaNet layer between its projections, as [tokens, heads * value size].

    A row of `x` is the convolution's channels, then the output's gates z, and each head's b and a. After the causal
    convolution and SiLU, queries and keys get the length 1, and neighbouring heads share them. They and the values are
    rounded to x's type. In float32, a token then decays S, adds `k * delta` with `delta = sigmoid(b) * (v - k @ S)`,
    and reads `q @ S / sqrt(key size)`. The result is the RMS norm of that, times `silu(z)`.

    A sequence starts where its row's last prefill chunk ended, or anywhere in its last round, the end included. Padding
    gives zeros, and a finished row is not written. What is pending from the first position on may be NaN.
    """
    return _backend(x.device).gated_delta(x, net, state, batch)


def sample(
    logits: Tensor,
    rows: Rows,
    sampling: Sampling,
    batch: Batch,
    allowed: Tensor | None = None,
    first_draft: int | None = None,
    *,
    exact: bool = False,
) -> Tensor:
    """Pick the target's token at each position, as if the drafts before it were accepted.

    `logits` is float32 [sampled, width, vocabulary], and is left as it is. `allowed` is an optional bit mask,
    [sampled, width, ceil(vocabulary / 32)]. The result is [sampled, width]: -1 past a sequence's depth, and where a
    logit is NaN or +inf or no token is left.

    The order is bias, penalties, masks, temperature, min-p, top-k, top-p; tokens tied at a cut all stay. The pick is
    the argmax after Gumbel noise keyed by (seed, position, token id), with ties to the lower id.

    A drafter says in `first_draft` which of its drafts the first position is. For unseeded rows with a temperature,
    their distributions q are then kept in `sampling.drafted`, if there is one. Where the target, with distribution p,
    verifies such a draft, it picks the draft with probability min(1, p / q), and otherwise draws from max(p - q, 0).
    That ratio test takes its noise from the seed's complement, so that it is independent of the draft's.

    With `exact`, and in an invariant backend, a token within rounding of top-p's cut is judged as `sample_sharded`
    would judge it. Only a sum in float32 may otherwise tell them apart.
    """
    return _backend(logits.device).sample(logits, rows, sampling, batch, allowed, first_draft, exact=exact)


def sample_sharded(
    logits: Tensor,
    shard: VocabShard,
    rows: Rows,
    sampling: Sampling,
    batch: Batch,
    allowed: Tensor | None = None,
    first_draft: int | None = None,
) -> Tensor:
    """`sample`, where each shard has only the logits of its own ids. Every shard calls it, and gets the same picks.

    Logits past the vocabulary's end are ignored. Of `sampling.drafted.scores` a shard writes and reads only its own
    ids. No row's top-k may be above `MAX_SHARDED_TOP_K`, unless it keeps the whole vocabulary. There are two exchanges,
    of fixed shapes. The ratio test adds two for a drafter, and three for the target.

    With a probability under 1e-12, a position has too many candidates, and gives -1. The ratio test needs top-p's
    cut, and a shard lists only 128 unequal scores within 1/4096 of the range that may hold it. With more, the position
    goes without the test: its pick is a plain draw, from the same distribution.
    """
    return _backend(logits.device).sample_sharded(logits, shard, rows, sampling, batch, allowed, first_draft)


def verify(picks: Tensor, rows: Rows, sampling: Sampling, batch: Batch) -> Tensor:
    """Accept drafts while they equal the picks, cut at a stop id or the limit, and return the commit.

    This counts the new tokens in `sampling.marks`, and leaves `rows` to `apply_commit`. Unused columns are zero.
    """
    return _backend(picks.device).verify(picks, rows, sampling, batch)


def apply_commit(rows: Rows, commit: Tensor) -> None:
    """Move rows to the state that a commit describes. Entries of another generation are ignored."""
    _backend(commit.device).apply_commit(rows, commit)


def ngram_draft(rows: Rows, row_ids: Tensor, shortest: int, longest: int) -> tuple[Tensor, Tensor]:
    """Propose what followed the latest earlier occurrence of each row's longest matching suffix.

    Returns drafts [sequences, K] and their counts: K, or zero (with zeros for drafts) for no match or a finished row.
    A continuation that runs into the row's end repeats.
    """
    return _backend(row_ids.device).ngram_draft(rows, row_ids, shortest, longest)


def shift_hidden(hidden: Tensor | None, kept: Tensor, batch: Batch, lengths: Tensor, page_size: int) -> Tensor:
    """The hidden state of the position before each token, as [tokens, width]. Position 0 and padding give zeros.

    `kept` is [pages, width], with any stride between pages: the hidden state of each page's last accepted position. A
    sequence's first token takes its own from there. `kept` is then brought up to date from `hidden`, of the same type.
    The accepted positions are those before the anchor, by the rows' `lengths`. With no `hidden`, each sequence has one
    token, and nothing is written.
    """
    return _backend(kept.device).shift_hidden(hidden, kept, batch, lengths, page_size)


def store_context(
    kv: Tensor, cache: Tensor, batch: Batch, cos_sin_cache: Tensor, k_norm: Tensor, eps: float, window: int
) -> None:
    """Norm and rotate a drafter's context keys, and store them with their values. Padding tokens store nothing.

    `kv` is [tokens, 2 * KV heads * head size]. With a `window` of zero, `cache` is paged, as for `rope_store`.
    Otherwise it is [rows, 2, KV heads, ring size, head size]: position p is at p modulo the ring size, which may be any
    number, and of a chunk that is longer only the end is stored.
    """
    _backend(kv.device).store_context(kv, cache, batch, cos_sin_cache, k_norm, eps, window)


def attend_block(
    qkv: Tensor,
    cache: Tensor,
    rows: Rows,
    row_ids: Tensor,
    cos_sin_cache: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    eps: float,
    window: int,
    causal: bool,
    *,
    floors: Tensor | None = None,
) -> Tensor:
    """Attention of each row's block, which starts at its anchor, over the context before the anchor and the block.

    `qkv` is [sequences * block size, (heads + 2 * KV heads) * head size], not yet normed or rotated, and is not stored.
    `cache` is as `store_context` left it, and may hold NaN elsewhere. Position p sees position k if |p - k| < `window`
    (zero is no window) and, if `causal`, k <= p. The scale is 1 / sqrt(head size). Finished rows give zeros.
    `floors` is each row's first valid position, which is never past the anchor. No earlier position is read.
    """
    norms = q_norm, k_norm, eps
    return _backend(qkv.device).attend_block(
        qkv, cache, rows, row_ids, cos_sin_cache, *norms, window, causal, floors=floors
    )


def convolve_block(x: Tensor, base: Tensor, deltas: Tensor, size: int) -> Tensor:
    """DFlash2's dynamic convolution inside blocks of `size` tokens, in x's type, which may be float32.

    `out[j, c]` is the sum over taps t of `(base[t, c] + deltas[j, t, c // group size]) * x[j - t, c]`, with zeros
    before the block. `deltas` is [tokens, taps, groups], and may have any stride between tokens.
    """
    return _backend(x.device).convolve_block(x, base, deltas, size)


def top_candidates(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` highest logits of each row, best first, and their indices. Ties go to the lower index.

    `logits` is float32 [rows, vocabulary], with any stride between rows, and `count` is 64 at most. NaN counts as
    -inf. An entry that is -inf, as those past the end of a short vocabulary are, has the index 0.
    """
    return _backend(logits.device).top_candidates(logits, count)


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
    return _backend(ids.device).walk_candidates(values, ids, gates, predecessors, successors, rows, sampling, row_ids)


def route(x: Tensor, router: Router, ids: Tensor | None = None) -> Routes:
    """Each token's experts and their weights, from float32 logits: best first, with ties to the lower number.

    A router with a table looks up `ids`, and keeps the table's order. Even a token of NaN gets experts that exist.
    """
    return _backend(x.device).route(x, router, ids)


def fused_moe(x: Tensor, routes: Routes, experts: Experts, *, float32: bool = False) -> Tensor:
    """The weighted sum of each token's experts on this rank, plus the shared one, in x's type or in `float32`.

    An expert is `w2 @ activation(gate, up)`, and its hidden values are rounded to x's type. The sum is float32, in a
    fixed order, except that Volta adds a shared expert of another layout after rounding. A token may name an expert
    twice. Only the routed experts' activations are ever rounded to FP8.
    """
    return _backend(x.device).fused_moe(x, routes, experts, float32=float32)


def hyper_connection(streams: Tensor, update: Update | None, hyper: HyperConnection) -> tuple[Tensor, Tensor]:
    """`spread` an update, then collapse the streams into the next sublayer's normed input.

    Also returns the gates for that sublayer's update. A head has none, and returns instead the float32 input of its
    norm. Only the norm's result is rounded.
    """
    return _backend(streams.device).hyper_connection(streams, update, hyper)


def spread(streams: Tensor, update: Update) -> None:
    """Mix the streams, float32 [tokens, n, hidden], with each other and with the update, in place."""
    _backend(streams.device).spread(streams, update)


def locate(batch: Batch) -> Tokens:
    """The batch token by token. The rounds' tokens are the direct ones."""
    return _backend(batch.ids.device).locate(batch)


def store_window(
    q: Tensor | None,
    kv: Tensor,
    norm: Tensor,
    eps: float,
    ring: Tensor,
    tokens: Tokens,
    cos_sin_cache: Tensor,
    compressions: Sequence[Compression] = (),
) -> tuple[Tensor | None, Tensor]:
    """Norm and rotate queries and keys, and put the direct tokens' keys in the ring. Returns queries and keys.

    `q` is [tokens, heads * size] and `kv` [tokens, size], each with any stride between tokens. The queries come back as
    [tokens, heads, size], and their norm has no gain. The keys come back in the ring's format. Of a sequence that is
    longer than the ring only the end is stored. `cos_sin_cache` is float32 [positions, 64]: the cosines, then the
    sines, of the angles by which the last 64 channels turn, in adjacent pairs.

    It also does up to two `compressions`. They depend on nothing else here, so a few tokens need only one launch.
    """
    return _backend(kv.device).store_window(q, kv, norm, eps, ring, tokens, cos_sin_cache, compressions)


def extend_ring(ring: Tensor, values: Tensor, tokens: Tokens) -> None:
    """Store the values of the tokens that are not direct, once nothing needs what they replace."""
    if tokens.direct < len(values):
        _backend(ring.device).extend_ring(ring, values, tokens)


def indexer_topk(
    q: Tensor, weights: Tensor, entries: Entries, count: int, batch: Batch, tokens: Tokens, cos_sin_cache: Tensor
) -> Tensor:
    """The `count` best of the entries that each token sees, in rising order and then -1, as [tokens, count].

    `q` is [tokens, heads * size] and `weights` float32 [tokens, heads], each with any stride between tokens. Queries
    are rotated, and then rounded as the cache's keys were. An entry scores the sum over heads of `weight * relu(query .
    key)`. Ties go to the earlier entry. Padding sees none. Even with NaN scores, only entries that are seen come back.
    """
    return _backend(q.device).indexer_topk(q, weights, entries, count, batch, tokens, cos_sin_cache)


def attend_sparse(
    q: Tensor,
    keys: Tensor,
    ring: Tensor,
    window: int,
    sinks: Tensor,
    tokens: Tokens,
    cos_sin_cache: Tensor,
    entries: Entries | None = None,
    chosen: Tensor | None = None,
    block: bool = False,
    *,
    floors: Tensor | None = None,
) -> Tensor:
    """One softmax over a token's window, its entries and its head's sink, as [tokens, heads * size].

    `q` and `keys` are from `store_window`, and earlier keys are in the ring. A key is also its own value, and the
    result is rotated back. The entries are those `chosen`, or else all that are complete. In a `block`, each token sees
    the whole block and the `window` positions before it. The scale is 1 / sqrt(size). Padding gives zeros. What no
    token of a sequence sees may hold anything, NaN included. `floors` is each row's first valid position, which is
    never past the sequence's first token. A window starts no earlier.
    """
    seen = entries, chosen, block
    return _backend(q.device).attend_sparse(q, keys, ring, window, sinks, tokens, cos_sin_cache, *seen, floors=floors)
