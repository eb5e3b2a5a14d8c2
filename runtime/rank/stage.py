"""A rank's share of the model and the drafter, with what the two declare taken together."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from enfilade.parallel.collectives import Mesh
from enfilade.parallel.stage_message import MessageLayout
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.drafters import drafter_class
from enfilade.runtime.drafters.base import Drafter
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.state import Spec
from enfilade.runtime.loader.cache_scales import is_attention_scale
from enfilade.runtime.loader.weights import Weights
from enfilade.runtime.models import model_class
from enfilade.runtime.models.base import Model

_KINDS = "intermediates", "paged_state", "row_state", "scratch"


@dataclass(frozen=True)
class Stage:
    model: Model
    drafter: Drafter | None
    intermediates: Mapping[str, Spec]
    paged_state: Mapping[str, Spec]
    row_state: Mapping[str, Spec]
    scratch: Mapping[str, Spec]

    @classmethod
    def build(cls, config: EngineConfig, mesh: Mesh, weights: Weights) -> "Stage":
        model = model_class(config.model.architecture).load(config, mesh, weights)
        drafter = None
        if speculative := config.speculative:
            kind = drafter_class(speculative.method, config.model, has_checkpoint=speculative.folder is not None)
            drafter = kind(config, mesh, weights, model)
            if taken := sorted(_names(model) & _names(drafter)):
                raise ConfigError(f"the drafter declares {taken[0]!r}, which is the name of one of the model's tensors")
        owners = [model, drafter] if drafter else [model]
        declared = [{name: spec for owner in owners for name, spec in getattr(owner, kind).items()} for kind in _KINDS]
        return cls(model, drafter, *declared)

    @property
    def features(self) -> Collection[str]:
        return self.drafter.features if self.drafter else ()

    def message_layout(self, shards: int) -> MessageLayout:
        return MessageLayout(self.intermediates, shards)

    def snapshot_state(self, features: bool) -> dict[str, Spec]:
        """The per-row state that a prefix snapshot has room for."""
        return {name: spec for name, spec in self.row_state.items() if features or name not in self.features}

    def ignores(self, name: str) -> bool:
        if is_attention_scale(name):
            return True
        return (self.drafter if self.drafter and name.startswith("drafter.") else self.model).ignores(name)


def _names(owner: Model | Drafter) -> set[str]:
    return {name for kind in _KINDS for name in getattr(owner, kind)}
