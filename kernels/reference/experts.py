"""Routing, and a mixture of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.formats import Matrix
from enfilade.kernels.layouts import Experts, Router, Routes
from enfilade.kernels.reference.weights import activations_for, dequantize, matrix_of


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


def _expert(x: Tensor, w13: Matrix, w2: Matrix, limit: float, tokens: int) -> Tensor:
    """`tokens` is the size of the whole batch, which decides whether activations are rounded to FP8."""
    gate, up = F.linear(activations_for(x, w13, tokens), dequantize(w13)).chunk(2, dim=1)
    hidden = (F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)).to(x.dtype)
    return F.linear(activations_for(hidden, w2, tokens), dequantize(w2))


def fused_moe(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    outputs = x.new_zeros(*routes.experts.shape, x.shape[1], dtype=torch.float32)
    for expert_id in routes.experts.unique().tolist():
        if 0 <= (i := expert_id - experts.first) < experts.w2.shape[0]:
            token, choice = (routes.experts == expert_id).nonzero(as_tuple=True)
            y = _expert(x[token], matrix_of(experts.w13, i), matrix_of(experts.w2, i), experts.limit, len(x))
            outputs[token, choice] = routes.weights[token, choice, None] * y
    total = outputs.sum(1)
    if experts.shared:
        total += _expert(x, *experts.shared, experts.limit, tokens=0)
    return total.to(x.dtype)
