"""Every op in Triton, for Ampere and later."""

from enfilade.kernels.triton.attention import attend
from enfilade.kernels.triton.products import gated_linear, linear
from enfilade.kernels.triton.rounds import apply_commit, ngram_draft, prepare, verify
from enfilade.kernels.triton.sampling import sample
from enfilade.kernels.triton.tokenwise import add_norm, embed, rope_store

__all__ = [
    "add_norm",
    "apply_commit",
    "attend",
    "embed",
    "gated_linear",
    "linear",
    "ngram_draft",
    "prepare",
    "rope_store",
    "sample",
    "verify",
]
