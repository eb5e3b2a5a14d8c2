"""What a spare process does ahead of time, so that it soon serves in a failed rank's place. None of it uses a GPU."""

import torch

from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.loader.weights import Survey
from enfilade.runtime.rank.stage import Stage


def warm_up(config: EngineConfig) -> None:
    """Import what a rank imports only as it goes. Building a stage without weights brings in the model's code."""
    config.choose_backend()
    Stage.build(config, Mesh(config.parallel_state(config.num_ranks - 1)), Survey(getattr(torch, config.dtype), None))
