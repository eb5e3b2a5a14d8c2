"""Hopper's matmul of a 16-bit weight and 2 to 128 tokens, which reads the weight while earlier kernels still run."""

import struct
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from enfilade.kernels.cuda import driver
from enfilade.kernels.cuda.kernel import HOPPER, KINDS, Kernel
from enfilade.kernels.cuda.probe import can_build_for_hopper
from enfilade.kernels.layouts import Activation

_BOX, _BOX_BYTES = 64, 128
_TILE = 64
"""The channels of one warpgroup."""
_BARRIER_BYTES = 1280
"""With the room to align the ring."""
_SMALLEST_BYTES = 2**23
"""Triton's kernels, which start sooner, are as fast for a smaller weight."""
_LEAST_HEIGHTS = {8: 40, 16: 40, 32: 80, 64: 48, 128: 88}
"""For each tile of tokens. With fewer channels, a block would spend more time on the tokens than on the weight."""
_HALF_AN_SM, _MOST_OF_AN_SM, _WHOLE_SM = 110 * 1024, 150 * 1024, 226 * 1024
_STAGE_BYTES = 48 * 1024
STREAM_BOXES = Kernel("cuda/stream_boxes.cu", target=HOPPER, overlaps=True, KIND=KINDS.values(), TOKENS=_LEAST_HEIGHTS)


class Tiles(NamedTuple):
    tokens: int
    height: int
    """The channels of one block: a multiple of 8."""
    splits: int
    sharers: int
    """The blocks that load the same tokens only once: 1 or 2."""
    boxes: int
    """In one stage of the ring."""
    stages: int
    phases: int
    """The warpgroups of each tile: a power of two, and no more than `boxes`."""
    starts_next_early: bool
    """Whether the next kernel may start before this one has read its weight."""


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _height(channels: int, splits: int, sharers: int, places: int) -> int:
    """For at most `places` blocks. Clusters of more than two leave about one SM in eleven unused."""
    cluster = splits * sharers
    clusters = (places * 10 // 11 if cluster > 2 else places) // cluster
    return max(_cdiv(channels, 8 * max(clusters, 1) * sharers) * 8, 16)


def tiles_with(tokens: int, height: int, splits: int, sharers: int, columns: int, room: int) -> Tiles:
    """The rest, for a ring of up to `room` bytes."""
    warpgroups, box_bytes = _cdiv(height, _TILE), (height + tokens) * _BOX_BYTES
    most_boxes = min(columns // (_BOX * splits), min(_STAGE_BYTES, room // 3) // box_bytes)
    boxes = 1 << max(most_boxes, 1).bit_length() - 1
    phases = min(boxes, 4 if warpgroups == 1 else 2 if warpgroups == 2 else 1)
    steps = _cdiv(_cdiv(columns, _BOX * boxes), splits)
    stages = min((room - _BARRIER_BYTES - -height % _TILE * _BOX_BYTES) // (boxes * box_bytes), steps, 16)
    is_early = tokens <= 16 or room == _HALF_AN_SM
    return Tiles(tokens, height, splits, sharers, boxes, stages, phases, starts_next_early=is_early)


@cache
def tiles_for(rows: int, channels: int, columns: int, gated: bool, num_sms: int) -> Tiles | None:
    """The fewest splits that give every SM a tall enough block. None if cuBLAS is faster.

    At 32 tokens two blocks fit an SM, so that the next matmul can fill its ring during this one. With fewer or more, a
    block is faster alone on its SM.
    """
    tokens = min(size for size in _LEAST_HEIGHTS if size >= rows)
    sharers, splits = 2 if tokens > 32 else 1, 2 if tokens == 32 else 1
    while 2 * splits * sharers <= 8 and _height(channels, splits, sharers, num_sms) < _LEAST_HEIGHTS[tokens]:
        splits *= 2
    while splits > 1 and columns < 4 * _BOX * splits:
        splits //= 2
    height = _height(channels, splits, sharers, num_sms)
    if tokens != 32 and height <= (320 if gated and tokens <= 64 else 256):
        room = _WHOLE_SM if splits == 1 and tokens > 32 else _MOST_OF_AN_SM
        return tiles_with(tokens, height, splits, sharers, columns, room)
    if tokens == 128:
        return None
    for each in (splits, 1) if tokens <= 32 else ():
        for places in num_sms, 2 * num_sms:
            if (height := _height(channels, each, 1, places)) <= 160:
                return tiles_with(tokens, height, each, 1, columns, _HALF_AN_SM)
    return tiles_with(tokens, 128, 1, sharers, columns, _HALF_AN_SM)  # In many waves, as for a head.


def takes(x: Tensor, weight: Tensor, out: Tensor) -> bool:
    """One token is left to Triton's kernel, which needs no tensor cores."""
    if not (1 < len(x) <= max(_LEAST_HEIGHTS) and weight.nbytes >= _SMALLEST_BYTES and x.dtype in KINDS):
        return False
    is_aligned = (x.data_ptr() | 2 * x.stride(0) | weight.data_ptr() | out.data_ptr()) % 16 == 0
    fits = weight.shape[1] % _BOX == 0 and (out.shape[1] | out.stride(0)) % 4 == 0 and x.stride(0) >= x.shape[1]
    return is_aligned and fits and x.stride(1) == 1 and weight.is_contiguous() and can_build_for_hopper(x.device)


@cache
def block_for(tiles: Tiles) -> driver.Block:
    warpgroups = _cdiv(tiles.height, _TILE) * tiles.phases
    overhang = -tiles.height % _TILE * _BOX_BYTES  # Tensor cores read whole tiles.
    ring = tiles.stages * tiles.boxes * (tiles.height + tiles.tokens) * _BOX_BYTES + overhang
    sums = 4 * tiles.tokens * (warpgroups * _TILE + 4)
    return driver.Block(128 * (1 + warpgroups), _BARRIER_BYTES + max(ring, sums), (tiles.sharers, tiles.splits))


@lru_cache(4096)
def _describe(device: int, address: int, shape: torch.Size, stride: int, sides: int, height: int, boxes: int) -> bytes:
    """A matrix, for the TMA. With two `sides`, a box has gate rows and then their up rows."""
    driver.use_device(device)
    rows = shape[0] // sides
    sizes, strides = (_BOX, rows, sides, shape[1] // _BOX), (2 * stride, 2 * stride * rows, _BOX_BYTES)
    return driver.describe_tensor(address, sizes, strides, (_BOX, height // sides, sides, boxes))


def stream_boxes(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, activation: Activation, tiles: Tiles
) -> None:
    def describe(matrix: Tensor, sides: int, height: int, boxes: int) -> bytes:
        return _describe(x.device.index, matrix.data_ptr(), matrix.shape, matrix.stride(0), sides, height, boxes)

    input_map = describe(x, 1, len(x), 1 if len(x) % 8 else tiles.boxes)
    maps = describe(weight, 2 if activation else 1, tiles.height, tiles.boxes), input_map
    grid = _cdiv(len(weight), tiles.height * tiles.sharers) * tiles.sharers, tiles.splits
    STREAM_BOXES.with_block(
        block_for(tiles), grid, out, *maps, bias, out.stride(0), *out.shape, x.shape[1], activation,
        out.dtype == torch.float32, struct.pack("7i", *tiles[1:]), KIND=KINDS[x.dtype], TOKENS=tiles.tokens,
    )  # fmt: skip
