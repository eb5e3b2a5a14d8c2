"""Loads a rank's part of some matrices, in any format, into one weight that the kernels multiply.

Nothing is rounded. Where a cut or a join goes through a block of scales, they are repeated onto a finer grid.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.formats import Layout, Matrix, Packed, Stack
from enfilade.kernels.reference.weights import matrix_of, pack_codes
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.inventory import contents
from enfilade.runtime.loader.formats.base import SCALE_TYPES, Format, Grid, Pair, Stored, ceil_div
from enfilade.runtime.loader.limits import check_limits
from enfilade.runtime.loader.weights import Loader, Weights

_CHUNK = 2**24
"""The most weights that are unpacked at once. It bounds the memory that loading needs beside the result."""
_ZERO_CODES = {Layout.INT4: 8, Layout.INT8: 128}
_UNIT_SCALES = {Layout.MXFP4: 127, Layout.NVFP4: 0x38}
"""The scale byte that means 1."""


class Shard(NamedTuple):
    """Some rows of one of the checkpoint's matrices."""

    name: str
    format: Format
    shape: Pair
    """Of the whole matrix."""
    rows: range
    is_padding: bool = False
    """Whether it stands for as many rows of zeros instead."""

    def padded(self, before: int, after: int) -> list["Shard"]:
        """These rows between rows of zeros."""
        if not (before or after):
            return [self]
        shards = (
            self._replace(rows=range(before), is_padding=True),
            self,
            self._replace(rows=range(after), is_padding=True),
        )
        return [shard for shard in shards if shard.rows]


