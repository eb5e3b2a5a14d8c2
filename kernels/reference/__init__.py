"""Every op in plain PyTorch: the definition that tuned kernels are tested against, and the CPU path."""

from enfilade.kernels.reference.attention import attend, rope_store
from enfilade.kernels.reference.dense import add_norm, embed, gated_linear, linear
from enfilade.kernels.reference.drafting import (
    attend_block,
    convolve_block,
    store_context,
    top_candidates,
    walk_candidates,
)
from enfilade.kernels.reference.rounds import apply_commit, ngram_draft, prepare, verify
from enfilade.kernels.reference.sampling import sample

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
