"""The GPUs that a plan can name. The figures are the makers'."""

from typing import NamedTuple


class GpuSpec(NamedTuple):
    gibibytes: float
    """The memory that CUDA lets a program have, which is less than the name says."""
    gigabytes_per_s: float
    """A copy reaches about nine tenths of it."""
    teraflops: float = 100
    """Of dense 16-bit matmuls with float32 sums."""
    nvlink: float = 0
    """GB/s one way, if GPUs of this kind usually have NVLink."""
    pcie: float = 32
    """GB/s one way."""
    has_bf16: bool = True
    device: str = "cuda"


GPU_SPECS = {
    "v100-16gb": GpuSpec(15.7, 900, 125, nvlink=150, pcie=16, has_bf16=False),
    "v100-32gb": GpuSpec(31.7, 900, 125, nvlink=150, pcie=16, has_bf16=False),
    "a10-24gb": GpuSpec(22.0, 600, 125),
    "a100-40gb": GpuSpec(39.3, 1555, 312, nvlink=300),
    "a100-80gb": GpuSpec(79.1, 2039, 312, nvlink=300),
    "rtx3090-24gb": GpuSpec(23.5, 936, 71),
    "rtx4090-24gb": GpuSpec(23.5, 1008, 165),
    "l4-24gb": GpuSpec(21.9, 300, 121),
    "l40s-48gb": GpuSpec(44.3, 864, 362),
    "h100-80gb": GpuSpec(79.1, 3350, 989, nvlink=450, pcie=64),
    "h200-141gb": GpuSpec(139.7, 4800, 989, nvlink=450, pcie=64),
}