def aligned(columns: range, formats: Sequence[Format]) -> range:
    """The inputs that a weight must hold to have these. They may pass the matrix's end."""
    unit = max(each.alignment for each in formats)
    return range(columns.start // unit * unit, ceil_div(columns.stop, unit) * unit)


def margins(own: range, held: range) -> tuple[int, int]:
    """How much more is held before and after a rank's own part."""
    return own.start - held.start, held.stop - own.stop


def load_matrix(weights: Weights, shards: Sequence[Shard], columns: range, cuts: Sequence[int] = ()) -> Matrix:
    """The `columns` of the shards, one below the other. The columns are `aligned`.

    `cuts` are the inputs at which any rank's part may start. With them, all ranks have the same groups of scales.
    """
    return matrix_of(load_stack(weights, [shards], columns, cuts), 0)


def load_stack(
    weights: Weights, matrices: Sequence[Sequence[Shard]], columns: range, cuts: Sequence[int] = ()
) -> Stack:
    """Like `load_matrix` for each of `matrices`, whose shards differ only in their names and formats."""
    stack = _allocate(weights, matrices, columns, cuts)
    count, outputs, _ = stack.shape
    size = sum(tensor.nbytes for tensor in contents(stack, Tensor))
    starts = list(accumulate((len(shard.rows) for shard in matrices[0]), initial=0))
    for start, shards in zip(starts, zip(*matrices, strict=True), strict=False):
        if isinstance(weights, Loader):
            _fill(weights, stack, start, shards, columns)
        if not shards[0].is_padding:
            each = size * len(shards[0].rows) // (count * outputs)
            weights.note_loaded([f"{shard.name}.weight" for shard in shards], each)
    if isinstance(weights, Loader):
        weights.free_drawn()
        if isinstance(stack, Packed) and weights.files and not stack.codes.is_meta:
            names = [[shard.name for shard in shards] for shards in matrices]
            check_limits(stack, weights.dtype, names, starts)
    return stack


def select_rows(matrix: Matrix, rows: range) -> Matrix:
    """A view of the rows of some of the shards that a matrix was loaded from."""
    if isinstance(matrix, Tensor):
        return matrix[rows.start : rows.stop]

    def cut(tensor: Tensor | None, block: int) -> Tensor | None:
        if tensor is None:
            return None
        assert rows.start % block == rows.stop % block == 0
        view = tensor[rows.start // block : rows.stop // block]
        return view.clone() if view.storage_offset() * view.element_size() % 16 else view  # Kernels load 16 bytes.

    return matrix._replace(
        codes=matrix.codes[rows.start : rows.stop],
        scales=cut(matrix.scales, matrix.block_rows),
        zeros=cut(matrix.zeros, matrix.block_rows),
        row_scales=cut(matrix.row_scales, 1),
    )


def _allocate(weights: Weights, matrices: Sequence[Sequence[Shard]], columns: range, cuts: Sequence[int]) -> Stack:
    first = matrices[0][0]
    layout, outputs, inputs = first.format.layout, sum(len(shard.rows) for shard in matrices[0]), len(columns)
    distinct = {(shard.format, shard.rows): shard for shards in matrices for shard in shards}.values()
    for shard in distinct:
        if shard.format.layout is not layout:
            raise ConfigError(
                f"{first.name} is {layout.name} and {shard.name} is {shard.format.layout.name}, but the experts of a "
                "layer must have one format for their gate and up projections, and one for their down projections"
            )

    def empty(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(len(matrices), *shape, dtype=dtype, device=weights.device)

    if layout is Layout.PLAIN:
        return empty(weights.dtype, outputs, inputs)
    formats = {shard.format for shard in distinct}
    stack = Packed(
        layout,
        empty(torch.uint8, outputs, inputs * layout.bits // 8),
        row_scales=empty(torch.float32, outputs) if any(each.has_row_scales for each in formats) else None,
        fp8_activations=all(each.fp8_activations for each in formats),
    )
    if not (scales := [each.scales for each in formats if each.scales]):
        return stack

    row_steps = [len(shard.rows) for shard in matrices[0]]
    row_steps += [_step(shard.format.scales.block[0], shard.rows) for shard in distinct if shard.format.scales]
    block_rows = _power_of_two_in(math.gcd(*row_steps))
    column_steps = [_step(stored.block[1], columns) for stored in scales]
    starts = [aligned(range(cut, cut), list(formats)).start for cut in cuts if cut < first.shape[1]]
    column_steps += [
        math.gcd(stored.block[1], start) for stored in scales if stored.block[1] < first.shape[1] for start in starts
    ]
    group = _power_of_two_in(math.gcd(*column_steps))
    group = group or 1 << (inputs - 1).bit_length()
    grid = outputs // block_rows, ceil_div(inputs, group)
    # Powers of two are exact in bfloat16, and a mixture of types is in float32.
    dtypes = {SCALE_TYPES.get(stored.dtype, torch.bfloat16) for stored in scales}
    dtype = torch.uint8 if layout in _UNIT_SCALES else dtypes.pop() if len(dtypes) == 1 else torch.float32
    zeros = empty(torch.uint8, *grid) if any(each.zeros for each in formats) else None
    return stack._replace(scales=empty(dtype, *grid), group=group, zeros=zeros)


def _step(block: int, part: range) -> int:
    """The largest step through `part` that meets every edge of a block. Zero if there is no edge inside it."""
    return 0 if part.start // block == (part.stop - 1) // block else math.gcd(block, part.start)


def _power_of_two_in(number: int) -> int:
    return number & -number


def _fill(weights: Loader, stack: Stack, start: int, shards: Sequence[Shard], columns: range) -> None:
    """Read one shard of each matrix into the rows from `start` on."""
    first = shards[0]
    present = range(columns.start, min(columns.stop, first.shape[1]))
    if isinstance(stack, Tensor):
        _fill_plain(weights, stack[:, start : start + len(first.rows)], shards, present)
        return
    for matrices, rows in _chunks(shards, present, stack.block_rows):
        shard, grids = shards[matrices.start], {}
        if not shard.is_padding:
            names = [each.name for each in shards[matrices]]
            wanted = shard.format.columns_read(present, shard.shape[1])
            for field, stored in shard.format.tensors.items():
                grids[field] = _read(weights, names, stored, shard.shape, rows, wanted)
        if not stack.codes.is_meta:  # The same-weights check loads on the meta device, only for the digests.
            decoded = {field: _decode(grid, shard.format.tensors[field]) for field, grid in grids.items()}
            converted = shard.format.convert(decoded) if decoded else {}
            _store(stack, matrices, start + rows.start - shard.rows.start, converted, rows, present)


def _fill_plain(weights: Loader, target: Tensor, shards: Sequence[Shard], columns: range) -> None:
    first = shards[0]
    if first.is_padding or len(columns) < target.shape[2]:
        target.zero_()
    index = slice(first.rows.start, first.rows.stop), slice(columns.start, columns.stop)
    for shard, matrix in zip(shards, target, strict=True):
        if not shard.is_padding:
            matrix[:, : len(columns)].copy_(weights.slice_of(f"{shard.name}.weight", shard.shape, index))


def _chunks(shards: Sequence[Shard], columns: range, block_rows: int) -> Iterator[tuple[slice, range]]:
    """Several small matrices of one format, or some rows of a large one."""
    done = 0
    for _, alike in groupby(shards, key=lambda shard: shard.format):
        shard, *others = alike
        end, inputs = done + 1 + len(others), len(shard.format.columns_read(columns, shard.shape[1]))
        most_rows = max(_CHUNK // inputs // block_rows, 1) * block_rows
        most_matrices = max(most_rows // len(shard.rows), 1)
        for matrix in range(done, end, most_matrices):
            for row in range(0, len(shard.rows), most_rows):
                yield slice(matrix, min(matrix + most_matrices, end)), shard.rows[row : row + most_rows]
        done = end


def _read(weights: Loader, names: Sequence[str], stored: Stored, shape: Pair, rows: range, columns: range) -> Grid:
    """The stored elements that cover these rows and columns of each named matrix, on the device."""
    cuts = [
        slice(part.start // span, ceil_div(part.stop, span))
        for part, span in zip((rows, columns), stored.span, strict=True)
    ]
    index, whole = tuple(slice(None) if axis is None else cuts[axis] for axis in stored.axes), stored.shape(shape)
    pieces = [weights.slice_of(f"{name}.{stored.suffix}", whole, index, stored.draw) for name in names]
    pieces = [piece.view(torch.uint8) if piece.element_size() == 1 else piece for piece in pieces]
    # 16-bit matrices may differ in type, and float32 holds them all.
    dtype = pieces[0].dtype if len({piece.dtype for piece in pieces}) == 1 else torch.float32
    elements = torch.empty(len(names), *pieces[0].shape, dtype=dtype, device=weights.device)
    for target, piece in zip(elements, pieces, strict=True):
        target.copy_(piece)
    if stored.axes == (1, 0):
        elements = elements.mT
    else:
        elements = elements.view(len(names), *(cut.stop - cut.start for cut in cuts))
    return Grid(elements, stored.block, (cuts[0].start * stored.per_word[0], cuts[1].start * stored.per_word[1]))


def _decode(elements: Grid, stored: Stored) -> Grid:
    return elements._replace(values=stored.decode(elements.values, stored))


def _store(stack: Packed, matrices: slice, start: int, grids: dict[str, Grid], rows: range, columns: range) -> None:
    """Write `rows` into the stack's rows from `start` on. What the grids lack is zero weights and scales of 1."""
    layout, stop = stack.layout, start + len(rows)
    zero_code = _ZERO_CODES.get(layout, 0)
    if "codes" in grids:
        codes = grids["codes"].at(rows, columns)
        if missing := stack.shape[2] - len(columns):
            codes = F.pad(codes, (0, missing), value=zero_code)
        stack.codes[matrices, start:stop] = pack_codes(codes, layout)
    else:
        stack.codes[matrices, start:stop] = zero_code * (0x11 if layout.bits == 4 else 1)
    if stack.row_scales is not None:
        row_scales = grids["row_scales"].at(rows, range(1))[..., 0] if "row_scales" in grids else 1
        stack.row_scales[matrices, start:stop] = row_scales

    block_rows = stack.block_rows
    for field, tensor, neutral in (
        ("scales", stack.scales, _UNIT_SCALES.get(layout, 1)),
        ("zeros", stack.zeros, zero_code),
    ):
        if tensor is not None:
            target = tensor[matrices, start // block_rows : stop // block_rows].fill_(neutral)
            if field in grids:
                values = grids[field].at(rows[::block_rows], columns[:: stack.group])
                target[..., : values.shape[2]] = values
