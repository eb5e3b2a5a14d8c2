"""Reads matrices that a checkpoint may store packed: `NAME.weight` as codes, beside `NAME.scale`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from enfilade.kernels.formats import FLOAT16_SCALES, FP4_GROUP, FP8_BLOCK, Fp8, Matrix, Mxfp4, Stack
from enfilade.parallel.errors import ConfigError
from enfilade.runtime.layers.linear import Kind, Projection, Weights, join


@dataclass(frozen=True)
class PackedWeights:
    weights: Weights
    quantised: bool = False
    """What the config says. Where there are files, each matrix's own tensors decide."""

    def is_packed(self, name: str) -> bool:
        return self.weights.has(f"{name}.scale") if self.weights.has(f"{name}.weight") else self.quantised

    def matrix(self, name: str, shape: tuple[int, int], part: range | None = None, dim: int = 0) -> Matrix:
        if not self.is_packed(name):
            return self.weights.read(f"{name}.weight", shape, part, dim)
        codes = self._read([name], "weight", "fp8", (1, 1), shape, part, dim)
        return Fp8(codes[0], self._read([name], "scale", "fp8 scales", (FP8_BLOCK, FP8_BLOCK), shape, part, dim)[0])

    def joined(self, inputs: int, projections: Sequence[Projection]) -> Matrix:
        """Projections of one input, as one matrix."""
        matrices = [self.matrix(p.name, (p.outputs, inputs), p.part) for p in projections]
        if plain := [matrix for matrix in matrices if isinstance(matrix, Tensor)]:
            if len(plain) < len(matrices):
                raise ConfigError(f"{' and '.join(p.name for p in projections)} must all be quantised, or none of them")
            return join(plain)
        return Fp8(*map(join, zip(*matrices, strict=True)))

    def stack(self, names: Sequence[str], shape: tuple[int, int], part: range, dim: int, together: int = 1) -> Stack:
        """Matrices of one shape. Each run of `together` of them is joined into one."""

        def read(suffix: str, kind: Kind, columns: int) -> Tensor:
            stack = self._read(names, suffix, kind, (1, columns), shape, part, dim)
            return stack.view(len(names) // together, -1, stack.shape[2])

        if self.is_packed(names[0]):
            packed = Mxfp4(read("weight", "fp4", 2), read("scale", "fp4 scales", FP4_GROUP))
            if self.weights.dtype == torch.float16 and packed.codes.is_cuda:
                check_float16_scales(packed, names)
            return packed
        return read("weight", "activations", 1)

    def _read(
        self,
        names: Sequence[str],
        suffix: str,
        kind: Kind,
        block: tuple[int, int],
        shape: tuple[int, int],
        part: range | None,
        dim: int,
    ) -> Tensor:
        """A stored item stands for a `block` of the matrix."""
        part, size = range(shape[dim]) if part is None else part, block[dim]
        if shape[0] % block[0] or shape[1] % block[1] or part.start % size or part.stop % size:
            raise ConfigError(
                f"{names[0]} is packed in blocks of {block[0]} x {block[1]}, which neither its shape {list(shape)} nor "
                f"a shard's part of it ({part.start} to {part.stop}) may cut"
            )
        stored, cut = (shape[0] // block[0], shape[1] // block[1]), range(part.start // size, part.stop // size)
        return self.weights.read_stack([f"{name}.{suffix}" for name in names], kind, stored, cut, dim)


def check_float16_scales(stack: Mxfp4, names: Sequence[str]) -> None:
    """Kernels multiply codes by their scales in float16. A group of zeros may have any small scale."""
    low, high = FLOAT16_SCALES
    if not stack.scales.numel() or (low <= stack.scales.min() and stack.scales.max() <= high):
        return
    codes, scales = stack.codes.view(len(names), -1, FP4_GROUP // 2), stack.scales.view(len(names), -1)
    for name, groups, own in zip(names, codes, scales, strict=True):
        if len(bad := own[(own > high) | (own < low) & (groups & 0x77 != 0).any(1)]):
            raise ConfigError(
                f"{name}.scale holds the byte {int(bad[0])}, and in float16 only {low} to {high} are exact; "
                "this checkpoint needs bfloat16"
            )


def last_rows(matrix: Matrix, count: int) -> Matrix:
    """A view of the last projection of a joined matrix."""
    if isinstance(matrix, Fp8):
        return Fp8(matrix.codes[-count:], matrix.scales[-count // FP8_BLOCK :])
    return matrix[-count:]
