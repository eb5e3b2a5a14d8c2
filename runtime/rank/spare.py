"""What a spare process does ahead of time, so that it soon serves in a failed rank's place. None of it uses a GPU."""

import torch

from enfilade.kernels import ops
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.loader.weights import Survey
from enfilade.runtime.rank.stage import Stage


def warm_up(config: EngineConfig) -> None:
    """Import what a rank imports only as it goes. Building a stage without weights brings in the model's code."""
    config.choose_backend()
    ops.backend_name(torch.device(config.device))
    if config.device == "cuda":
        from triton.runtime.cache import triton_key

        triton_key()  # It hashes all of Triton, before the first kernel can be taken from the cache.
    Stage.build(config, Mesh(config.parallel_state(config.num_ranks - 1)), Survey(getattr(torch, config.dtype), None))
