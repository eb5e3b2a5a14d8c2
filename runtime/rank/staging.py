"""Copies between the host and the device that never make the host wait."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def staged(values: Sequence[Any] | np.ndarray, device: torch.device, dtype: type = np.int32) -> Tensor:
    """A host tensor that `device` can read later. PyTorch reuses pinned memory only once its copies have run."""
    tensor = torch.from_numpy(np.array(values, dtype=dtype))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Sequence[Any] | np.ndarray, device: torch.device, dtype: type = np.int32) -> Tensor:
    return staged(values, device, dtype).to(device, non_blocking=True)


def scatter(words: Tensor, values: dict[int, int]) -> None:
    """Write int32 values at their indices, with one upload."""
    if not (count := len(values)):
        return
    packed = np.frombuffer(struct.pack(f"{count}q{count}i", *values, *values.values()), np.int32)
    indices, new = upload(packed, words.device).split([2 * count, count])
    words.index_copy_(0, indices.view(torch.int64), new)


def download(tensor: Tensor) -> Tensor:
    """A host copy, valid once the stream has reached this point."""
    return tensor.to("cpu", non_blocking=True, copy=True)
