"""Time Volta's one-row matmuls, and its experts at a rank of PP 2 x TP 4: `python -m enfilade.kernels.sm70.benchmark`.

Later GPUs have no tensor cores of Volta's kind, so only the times of one token mean anything there.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from enfilade.kernels import backends, ops
from enfilade.kernels.benchmark import copy_rate, microseconds, random
from enfilade.kernels.formats import Matrix, Stack, stored_bytes
from enfilade.kernels.layouts import Experts, Routes
from enfilade.kernels.random_weights import SCHEMES, random_weight
from enfilade.kernels.sm70.experts import fused_moe, sorted_moe

EXPERTS = 256
HIDDEN = 4096
WIDTH = 512
TOP_K = 6
LIMIT = 10.0
SHAPES = (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)
CALLS = EXPERTS // TOP_K
MATMULS = (5120, 17408), (34816, 5120), (248320, 5120)
"""Qwen3.8-27B's down projection, its gate and up projections, and its head."""


def make_stack(channels: int, columns: int) -> Stack:
    return random_weight(SCHEMES["mxfp4"], (EXPERTS, channels, columns), torch.float16, "cuda")


def make_matrix(channels: int, columns: int) -> Matrix:
    return random_weight(SCHEMES["fp8-block"], (channels, columns), torch.float16, "cuda")


def make_calls(routed: Experts, tokens: int, shared: bool) -> Iterator[tuple[Tensor, Routes, Experts]]:
    """The routes go round the experts, and each call has its own shared one, so that L2 holds no weights."""
    numbers = torch.randperm(EXPERTS, device="cuda").int().repeat(tokens)[: CALLS * tokens * TOP_K]
    for chosen in numbers.view(CALLS, tokens, TOP_K):
        experts = routed._replace(shared=(make_matrix(*SHAPES[0]), make_matrix(*SHAPES[1]))) if shared else routed
        yield random(tokens, HIDDEN, dtype=torch.float16), Routes(chosen, torch.rand_like(chosen.float())), experts


def weight_bytes(chosen: Routes, experts: Experts) -> int:
    each = (stored_bytes(experts.w13) + stored_bytes(experts.w2)) // EXPERTS
    return len(chosen.experts.unique()) * each + sum(map(stored_bytes, experts.shared or ()))


def time_matmuls(rate: float) -> None:
    print(f"{'one row':<12}" + "".join("{} x {}".format(*shape).rjust(17) for shape in MATMULS))
    for name, scheme in SCHEMES.items():
        cells = ""
        for outputs, inputs in MATMULS:
            x = random(1, inputs, dtype=torch.float16)
            weights = [random_weight(scheme, (outputs, inputs), x.dtype, x.device) for _ in range(4)]
            time = microseconds([partial(ops.linear, x, weight) for weight in weights * 4])
            cells += f"{time:.1f} ({time * rate / stored_bytes(weights[0]):.2f})".rjust(17)
        print(f"{name:<12}{cells}")


def time_experts(rate: float) -> None:
    routed = Experts(make_stack(*SHAPES[0]), make_stack(*SHAPES[1]), 0, EXPERTS, LIMIT)
    print("tokens  shared expert       MB     router order           sorted  gain")
    for tokens in 1, 8:
        for shared in False, True:
            calls = list(make_calls(routed, tokens, shared))
            size = weight_bytes(*calls[0][1:])
            times = [microseconds([partial(moe, *call) for call in calls]) for moe in (fused_moe, sorted_moe)]
            cells = "".join(f"{time:.1f} ({time * rate / size:.2f})".rjust(17) for time in times)
            print(
                f"{tokens:>6}{'with' if shared else 'without':>15}{size / 1e6:>9.1f}{cells}{times[1] / times[0]:>6.2f}"
            )


def main() -> None:
    rate = copy_rate()
    print(f"{torch.cuda.get_device_name()} copies {rate / 1e6:.2f} TB/s. Microseconds (and over the byte floor):")
    time_matmuls(rate)
    time_experts(rate)


if __name__ == "__main__":
    with backends.choosing(backends.VOLTA):
        main()
