"""Every op in Triton, for Ampere and later."""

from enfilade.kernels.triton.attention import paged_attention
from enfilade.kernels.triton.block_attention import attend_block
from enfilade.kernels.triton.candidates import top_candidates, walk_candidates
from enfilade.kernels.triton.delta_blocks import gated_delta
from enfilade.kernels.triton.experts import fused_moe
from enfilade.kernels.triton.indexer import indexer_topk
from enfilade.kernels.triton.matmul import linear
from enfilade.kernels.triton.norms import add_norm, sandwich_norm, sum_squares
from enfilade.kernels.triton.projections import add_linear, gated_linear, norm_project, project, try_pair
from enfilade.kernels.triton.rope import rope_store, store_context
from enfilade.kernels.triton.rounds import apply_commit, ngram_draft, prepare, verify
from enfilade.kernels.triton.routing import route
from enfilade.kernels.triton.sampling import sample
from enfilade.kernels.triton.sharded_sampling import sample_sharded
from enfilade.kernels.triton.shifting import shift_hidden
from enfilade.kernels.triton.sparse_attention import attend_sparse
from enfilade.kernels.triton.storing import store_window
from enfilade.kernels.triton.streams import hyper_connection, spread
from enfilade.kernels.triton.tokenwise import convolve_block, embed, sigmoid_gate, soft_cap
from enfilade.kernels.triton.windows import extend_ring, locate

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
