"""Every op in Triton, for Ampere and later."""

from enfilade.kernels.triton.attention import attend
from enfilade.kernels.triton.block_attention import attend_block
from enfilade.kernels.triton.candidates import top_candidates, walk_candidates
from enfilade.kernels.triton.products import gated_linear, linear
from enfilade.kernels.triton.rope import rope_store, store_context
from enfilade.kernels.triton.rounds import apply_commit, ngram_draft, prepare, verify
from enfilade.kernels.triton.sampling import sample
from enfilade.kernels.triton.tokenwise import add_norm, convolve_block, embed

__all__ = [
    "add_norm",
    "apply_commit",
    "attend",
    "attend_block",
    "convolve_block",
    "embed",
    "gated_linear",
    "linear",
    "ngram_draft",
    "prepare",
    "rope_store",
    "sample",
    "store_context",
    "top_candidates",
    "verify",
    "walk_candidates",
]
