"""The variants of sparse attention and the hyper-connections at DeepSeek-V4-Flash's shapes, for `compile_offline`."""

import torch

from enfilade.kernels.formats import ROTARY, key_bytes
from enfilade.kernels.layouts import Entries, HyperConnection, Tokens, Update
from enfilade.kernels.triton.sparse_attention import attend_sparse
from enfilade.kernels.triton.streams import hyper_connection, spread
from tests.kernels.scenes import DEVICE

HEADS, SIZE, WINDOW, CHOSEN, HIDDEN = 16, 512, 128, 512, 4096


def empty(*shape, dtype=torch.float32):
    return torch.empty(*shape, dtype=dtype, device=DEVICE)


def call_attention(dtype, count, ratio, block=False, prefill=False, packed=True, page=256, floored=False):
    def keys(*lines):
        return empty(*lines, key_bytes(SIZE), dtype=torch.uint8) if packed else empty(*lines, SIZE, dtype=dtype)

    tokens = Tokens(*empty(4, count, dtype=torch.int32), 0 if prefill else count)
    entries = Entries(keys(1, page // ratio), empty(2, 4096, dtype=torch.int32), ratio) if ratio else None
    chosen = empty(count, CHOSEN, dtype=torch.int32) if ratio == 4 else None
    q, ring = empty(count, HEADS, SIZE, dtype=dtype), keys(2, WINDOW + 5)
    seen, floors = (entries, chosen, block), tokens.rows if floored else None
    attend_sparse(q, keys(count), ring, WINDOW, empty(HEADS), tokens, empty(1, ROTARY), *seen, floors=floors)


def call_every_op(dtype):
    for count in 1, 8, 300:
        for ratio, block in (0, False), (0, True), (4, False), (128, False):
            call_attention(dtype, count, ratio, block, floored=block)
        streams, update = empty(count, 4, HIDDEN), Update(empty(count, HIDDEN, dtype=dtype), empty(count, 5, 4))
        for mixes, given in (24, update), (24, None), (4, update):
            hyper = HyperConnection(
                empty(mixes, 4 * HIDDEN), empty(mixes), empty(3), empty(HIDDEN, dtype=dtype), 0.1, 0.1, 20
            )
            hyper_connection(streams, given, hyper)
        spread(streams, update)
    for ratio, packed in (0, True), (128, True), (128, False):
        call_attention(dtype, 300, ratio, prefill=True, packed=packed)
    call_attention(dtype, 8, 128, page=128)
    call_attention(dtype, 1, 0, floored=True)
