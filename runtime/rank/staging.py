"""Copies between the host and the device that never make the host wait."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def staged(values: Sequence[Any], device: torch.device, dtype: type = np.int32) -> Tensor:
    """A host tensor that `device` can read later. PyTorch reuses pinned memory only once its copies have run."""
    tensor = torch.from_numpy(np.array(values, dtype=dtype))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Sequence[Any], device: torch.device, dtype: type = np.int32) -> Tensor:
    return staged(values, device, dtype).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A host copy, valid once the stream has reached this point."""
    return tensor.to("cpu", non_blocking=True, copy=True)
