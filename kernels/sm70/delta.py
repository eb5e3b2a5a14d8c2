"""Gated DeltaNet: Triton's kernels, which have no matmul, around a float32 recurrence for prefill chunks.

Blocks of tokens on tensor cores would round S to float16. Token by token, a head takes 65,536 multiplications. At
Qwen3.8-27B's shapes and a V100's peak rates, that is a fifteenth of the time of the layer's projections and MLP.
"""

from torch import Tensor

from enfilade.kernels.cuda.kernel import Kernel
from enfilade.kernels.layouts import Batch, DeltaNet, DeltaState
from enfilade.kernels.triton.delta import gated_delta_with
from enfilade.kernels.triton.delta_parts import Scratch
from enfilade.kernels.triton.launching import cdiv

DELTA_RECUR = Kernel("sm70/delta_recur.cu")
COLUMNS = 32


def _recur(scratch: Scratch, state: DeltaState, chunks: tuple[Tensor, ...], longest: int) -> None:
    _, heads, key_size, size = state.matrix.shape
    DELTA_RECUR(
        (cdiv(size, COLUMNS), heads, chunks[0].shape[0]), *scratch, *state[:3], *chunks,
        *(field.stride(0) for field in state[:3]), state.pending.shape[2], scratch.qkv.shape[1], key_size, size,
    )  # fmt: skip


def gated_delta(x: Tensor, net: DeltaNet, state: DeltaState, batch: Batch) -> Tensor:
    return gated_delta_with(_recur, x, net, state, batch)
