"""Each variant of the kernels that make DeepSeek-V4's keys and choose among them, once, at the model's shapes."""

from itertools import product

import torch

from enfilade.kernels import reference
from enfilade.kernels.formats import index_key_bytes, key_bytes
from enfilade.kernels.layouts import Compression, Compressor, Entries
from enfilade.kernels.triton import indexer, storing, windows
from tests.kernels.scenes import DEVICE, make_plan, make_rows

PAGE, DRAFTS = 256, 5


def call_every_op(dtype):
    def empty(*shape, dtype=dtype):
        return torch.zeros(*shape, dtype=dtype, device=DEVICE)

    def floats(*shape):
        return empty(*shape, dtype=torch.float32)

    rows = make_rows([200, 200], DRAFTS, PAGE)
    batch = reference.prepare(rows, make_plan([1], DRAFTS + 1, [(2, 0, 100)]), PAGE)
    tokens, count, cos_sin_cache = windows.locate(batch), batch.plan.num_tokens, floats(PAGE, 64)
    for packed in True, False:

        def keys(*shape, size, packed=packed):
            width = key_bytes(size) if size == 512 else index_key_bytes(size)
            return empty(*shape, width, dtype=torch.uint8) if packed else empty(*shape, size)

        ring = keys(3, 128 + DRAFTS, size=512)
        for q in empty(count, 16 * 512), None:
            _, fresh = storing.store_window(q, empty(count, 512), empty(512), 1e-6, ring, tokens, cos_sin_cache)
        windows.extend_ring(ring, fresh, tokens)
        compressions = []
        for ratio, width, size in (128, 512, 512), (4, 1024, 512), (4, 256, 128):
            entries = Entries(keys(4, PAGE // ratio, size=size), rows.page_table, ratio)
            weights = Compressor(floats(ratio, width), empty(size), 1e-6, size == 128)
            tail = floats(3, ratio * width // size + DRAFTS, 2 * width)
            compressions.append(Compression(floats(count, 2 * width), weights, tail, entries))
        for few, some in product((count, 6), (compressions[:1], compressions[1:])):
            q, kv = empty(few, 16 * 512), empty(few, 512)
            storing.store_window(q, kv, empty(512), 1e-6, ring, tokens, cos_sin_cache, some)
        indexer.indexer_topk(empty(count, 64 * 128), floats(count, 64), entries, 512, batch, tokens, cos_sin_cache)
