"""How quantised weights and cache rows are packed. All are uint8, and a scale byte b (E8M0) means 2 ** (b - 127).

A packed **key** of `size` values is: the values before the last `ROTARY` as e4m3; the last `ROTARY` as bfloat16; a
scale for each `KEY_GROUP` of the first kind; zeros up to a multiple of 16 bytes. A packed **index key** is: its values
as MXFP4 codes; a scale for each `FP4_GROUP`; zeros up to a multiple of 16 bytes. A cache of any other type than uint8
holds the plain values.
"""

from typing import NamedTuple

from torch import Tensor

FP8_BLOCK = 128
FP4_GROUP = 32
KEY_GROUP = 64
ROTARY = 64
FLOAT16_SCALES = 113, 140
"""The least and the greatest scale byte for which float16 holds every MXFP4 value."""


class Fp8(NamedTuple):
    """A matrix of e4m3 codes. Both of its sizes are multiples of `FP8_BLOCK`."""

    codes: Tensor
    """[outputs, inputs]"""
    scales: Tensor
    """[outputs / 128, inputs / 128]"""


class Mxfp4(NamedTuple):
    """A stack of matrices of e2m1 codes. Byte k holds input 2k in its low half and input 2k + 1 in its high half."""

    codes: Tensor
    """[matrices, outputs, inputs / 2]"""
    scales: Tensor
    """[matrices, outputs, inputs / 32]"""


Matrix = Tensor | Fp8
Stack = Tensor | Mxfp4


def key_bytes(size: int) -> int:
    return -(-(size + ROTARY + (size - ROTARY) // KEY_GROUP) // 16) * 16


def index_key_bytes(size: int) -> int:
    return -(-(size // 2 + size // FP4_GROUP) // 16) * 16
