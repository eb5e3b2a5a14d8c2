"""The paged KV cache as Hopper's TMA reads it: in boxes of 16 keys, or values, of one head."""

from functools import lru_cache

from torch import Tensor

from enfilade.kernels.cuda import driver

BOX = 16


def fits(q: Tensor, pages: Tensor) -> bool:
    aligned = (q.data_ptr() | pages.data_ptr() | pages.itemsize * pages.stride(0)) % 16 == 0
    return aligned and pages.shape[3] % BOX == 0


def describe_pages(pages: Tensor) -> bytes:
    """A box lands as the first 64 values of eight rows, their next 64 and so on, and then the next eight rows."""
    count, _, kv_heads, page_size, size = pages.shape
    return _describe(pages.device.index, pages.data_ptr(), count, 2 * kv_heads * page_size, size, pages.stride(0))


@lru_cache(1024)
def _describe(device: int, address: int, pages: int, rows: int, size: int, stride: int) -> bytes:
    driver.use_device(device)
    sizes = (64, 8, size // 64, rows // 8, pages)
    strides = (2 * size, 128, 16 * size, 2 * stride)
    return driver.describe_tensor(address, sizes, strides, (*sizes[:3], BOX // 8, 1))
