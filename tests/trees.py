"""The order of a batch-invariant sum across shards, in NumPy."""

import numpy as np
import torch


def tree_sum(parts):
    """Over the first dimension, neighbours first, in float32. A last one without a neighbour moves up as it is."""
    level = list(parts.float().cpu().numpy())
    while len(level) > 1:
        level = [np.add(*level[i : i + 2]) if i + 1 < len(level) else level[i] for i in range(0, len(level), 2)]
    return torch.from_numpy(level[0]).to(parts.device, parts.dtype)
