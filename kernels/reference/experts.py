"""Routing, and a mixture of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.formats import Mxfp4, Stack
from enfilade.kernels.layouts import Experts, Router, Routes
from enfilade.kernels.reference.packing import unpack_fp4, unpack_matrix


def route(x: Tensor, router: Router, ids: Tensor | None) -> Routes:
    logits = F.linear(x.float(), router.weight.float())
    scores = logits.softmax(1) if router.softmax else F.softplus(logits).sqrt()
    if router.table is not None:
        chosen = router.table[ids]
    else:
        biased = scores if router.bias is None else scores + router.bias
        chosen = biased.argsort(dim=1, descending=True, stable=True)[:, : router.top_k]
    weights = scores.gather(1, chosen)
    if router.normalise:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return Routes(chosen.to(torch.int32), weights * router.scale)


def _expert(x: Tensor, w13: Tensor, w2: Tensor, limit: float) -> Tensor:
    gate, up = F.linear(x.float(), w13).chunk(2, dim=1)
    return F.linear((F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)).to(x.dtype).float(), w2)


def _matrix(stack: Stack, i: int) -> Tensor:
    return unpack_fp4(stack.codes[i], stack.scales[i]) if isinstance(stack, Mxfp4) else stack[i].float()


def fused_moe(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    count = len(experts.w2.codes if isinstance(experts.w2, Mxfp4) else experts.w2)
    outputs = x.new_zeros(*routes.experts.shape, x.shape[1], dtype=torch.float32)
    for expert_id in routes.experts.unique().tolist():
        if 0 <= (i := expert_id - experts.first) < count:
            token, choice = (routes.experts == expert_id).nonzero(as_tuple=True)
            y = _expert(x[token], _matrix(experts.w13, i), _matrix(experts.w2, i), experts.limit)
            outputs[token, choice] = routes.weights[token, choice, None] * y
    total = outputs.sum(1)
    if experts.shared:
        w13, w2 = experts.shared
        total += _expert(x, unpack_matrix(w13), unpack_matrix(w2), experts.limit)
    return total.to(x.dtype)
