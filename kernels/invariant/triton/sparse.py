"""DeepSeek-V4's attention, with a number of splits that depends only on the kind of layer.

A token's list of keys is the same in every batch, and so is the split that takes each tile of it. A prefill runs the
kernels that decoding does, on as many tokens at a time as the splits' outputs have room for.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from enfilade.kernels.layouts import Entries, Tokens
from enfilade.kernels.triton.sparse_attention import attend_in_splits

SPLITS = 8
GROWING_SPLITS = 16
"""For a list that grows with the context."""
WORKSPACE_BYTES = 256 * 2**20


def attend_sparse_with(
    attend: Callable[..., Tensor], q: Tensor, keys: Tensor, ring: Tensor, window: int, sinks: Tensor, tokens: Tokens,
    cos_sin_cache: Tensor, entries: Entries | None, chosen: Tensor | None, block: bool, *, floors: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The op, with a backend's own `attend_in_splits`."""
    num_tokens, heads, size = q.shape
    splits = GROWING_SPLITS if entries is not None and chosen is None else SPLITS
    slab_tokens = WORKSPACE_BYTES // (splits * heads * size * q.itemsize)
    keys = keys.contiguous()  # A token also reads its sequence's keys outside the slab, so slabs must be views.
    outs = []
    for start in range(0, num_tokens, slab_tokens):
        slab = slice(start, start + slab_tokens)
        columns = tokens.rows[slab], tokens.positions[slab], tokens.before[slab], tokens.after[slab]
        own = Tokens(*columns, max(tokens.direct - start, 0))
        seen = entries, None if chosen is None else chosen[slab], block, floors
        outs.append(attend(q[slab], keys[slab], ring, window, sinks, own, cos_sin_cache, *seen, splits))
    return outs[0] if len(outs) == 1 else torch.cat(outs)


def attend_sparse(
    q: Tensor, keys: Tensor, ring: Tensor, window: int, sinks: Tensor, tokens: Tokens, cos_sin_cache: Tensor,
    entries: Entries | None, chosen: Tensor | None, block: bool, *, floors: Tensor | None = None,
) -> Tensor:  # fmt: skip
    attend = partial(attend_in_splits, tile=16 if q.dtype == torch.float32 else 32)
    seen = entries, chosen, block
    return attend_sparse_with(attend, q, keys, ring, window, sinks, tokens, cos_sin_cache, *seen, floors=floors)
