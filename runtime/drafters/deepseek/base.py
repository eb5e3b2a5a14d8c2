"""What the two draft heads share. They are DeepSeek-V4 layers under `mtp.` in its checkpoint, on the last stage."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import replace

from enfilade.parallel.collectives import Mesh
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.engine import EngineConfig, ModelInfo, SpeculativeConfig
from enfilade.runtime.drafters.base import Drafter
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.norm import RMSNorm
from enfilade.runtime.loader.formats.choice import Quantization
from enfilade.runtime.loader.weights import Weights
from enfilade.runtime.models import model_class
from enfilade.runtime.models.base import Model
from enfilade.runtime.models.deepseek.model import DeepSeekV4

_check = Checks(ConfigError)


class DraftHead(Drafter, ABC):
    settings: Collection[str] = ("draft_sample_method",)

    @classmethod
    def configure(cls, config: SpeculativeConfig, target: ModelInfo) -> SpeculativeConfig:
        if (own := model_class(target.architecture).draft_method(target)) != config.method:
            if not own:  # GLM's checkpoints do hold a head, so the message must not deny it.
                raise ConfigError(f"{target.architecture} has no draft head that is supported; use ngram or dflash")
            raise ConfigError(f'the checkpoint has no {config.method} head; its draft head is {{"method": "{own}"}}')
        # Drafts are drawn with the target's own noise either way.
        drawing = config.settings.get("draft_sample_method", "greedy")
        _check.choice("draft_sample_method", drawing, ("greedy", "probabilistic"))
        return super().configure(replace(config, in_target=True), target)

    def __init__(self, config: EngineConfig, mesh: Mesh, weights: Weights, target: Model) -> None:
        super().__init__(config, mesh, weights, target)
        assert isinstance(target, DeepSeekV4)
        self.config = target.config
        build = Builder(config, mesh, weights, Quantization.of_target(config), target.cos_sin_caches)
        if mesh.parallel.is_last:
            self.embedding, self.head = target.input_embedding(build), target.head
        self._build(build, f"{target.prefix}mtp", target)
        self.features, self.feature_span = tuple(self.row_state), self.config.sliding_window

    @abstractmethod
    def _build(self, build: Builder, prefix: str, target: Model) -> None:
        """Build this stage's layers of the head, and declare their state."""

    def _norm(self, build: Builder, prefix: str) -> RMSNorm:
        return RMSNorm(build, prefix, self.config.hidden_size, self.config.rms_norm_eps)
