"""One launch of each variant of the projections, the router and the experts, at the shapes of real models."""

import torch

from enfilade.kernels.layouts import Experts, Router, Routes, Scoring
from enfilade.kernels.random_weights import SCHEMES, random_weight
from enfilade.kernels.triton.experts import fused_moe
from enfilade.kernels.triton.projections import gated_linear, norm_project, project
from enfilade.kernels.triton.routing import route
from tests.kernels.scenes import DEVICE


def call_every_op(dtype, has_fp8_cores):
    """For compiling only: the tensors hold nothing, and the stacks have two experts."""

    def empty(*shape, dtype=dtype):
        return torch.empty(*shape, dtype=dtype, device=DEVICE)

    def fp8(outputs, columns):
        return random_weight(SCHEMES["fp8-block"], (outputs, columns), dtype, DEVICE)

    def fp4(outputs, columns):
        return random_weight(SCHEMES["mxfp4"], (2, outputs, columns), dtype, DEVICE)

    for tokens in 1, 16, 64:
        project(empty(tokens, 8192), fp8(2048, 4096), None, empty(tokens, 2048), 2)
        norm_project(empty(tokens, 1536)[:, :1024], empty(1024), 1e-6, fp8(8192, 1024))
    project(empty(8, 4096), empty(2624, 4096), None, empty(8, 2624, dtype=torch.float32), 1)
    for name, scheme in SCHEMES.items():
        weight = random_weight(scheme, (4096, 1024), dtype, DEVICE)
        for tokens in (1, 64, 256, 2048) if name != "plain" else ():
            gated_linear(empty(tokens, 1024), weight, None)
            if name.startswith("fp8") and has_fp8_cores:
                gated_linear(empty(tokens, 1024), weight._replace(fp8_activations=True), None)

    ids, gate = empty(8, dtype=torch.int32), empty(256, 4096)
    route(empty(8, 4096), Router(gate, 6, Scoring.SQRT_SOFTPLUS, True, 1.5, bias=empty(256, dtype=torch.float32)), ids)
    route(empty(8, 4096), Router(gate, 6, Scoring.SQRT_SOFTPLUS, True, 1.5, table=empty(9, 6, dtype=torch.int64)), ids)
    route(empty(8, 2048), Router(empty(128, 2048), 8, Scoring.SOFTMAX, True), ids)

    deepseek = Experts(fp4(1024, 4096), fp4(4096, 512), 0, 256, 10.0, (fp8(1024, 4096), fp8(4096, 512)))
    qwen = Experts(empty(2, 1536, 2048), empty(2, 2048, 768), 0, 128, torch.inf)
    wide = deepseek._replace(w13=fp4(4096, 4096), w2=fp4(4096, 2048))
    fused_moe(empty(1, 4096), Routes(ids[None, :6], empty(1, 6, dtype=torch.float32)), wide)
    stacks = (random_weight(SCHEMES["fp8-block"], stack.shape, dtype, DEVICE) for stack in qwen[:2])
    qwen_fp8 = Experts(*(stack._replace(fp8_activations=has_fp8_cores) for stack in stacks), *qwen[2:])
    for experts, hidden, top_k in (deepseek, 4096, 6), (qwen, 2048, 8), (qwen_fp8, 2048, 8):
        for tokens in 1, 8, *(each * experts.total // top_k for each in (8, 16, 32, 128)):
            routes = Routes(empty(tokens, top_k, dtype=torch.int32), empty(tokens, top_k, dtype=torch.float32))
            fused_moe(empty(tokens, hidden), routes, experts)
