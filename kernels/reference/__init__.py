"""Every op in plain PyTorch: the definition that tuned kernels are tested against, and the CPU path."""

from enfilade.kernels.reference.attention import paged_attention, rope_store, sum_squares
from enfilade.kernels.reference.delta import gated_delta
from enfilade.kernels.reference.dense import (
    add_linear,
    add_norm,
    embed,
    gated_linear,
    linear,
    norm_project,
    project,
    sandwich_norm,
    sigmoid_gate,
    soft_cap,
    try_pair,
)
from enfilade.kernels.reference.drafting import (
    attend_block,
    convolve_block,
    shift_hidden,
    store_context,
    top_candidates,
    walk_candidates,
)
from enfilade.kernels.reference.experts import fused_moe, route
from enfilade.kernels.reference.rounds import apply_commit, ngram_draft, prepare, verify
from enfilade.kernels.reference.sampling import sample
from enfilade.kernels.reference.sharded_sampling import sample_sharded
from enfilade.kernels.reference.sparse import attend_sparse, extend_ring, indexer_topk, locate, store_window
from enfilade.kernels.reference.streams import hyper_connection, spread

__all__ = [
    "add_linear",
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
    "sum_squares",
    "top_candidates",
    "try_pair",
    "verify",
    "walk_candidates",
]
