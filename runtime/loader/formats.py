"""Weight formats. Each is one reader, which loads a rank's slice of a matrix into a layout that the kernels multiply.

A checkpoint may mix formats, so `Quantization` chooses one for each matrix. Layers never ask which it is.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from enfilade.kernels.formats import FLOAT16_SCALES, FP4_GROUP, FP8_BLOCK, Fp8, Matrix, Mxfp4, Stack
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.weights import Kind, Weights


class Shard(NamedTuple):
    """The part of a matrix that one rank holds."""

    shape: tuple[int, int]
    """Of the whole matrix: its outputs and its inputs."""
    part: range | None = None
    """None is all of it."""
    dim: int = 0


class WeightFormat(ABC):
    alignment = 1
    """A shard starts and ends on a multiple of this."""

    @abstractmethod
    def is_stored(self, weights: Weights, name: str) -> bool:
        """Whether the checkpoint has the layer `name` in this format."""


class LinearFormat(WeightFormat):
    """For the matrix of a linear layer."""

    @abstractmethod
    def read(self, weights: Weights, name: str, shard: Shard) -> Matrix: ...

    @abstractmethod
    def concatenate(self, matrices: Sequence[Any]) -> Matrix:
        """One matrix with the outputs of all."""

    @abstractmethod
    def select_outputs(self, matrix: Any, outputs: range) -> Matrix:
        """A view."""


class ExpertFormat(WeightFormat):
    """For one projection of all the experts of a layer."""

    @abstractmethod
    def read_experts(self, weights: Weights, names: Sequence[str], shard: Shard, together: int = 1) -> Stack:
        """A stack of matrices. Each run of `together` names is concatenated into one."""


class Unquantized(LinearFormat, ExpertFormat):
    """`NAME.weight`, converted to the activations' type."""

    def is_stored(self, weights: Weights, name: str) -> bool:
        return weights.has(f"{name}.weight")

    def read(self, weights: Weights, name: str, shard: Shard) -> Tensor:
        return weights.read(f"{name}.weight", *shard)

    def concatenate(self, matrices: Sequence[Tensor]) -> Tensor:
        return concatenate(matrices)

    def select_outputs(self, matrix: Tensor, outputs: range) -> Tensor:
        return matrix[outputs.start : outputs.stop]

    def read_experts(self, weights: Weights, names: Sequence[str], shard: Shard, together: int = 1) -> Tensor:
        return _group(_read_blocks(weights, names, "weight", "activations", (1, 1), shard), together)


class BlockFp8(LinearFormat):
    """DeepSeek-V4's dense layers: e4m3 codes in `NAME.weight`, and a power of two for each block in `NAME.scale`."""

    alignment = FP8_BLOCK

    def is_stored(self, weights: Weights, name: str) -> bool:
        return weights.has(f"{name}.scale")

    def read(self, weights: Weights, name: str, shard: Shard) -> Fp8:
        codes = _read_blocks(weights, [name], "weight", "fp8", (1, 1), shard)
        scales = _read_blocks(weights, [name], "scale", "fp8 scales", (FP8_BLOCK, FP8_BLOCK), shard)
        return Fp8(codes[0], scales[0])

    def concatenate(self, matrices: Sequence[Fp8]) -> Fp8:
        return Fp8(concatenate([each.codes for each in matrices]), concatenate([each.scales for each in matrices]))

    def select_outputs(self, matrix: Fp8, outputs: range) -> Fp8:
        start, stop = outputs.start, outputs.stop
        return Fp8(matrix.codes[start:stop], matrix.scales[start // FP8_BLOCK : stop // FP8_BLOCK])


class GroupMxfp4(ExpertFormat):
    """DeepSeek-V4's experts: two e2m1 codes a byte in `NAME.weight`, and a power of two for each 32 in `NAME.scale`."""

    alignment = FP4_GROUP

    def is_stored(self, weights: Weights, name: str) -> bool:
        return weights.has(f"{name}.scale")

    def read_experts(self, weights: Weights, names: Sequence[str], shard: Shard, together: int = 1) -> Mxfp4:
        codes = _read_blocks(weights, names, "weight", "fp4", (1, 2), shard)
        scales = _read_blocks(weights, names, "scale", "fp4 scales", (1, FP4_GROUP), shard)
        stack = Mxfp4(_group(codes, together), _group(scales, together))
        if weights.dtype == torch.float16 and codes.is_cuda:
            check_float16_scales(stack, names)
        return stack


UNQUANTIZED = Unquantized()


class Quantization(NamedTuple):
    """The formats that a model's matrices may have, beside the unquantised one."""

    linear: LinearFormat = UNQUANTIZED
    experts: ExpertFormat = UNQUANTIZED
    declared: bool = False
    """Whether config.json says that they are quantised. It counts only for dummy weights, which have no files."""

    def linear_format(self, weights: Weights, name: str) -> LinearFormat:
        return self.linear if self._applies(self.linear, weights, name) else UNQUANTIZED

    def expert_format(self, weights: Weights, name: str) -> ExpertFormat:
        return self.experts if self._applies(self.experts, weights, name) else UNQUANTIZED

    def _applies(self, candidate: WeightFormat, weights: Weights, name: str) -> bool:
        return candidate.is_stored(weights, name) if weights.has(f"{name}.weight") else self.declared


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """Like `torch.cat`, which on meta tensors would spend seconds importing PyTorch's compiler."""
    first = tensors[0]
    if not first.is_meta:
        return torch.cat(list(tensors))
    return torch.empty(sum(map(len, tensors)), *first.shape[1:], dtype=first.dtype, device=first.device)


def check_float16_scales(stack: Mxfp4, names: Sequence[str]) -> None:
    """Kernels multiply codes by their scales in float16. A group of zeros may have any small scale."""
    low, high = FLOAT16_SCALES
    if not stack.scales.numel() or (low <= stack.scales.min() and stack.scales.max() <= high):
        return
    all_codes, all_scales = stack.codes.view(len(names), -1, FP4_GROUP // 2), stack.scales.view(len(names), -1)
    for name, codes, scales in zip(names, all_codes, all_scales, strict=True):
        is_nonzero = (codes & 0x77 != 0).any(1)  # The mask drops the two sign bits.
        inexact = scales[(scales > high) | ((scales < low) & is_nonzero)]
        if len(inexact):
            raise ConfigError(
                f"{name}.scale holds the byte {int(inexact[0])}, and in float16 only {low} to {high} are exact; "
                "this checkpoint needs bfloat16"
            )


def _read_blocks(
    weights: Weights, names: Sequence[str], suffix: str, kind: Kind, block: tuple[int, int], shard: Shard
) -> Tensor:
    """Read the tensors `NAME.suffix`, in which each stored element stands for a `block` of the matrix."""
    shape, dim = shard.shape, shard.dim
    part, size = range(shape[dim]) if shard.part is None else shard.part, block[dim]
    if shape[0] % block[0] or shape[1] % block[1] or part.start % size or part.stop % size:
        raise ConfigError(
            f"{names[0]} is packed in blocks of {block[0]} x {block[1]}, which neither its shape {list(shape)} nor "
            f"a shard's part of it ({part.start} to {part.stop}) may cut"
        )
    stored_shape = shape[0] // block[0], shape[1] // block[1]
    stored_part = range(part.start // size, part.stop // size)
    return weights.read_stack([f"{name}.{suffix}" for name in names], kind, stored_shape, stored_part, dim)


def _group(stack: Tensor, together: int) -> Tensor:
    return stack.view(len(stack) // together, -1, stack.shape[2])
