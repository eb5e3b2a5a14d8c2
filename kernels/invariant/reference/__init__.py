"""Every op in plain PyTorch, batch-invariant on the CPU. Most are the reference's own, with another `Arithmetic`."""

from functools import partial

from enfilade.kernels import reference
from enfilade.kernels.invariant.reference.arithmetic import INVARIANT
from enfilade.kernels.invariant.reference.matmuls import fused_moe, gated_linear, linear, tree_linear, tree_squares
from enfilade.kernels.reference import (
    apply_commit,
    attend_block,
    convolve_block,
    embed,
    extend_ring,
    locate,
    ngram_draft,
    prepare,
    sample,
    sample_sharded,
    shift_hidden,
    soft_cap,
    store_context,
    top_candidates,
    try_pair,
    verify,
    walk_candidates,
)

add_norm = partial(reference.add_norm, math=INVARIANT)
attend_sparse = partial(reference.attend_sparse, math=INVARIANT)
gated_delta = partial(reference.gated_delta, math=INVARIANT)
hyper_connection = partial(reference.hyper_connection, math=INVARIANT)
indexer_topk = partial(reference.indexer_topk, math=INVARIANT)
norm_project = partial(reference.norm_project, math=INVARIANT)
paged_attention = partial(reference.paged_attention, math=INVARIANT)
project = partial(reference.project, math=INVARIANT)
rope_store = partial(reference.rope_store, math=INVARIANT)
route = partial(reference.route, math=INVARIANT)
sandwich_norm = partial(reference.sandwich_norm, math=INVARIANT)
sigmoid_gate = partial(reference.sigmoid_gate, math=INVARIANT)
spread = partial(reference.spread, math=INVARIANT)
store_window = partial(reference.store_window, math=INVARIANT)

__all__ = [
    "add_norm",
    "apply_commit",
    "attend_block",
    "attend_sparse",
    "convolve_block",
    "embed",
    "extend_ring",
    "fused_moe",
    "gated_delta",
    "gated_linear",
    "hyper_connection",
    "indexer_topk",
    "linear",
    "locate",
    "ngram_draft",
    "norm_project",
    "paged_attention",
    "prepare",
    "project",
    "rope_store",
    "route",
    "sample",
    "sample_sharded",
    "sandwich_norm",
    "shift_hidden",
    "sigmoid_gate",
    "soft_cap",
    "spread",
    "store_context",
    "store_window",
    "top_candidates",
    "tree_linear",
    "tree_squares",
    "try_pair",
    "verify",
    "walk_candidates",
]
