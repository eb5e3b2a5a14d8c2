"""The cards that a plan can name."""

from typing import NamedTuple


class Card(NamedTuple):
    gibibytes: float
    """About what CUDA lets a program have, which is less than the name says."""
    gigabytes_per_s: float
    """The maker's figure. A copy reaches about nine tenths of it."""
    has_bf16: bool = True


CARDS = {
    "v100-16gb": Card(15.7, 900, has_bf16=False),
    "v100-32gb": Card(31.7, 900, has_bf16=False),
    "a10-24gb": Card(22.0, 600),
    "a100-40gb": Card(39.3, 1555),
    "a100-80gb": Card(79.1, 2039),
    "rtx3090-24gb": Card(23.5, 936),
    "rtx4090-24gb": Card(23.5, 1008),
    "l4-24gb": Card(21.9, 300),
    "l40s-48gb": Card(44.3, 864),
    "h100-80gb": Card(79.1, 3350),
    "h200-141gb": Card(139.7, 4800),
}
