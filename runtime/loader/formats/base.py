"""How a reader describes the tensors of one matrix, and what it is given to tell its format from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from enfilade.kernels.formats import Layout
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.tensor_files import Header
from enfilade.runtime.loader.weights import Draw

Pair = tuple[int, int]
"""Along a matrix's outputs, and along its inputs."""
WHOLE = 2**30
"""As a side of a block: all of the matrix."""
PER_TENSOR, PER_CHANNEL = (WHOLE, WHOLE), (1, WHOLE)
SCALE_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def unpack_fields(words: Tensor, stored: "Stored") -> Tensor:
    """Give each field of a word a byte of its own. Fields count from the word's low end."""
    if stored.per_word == (1, 1):
        return words
    along_outputs = stored.per_word[0] > 1
    fields = (words.mT if along_outputs else words).flatten().view(torch.uint8)
    if max(stored.per_word) > words.element_size():
        fields = torch.stack([fields & 15, fields >> 4], dim=-1)
    if along_outputs:
        return fields.view(len(words), words.shape[2], -1).mT
    return fields.view(*words.shape[:2], -1)


class Stored(NamedTuple):
    """The tensor `NAME.suffix` of the matrix NAME."""

    suffix: str
    dtype: str
    """As safetensors names it."""
    block: Pair = (1, 1)
    """The weights that share one value."""
    per_word: Pair = (1, 1)
    """The values in one stored element."""
    axes: tuple[int | None, ...] = (0, 1)
    """For each stored dimension: 0 if it runs along the outputs, 1 along the inputs, and None if its size is 1."""
    decode: Callable[[Tensor, "Stored"], Tensor] = unpack_fields
    """From elements to values, both [matrices, along outputs, along inputs]. Types of one byte come as uint8."""
    draw: Draw | None = None
    """For dummy weights."""

    @property
    def span(self) -> Pair:
        """The weights that one stored element stands for."""
        return self.block[0] * self.per_word[0], self.block[1] * self.per_word[1]

    def shape(self, matrix: Pair) -> tuple[int, ...]:
        return tuple(1 if axis is None else ceil_div(matrix[axis], self.span[axis]) for axis in self.axes)


class Grid(NamedTuple):
    """Decoded values for a part of some matrices."""

    values: Tensor
    """[matrices, along outputs, along inputs]"""
    block: Pair
    first: Pair
    """The place of the first of them, among the values of a whole matrix."""

    def at(self, rows: range, columns: range) -> Tensor:
        """The value of each weight in these rows and columns. Steps smaller than a block repeat its value."""
        values = self.values
        for dim, places, block, first in zip((1, 2), (rows, columns), self.block, self.first, strict=True):
            if places.step == block or len(places) == 1:
                values = values.narrow(dim, places.start // block - first, len(places))
            else:
                weights = torch.arange(places.start, places.stop, places.step, device=values.device)
                values = values.index_select(dim, weights // block - first)
        return values


@dataclass(frozen=True, eq=False)
class Format:
    """The tensors from which each field of a `Packed` comes. With the plain layout, `codes` are the weights."""

    layout: Layout
    codes: Stored
    scales: Stored | None = None
    zeros: Stored | None = None
    row_scales: Stored | None = None
    fp8_activations: bool = False
    default_zeros: tuple[int, ...] = ()
    """Stored zero points that only repeat one of these bytes mean the layout's default, and are not kept."""

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        fields = {"codes": self.codes, "scales": self.scales, "zeros": self.zeros, "row_scales": self.row_scales}
        return {field: stored for field, stored in fields.items() if stored}

    @property
    def has_row_scales(self) -> bool:
        return self.row_scales is not None

    @property
    def group(self) -> int:
        """The inputs that share a stored scale."""
        return self.scales.block[1] if self.scales else WHOLE

    @property
    def alignment(self) -> int:
        """The inputs that a rank holds start and end on a multiple of this."""
        if self.layout is Layout.PLAIN:
            return 1
        if self.layout is Layout.FP8 and self.scales and self.group % 32 == 0:
            return 32  # FP8 tensor cores cannot take a smaller group.
        return self.layout.run

    def columns_read(self, columns: range, inputs: int) -> range:
        """The inputs that must be read to make these."""
        return columns

    def convert(self, grids: dict[str, Grid]) -> dict[str, Grid]:
        """The fields of a `Packed`, from the decoded `tensors`."""
        return grids


class Found(NamedTuple):
    """What a checkpoint has for one matrix."""

    name: str
    shape: Pair
    headers: Mapping[str, Header]
    """By suffix."""
    blocks: Sequence[Pair]
    """The blocks of scales that the config names, the likeliest first."""
    is_symmetric: bool
    """Whether the config says that its integers have no zero points of their own."""

    def dtype(self, suffix: str, allowed: Sequence[str]) -> str:
        if suffix not in self.headers:
            raise ConfigError(f"the checkpoint has no tensor {self.name}.{suffix}")
        if (dtype := self.headers[suffix].dtype) not in allowed:
            raise ConfigError(f"{self.name}.{suffix} is stored as {dtype}, and only {', '.join(allowed)} are supported")
        return dtype

    def block(self, suffix: str, grid: Sequence[int]) -> Pair:
        """The block that each scale of a `grid` covers. Only the config can tell of a last block that is not whole."""
        if len(grid) == 2 and min(grid) > 0:
            if grid[1] == 1 and grid[0] == self.shape[0]:
                return PER_CHANNEL
            for block in self.blocks:
                if list(map(ceil_div, self.shape, block)) == list(grid):
                    return block
            if list(grid) == [1, 1]:
                return PER_TENSOR
            rows, inputs = (
                size // count if size % count == 0 else 0 for size, count in zip(self.shape, grid, strict=True)
            )
            if rows.bit_count() == inputs.bit_count() == 1:
                return rows, inputs
        raise ConfigError(
            f"{self.name}.{suffix} has the shape {list(self.headers[suffix].shape)}, which fits no block or group "
            f"size that config.json gives for a matrix of {list(self.shape)}"
        )

    def scalar(self, suffix: str) -> Stored:
        """One scale for the whole matrix."""
        dtype = self.dtype(suffix, list(SCALE_TYPES))
        return Stored(suffix, dtype, PER_TENSOR, axes=(None,) * len(self.headers[suffix].shape))


def check_group(what: str, layout: Layout, group: int) -> None:
    if group % layout.run:
        raise ConfigError(
            f"{what} has groups of {group}, and {layout.bits}-bit groups must be multiples of {layout.run}"
        )
