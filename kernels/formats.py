"""How quantised weights and cache rows are packed. A scale byte b (E8M0) means 2 ** (b - 127).

A packed **weight** is a `Packed`. The loader converts every checkpoint format into one of its few layouts.

A packed **key** of `size` values is uint8: the values before the last `ROTARY` as e4m3; the last `ROTARY` as bfloat16;
a scale for each `KEY_GROUP` of the first kind; zeros up to a multiple of 16 bytes. A packed **index key** is: its
values as e2m1 codes, with value 2k in the low half of byte k; a scale for each `FP4_GROUP`; zeros up to a multiple of
16 bytes.
"""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

FP4_GROUP = 32
NVFP4_GROUP = 16
KEY_GROUP = 64
ROTARY = 64
FLOAT16_SCALES = 113, 140
"""The least and the greatest scale byte for which float16 holds every MXFP4 value."""
LARGEST_SCALE = 128
"""In 16 bits, no floating-point scale of a group may be larger. The largest code times this still fits float16."""
FP8_ROWS = 32
"""More rows than this may be rounded to FP8. With fewer, reading the weight takes longer than multiplying it."""


class Layout(IntEnum):
    """What a weight's codes are. Kernels are compiled for each."""

    PLAIN = 0
    """Not packed: the activations' type."""
    FP8 = 1
    """e4m3."""
    INT8 = 2
    """Unsigned, less a zero point that is 128 by default."""
    INT4 = 3
    """Unsigned, less a zero point that is 8 by default."""
    MXFP4 = 4
    """e2m1, with an E8M0 byte for each 32 inputs."""
    NVFP4 = 5
    """e2m1, with an e4m3 byte for each 16 inputs."""

    @property
    def bits(self) -> int:
        return 16 if self is Layout.PLAIN else 8 if self in (Layout.FP8, Layout.INT8) else 4

    @property
    def run(self) -> int:
        """The codes in 16 bytes. A packed weight's inputs are a multiple of this."""
        return 128 // self.bits


class Packed(NamedTuple):
    """A quantised matrix, or with a leading dimension on each tensor a stack of them.

    A weight is `(code - zero) * scale * row_scale`. In 16 bits, a kernel may round it to the activations' type before
    or after the last factor, and Volta's tensor-core kernels round the scale to float16 too.
    All tensors are contiguous.
    """

    layout: Layout
    codes: Tensor
    """uint8 [outputs, inputs * bits / 8].

    A run of 16 bytes is eight 16-bit words, and field j of word i, counted from the low end, is the run's input 8j + i.
    So one shift and mask gives a pair of neighbouring inputs, in the order in which tensor cores take them.
    """
    scales: Tensor | None = None
    """[outputs / rows of a block, ceil(inputs / group)], where the rows of a block are a power of two.

    uint8 for MXFP4 and NVFP4, and otherwise bfloat16, float16 or float32. Only the 8-bit layouts may have none.
    """
    group: int = 0
    """The inputs that share a scale: a power of two, and at least a run, but for NVFP4. It may exceed the inputs."""
    zeros: Tensor | None = None
    """uint8, in the shape of `scales`. Only for the integer layouts."""
    row_scales: Tensor | None = None
    """float32 [outputs]"""
    fp8_activations: bool = False
    """Whether an FP8 weight is multiplied on FP8 tensor cores: see `rounds_activations`. The device must have them."""

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.layout.bits

    @property
    def block_rows(self) -> int:
        """The outputs that share a scale."""
        return 1 if self.scales is None else self.codes.shape[-2] // max(self.scales.shape[-2], 1) or 1


Matrix = Tensor | Packed
"""[outputs, inputs]"""
Stack = Tensor | Packed
"""[matrices, outputs, inputs]"""


def as_packed(weight: Matrix | Stack) -> Packed:
    """Any weight in one form, checked to be contiguous."""
    packed = Packed(Layout.PLAIN, weight) if isinstance(weight, Tensor) else weight
    if not all(field.is_contiguous() for field in packed if isinstance(field, Tensor)):
        raise ValueError("the weight of a matmul must be contiguous")
    return packed


def layout_of(weight: Matrix | Stack) -> Layout:
    return Layout.PLAIN if isinstance(weight, Tensor) else weight.layout


def stored_bytes(weight: Matrix | Stack) -> int:
    fields = [weight] if isinstance(weight, Tensor) else weight
    return sum(field.nbytes for field in fields if isinstance(field, Tensor))


def rounds_activations(weight: Matrix | Stack, rows: int) -> bool:
    """Whether a matmul rounds its `rows` rows to e4m3, each with its largest magnitude over 448 as its scale."""
    if isinstance(weight, Tensor) or not weight.fp8_activations or rows <= FP8_ROWS:
        return False
    return weight.scales is None or weight.group >= 32  # FP8 tensor cores take 32 inputs at a time.


def key_bytes(size: int) -> int:
    return -(-(size + ROTARY + (size - ROTARY) // KEY_GROUP) // 16) * 16


def index_key_bytes(size: int) -> int:
    return -(-(size // 2 + size // FP4_GROUP) // 16) * 16
