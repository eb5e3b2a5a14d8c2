"""The GPUs that a plan can name."""

from typing import NamedTuple


class GpuSpec(NamedTuple):
    gibibytes: float
    """The memory that CUDA lets a program have, which is less than the name says."""
    gigabytes_per_s: float
    """The maker's figure. A copy reaches about nine tenths of it."""
    has_bf16: bool = True


GPU_SPECS = {
    "v100-16gb": GpuSpec(15.7, 900, has_bf16=False),
    "v100-32gb": GpuSpec(31.7, 900, has_bf16=False),
    "a10-24gb": GpuSpec(22.0, 600),
    "a100-40gb": GpuSpec(39.3, 1555),
    "a100-80gb": GpuSpec(79.1, 2039),
    "rtx3090-24gb": GpuSpec(23.5, 936),
    "rtx4090-24gb": GpuSpec(23.5, 1008),
    "l4-24gb": GpuSpec(21.9, 300),
    "l40s-48gb": GpuSpec(44.3, 864),
    "h100-80gb": GpuSpec(79.1, 3350),
    "h200-141gb": GpuSpec(139.7, 4800),
}
