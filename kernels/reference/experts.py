"""Routing, and a mixture of experts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from enfilade.kernels.formats import Matrix
from enfilade.kernels.layouts import Experts, Router, Routes, Scoring
from enfilade.kernels.reference.arithmetic import PYTORCH, Arithmetic
from enfilade.kernels.reference.dense import activate
from enfilade.kernels.reference.weights import matrix_of, values_of


def _scores(logits: Tensor, scoring: Scoring, math: Arithmetic) -> Tensor:
    if scoring is Scoring.SOFTMAX:
        return math.softmax(logits, 1)
    return math.sigmoid(logits) if scoring is Scoring.SIGMOID else math.softplus(logits).sqrt()


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]


def _in_best_groups(scores: Tensor, router: Router) -> Tensor:
    """The scores, with -inf for the experts of the other groups."""
    grouped = scores.unflatten(1, (router.groups, -1))
    best = _best(grouped.topk(2).values.sum(2), router.top_groups)
    is_other = torch.ones_like(grouped[:, :, 0], dtype=torch.bool).scatter(1, best, False)
    return grouped.masked_fill(is_other[:, :, None], -torch.inf).flatten(1)


def route(x: Tensor, router: Router, ids: Tensor | None, math: Arithmetic = PYTORCH) -> Routes:
    all_logits = math.linear(x, router.weight)
    logits = all_logits[:, : router.num_experts]
    scores = _scores(logits if router.logit_bias is None else logits + router.logit_bias, router.scoring, math)
    if router.table is not None:
        chosen = router.table[ids]
    else:
        biased = scores if router.bias is None else scores + router.bias
        chosen = _best(_in_best_groups(biased, router) if router.top_groups < router.groups else biased, router.top_k)
    weights = scores.gather(1, chosen)
    if router.normalise:
        weights = weights / (math.sum(weights, 1, keepdim=True) + 1e-20)
    if router.expert_scales is not None:
        weights = weights * router.expert_scales[chosen]
    shared_weights = math.sigmoid(all_logits[:, -1]) if router.gates_shared else None
    return Routes(chosen.to(torch.int32), weights * router.scale, shared_weights)


def _expert(
    x: Tensor,
    w13: Matrix,
    w2: Matrix,
    experts: Experts,
    math: Arithmetic,
    tokens: int,
    biases: Sequence[Tensor | None] = (None, None),
) -> Tensor:
    """`tokens` is the size of the whole batch, which decides whether activations are rounded to FP8."""
    limit = experts.limit
    gate, up = math.linear(math.activations(x, w13, tokens), values_of(w13), biases[0]).chunk(2, dim=1)
    hidden = activate(gate.clamp(max=limit), up.clamp(-limit, limit), experts.activation, math).to(x.dtype)
    return math.linear(math.activations(hidden, w2, tokens), values_of(w2), biases[1])


def routed_outputs(x: Tensor, routes: Routes, experts: Experts, math: Arithmetic) -> Tensor:
    """Each route's weighted output, as float32 [tokens, top k, hidden]. Other ranks' experts give zeros."""
    outputs = x.new_zeros(*routes.experts.shape, x.shape[1], dtype=torch.float32)
    for expert_id in routes.experts.unique().tolist():
        if 0 <= (i := expert_id - experts.first) < experts.w2.shape[0]:
            token, choice = (routes.experts == expert_id).nonzero(as_tuple=True)
            biases = [None if bias is None else bias[i] for bias in (experts.w13_bias, experts.w2_bias)]
            y = _expert(x[token], matrix_of(experts.w13, i), matrix_of(experts.w2, i), experts, math, len(x), biases)
            outputs[token, choice] = routes.weights[token, choice, None] * y
    return outputs


def shared_output(x: Tensor, routes: Routes, experts: Experts, math: Arithmetic) -> Tensor:
    assert experts.shared
    shared = _expert(x, *experts.shared, experts, math, tokens=0)
    return shared if routes.shared_weights is None else shared * routes.shared_weights[:, None]


def fused_moe(x: Tensor, routes: Routes, experts: Experts, *, float32: bool = False) -> Tensor:
    total = routed_outputs(x, routes, experts, PYTORCH).sum(1)
    if experts.shared:
        total += shared_output(x, routes, experts, PYTORCH)
    return total if float32 else total.to(x.dtype)
