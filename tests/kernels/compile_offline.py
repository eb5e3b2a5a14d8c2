"""Compile every kernel for a GPU that need not be there: `python -m tests.kernels.compile_offline 90 bfloat16 128`.

The arguments are the capability, the type, and the head size, `deepseek`, `hybrid` or `families`; or for the
batch-invariant kernels a weight's layout or `attention`. Prints a line of JSON for each variant. It needs a
process of its own, in which Triton is not the interpreter.
"""

import json
import re
import sys
from itertools import product

import torch

from enfilade.kernels import reference
from enfilade.kernels import triton as tuned
from enfilade.kernels.formats import Layout
from enfilade.kernels.layouts import Distributions, VocabShard
from enfilade.kernels.triton.launching import gpu_info
from enfilade.kernels.triton.offline import compile_only
from tests.kernels import (
    variants_attention,
    variants_experts,
    variants_families,
    variants_hybrid,
    variants_invariant,
    variants_keys,
)
from tests.kernels.scenes import DEVICE, make_plan, make_rows, make_sampling


def call_every_op(dtype, size):
    def empty(*shape, dtype=dtype):
        return torch.empty(*shape, dtype=dtype, device=DEVICE)

    rows = make_rows([200] * 4, max_drafts=15)
    sampling, cache = make_sampling(rows, 151936), empty(1, 2, 8, 16, size)
    caches = (cache, None), (empty(*cache.shape, dtype=torch.uint8), empty(2, 8, dtype=torch.float32))
    plans = make_plan([1], 16), make_plan([1, 2, 3, 0, 0], 1, [(4, 0, 200)])
    for (pages, scales), plan in product(caches, plans):
        batch = reference.prepare(rows, plan, 16)
        qkv, cos_sin_cache = empty(plan.num_tokens, 48 * size), empty(1, size, dtype=torch.float32)
        q = tuned.rope_store(qkv, pages, batch, cos_sin_cache, empty(size), empty(size), 0.1, scales)
        tuned.paged_attention(q, pages, batch, 0.1, scales)
    for count in 1, 16, 64:
        tuned.linear(empty(count, 4096), empty(2560, 4096), None, None)
        tuned.gated_linear(empty(count, 2560), empty(19456, 2560), None)
    if gpu_info(cache.device).pdl:
        tuned.gated_linear(empty(4096, 2560), empty(19456, 2560), None)
    tuned.prepare(rows, plan, 16)
    tuned.add_norm(tuned.embed(batch.ids, empty(9, 2560), 0), empty(plan.num_tokens, 2560), empty(2560), 0.1)
    drafted = Distributions(*(empty(*shape, dtype=torch.float32) for shape in [(1, 1, 151936), (1, 1), (1, 1)]))
    for first_draft in 0, None:
        logits = empty(3, 1, 151936, dtype=torch.float32)
        tuned.sample(logits, rows, sampling._replace(drafted=drafted), batch, None, first_draft)
    shard = VocabShard(0, lambda message: message.expand(4, *message.shape))
    own_logits, ratio_test = empty(3, 2, 37984, dtype=torch.float32), sampling._replace(drafted=drafted)
    tuned.sample_sharded(own_logits, shard, rows, ratio_test, batch, None)
    tuned.sample(logits, rows, sampling, batch, None, exact=True)
    picks = tuned.sample(empty(3, 1, 151936, dtype=torch.float32), rows, sampling, batch, None)
    tuned.apply_commit(rows, tuned.verify(picks, rows, sampling, batch))
    tuned.ngram_draft(rows, plan.rows, 2, 4)

    norm = empty(size)
    for context, window, block in (cache, 0, 16), (empty(1, 2, 8, 2055, size), 2048, 7):
        tuned.store_context(empty(plan.num_tokens, 16 * size), context, batch, cos_sin_cache, norm, 0.1, window)
        blocks = empty(6 * block, 48 * size), context, rows, plan.rows, cos_sin_cache, norm, norm, 0.1, window, False
        tuned.attend_block(*blocks, floors=rows.length if window else None)
    for hidden in empty(plan.num_tokens, 2560), None:
        tuned.shift_hidden(hidden, empty(9, 2560), batch, rows.length, 16)
    tuned.paged_attention(empty(plan.num_tokens, 32, size), cache, batch._replace(first_key=1), 0.1)
    tuned.convolve_block(empty(8, 2560), empty(2, 2560), empty(8, 2, 160), 8)
    values, ids = (x.view(6, 7, 16) for x in tuned.top_candidates(empty(42, 151936, dtype=torch.float32), 16))
    tuned.walk_candidates(values, ids, empty(6, 7, 256), empty(9, 256), empty(9, 256), rows, sampling, plan.rows)


def describe(kernel):
    ptx = kernel.asm["ptx"]
    before, wait, _ = ptx.partition("griddepcontrol.wait")
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "waits": bool(wait),
        "loads_first": bool(re.search(r"\bld\.global|\bcp\.async", before)),
        "stores_first": bool(re.search(r"\b(st|atom|red)\.global", before)),
        "tf32": ".tf32" in ptx,
        "k_widths": sorted(set(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"]))),
        "older_mma": "mma.sync" in ptx,
    }


if __name__ == "__main__":
    kernels = compile_only(int(sys.argv[1]))
    if sys.argv[3] == "deepseek":
        variants_experts.call_every_op(getattr(torch, sys.argv[2]), has_fp8_cores=int(sys.argv[1]) >= 89)
        for variants in (variants_attention, variants_keys):
            variants.call_every_op(getattr(torch, sys.argv[2]))
    elif sys.argv[3] == "hybrid":
        variants_hybrid.call_every_op(getattr(torch, sys.argv[2]))
    elif sys.argv[3] == "families":
        variants_families.call_every_op(getattr(torch, sys.argv[2]))
    elif sys.argv[3] in ("plain", "mxfp4", "nvfp4"):
        variants_invariant.call_matmuls(getattr(torch, sys.argv[2]), Layout[sys.argv[3].upper()])
    elif sys.argv[3] == "attention":
        variants_invariant.call_attention(getattr(torch, sys.argv[2]))
    else:
        call_every_op(getattr(torch, sys.argv[2]), int(sys.argv[3]))
    for kernel in dict.fromkeys(kernels):
        print(json.dumps(describe(kernel)))
