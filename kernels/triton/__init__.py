"""Every op in Triton, for Ampere and later."""

from enfilade.kernels.triton.attention import attend
from enfilade.kernels.triton.block_attention import attend_block
from enfilade.kernels.triton.candidates import top_candidates, walk_candidates
from enfilade.kernels.triton.compressor import compress
from enfilade.kernels.triton.delta_blocks import gated_delta
from enfilade.kernels.triton.experts import mix_experts
from enfilade.kernels.triton.gated_tiles import gated_linear
from enfilade.kernels.triton.indexer import choose_entries
from enfilade.kernels.triton.products import add_linear, linear
from enfilade.kernels.triton.projections import norm_project, project
from enfilade.kernels.triton.rope import rope_store, store_context
from enfilade.kernels.triton.rounds import apply_commit, ngram_draft, prepare, verify
from enfilade.kernels.triton.routing import route
from enfilade.kernels.triton.sampling import sample
from enfilade.kernels.triton.sparse_attention import attend_sparse
from enfilade.kernels.triton.streams import mix_streams, spread
from enfilade.kernels.triton.tokenwise import add_norm, convolve_block, embed, sigmoid_gate
from enfilade.kernels.triton.windows import extend_ring, locate, store_window

__all__ = [
    "add_linear",
    "add_norm",
    "apply_commit",
    "attend",
    "attend_block",
    "attend_sparse",
    "choose_entries",
    "compress",
    "convolve_block",
    "embed",
    "extend_ring",
    "gated_delta",
    "gated_linear",
    "linear",
    "locate",
    "mix_experts",
    "mix_streams",
    "ngram_draft",
    "norm_project",
    "prepare",
    "project",
    "rope_store",
    "route",
    "sample",
    "sigmoid_gate",
    "spread",
    "store_context",
    "store_window",
    "top_candidates",
    "verify",
    "walk_candidates",
]
