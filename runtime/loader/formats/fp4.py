"""NVFP4 and MXFP4: two e2m1 codes a byte, with the even input in the low half, and a scale byte for each group."""

from torch import Tensor

from enfilade.kernels.formats import FP4_GROUP, NVFP4_GROUP, Layout
from enfilade.runtime.loader.formats.base import Format, Found, Stored


def read_fp4(found: Found, codes_suffix: str, scales_suffix: str) -> Format:
    """The type of the scales tells the two apart."""
    codes = Stored(codes_suffix, found.dtype(codes_suffix, ("U8", "I8")), per_word=(1, 2))
    dtype = found.dtype(scales_suffix, ("F8_E4M3", "F8_E8M0", "U8"))
    if dtype != "F8_E4M3":
        return Format(Layout.MXFP4, codes, Stored(scales_suffix, dtype, (1, FP4_GROUP)))
    if codes_suffix == "weight_packed":  # compressed-tensors divides by its global scale, and ModelOpt multiplies.
        global_scale = found.scalar("weight_global_scale")._replace(decode=_reciprocal)
    else:
        global_scale = found.scalar("weight_scale_2")
    return Format(Layout.NVFP4, codes, Stored(scales_suffix, dtype, (1, NVFP4_GROUP)), row_scales=global_scale)


def _reciprocal(scale: Tensor, stored: Stored) -> Tensor:
    return scale.float().reciprocal()
