"""Every op for Volta, batch-invariant."""

from enfilade.kernels.invariant.sm70.attention import paged_attention
from enfilade.kernels.invariant.sm70.experts import fused_moe
from enfilade.kernels.invariant.sm70.matmul import gated_linear, linear, norm_project, project, route, tree_linear
from enfilade.kernels.invariant.sm70.sparse import attend_sparse, indexer_topk
from enfilade.kernels.invariant.triton.delta import gated_delta
from enfilade.kernels.invariant.triton.squares import tree_squares
from enfilade.kernels.invariant.triton.streams import hyper_connection
from enfilade.kernels.reference import try_pair
from enfilade.kernels.sm70 import (
    add_norm,
    apply_commit,
    attend_block,
    convolve_block,
    embed,
    extend_ring,
    locate,
    ngram_draft,
    prepare,
    rope_store,
    sample,
    sample_sharded,
    sandwich_norm,
    shift_hidden,
    sigmoid_gate,
    soft_cap,
    spread,
    store_context,
    store_window,
    top_candidates,
    verify,
    walk_candidates,
)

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
