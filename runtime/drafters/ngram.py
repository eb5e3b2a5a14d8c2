"""Prompt lookup: propose what followed the last time that the sequence ended as it does now."""

from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import Rows, Sampling
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.drafters.base import Drafter
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.state import Pass
from enfilade.runtime.loader.weights import Weights
from enfilade.runtime.models.base import Model

MAX_LOOKUP = 32


class NgramDrafter(Drafter):
    settings = ("prompt_lookup_min", "prompt_lookup_max")

    def __init__(self, config: EngineConfig, mesh: Mesh, weights: Weights, target: Model) -> None:
        super().__init__(config, mesh, weights, target)
        assert config.speculative is not None
        settings, check = config.speculative.settings, Checks(ConfigError)
        given = {name: check.integer(name, value, 1, MAX_LOOKUP) for name, value in settings.items()}
        self.longest = given.get("prompt_lookup_max", max(4, given.get("prompt_lookup_min", 1)))
        self.shortest = given.get("prompt_lookup_min", min(2, self.longest))
        if self.shortest > self.longest:
            raise ConfigError(f"prompt_lookup_min is {self.shortest}, more than prompt_lookup_max, {self.longest}")

    def propose(self, step: Pass, rows: Rows, sampling: Sampling, row_ids: Tensor) -> tuple[Tensor, Tensor]:
        return ops.ngram_draft(rows, row_ids, self.shortest, self.longest)
