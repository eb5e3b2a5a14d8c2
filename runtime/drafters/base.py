"""What the runner needs of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from torch import Tensor

from enfilade.kernels.layouts import Rows, Sampling
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.engine import EngineConfig, ModelInfo, SpeculativeConfig
from enfilade.runtime.layers.state import Pass
from enfilade.runtime.loader.weights import Weights
from enfilade.runtime.models.base import Model, Stateful


class Drafter(Stateful, ABC):
    """Every rank builds one. Its methods run inside the round's graph, so they must never wait for the device.

    Its `intermediates` tensors start as zeros on the first stage. Each is the same on all shards, or a `partial_sum`.
    """

    settings: Collection[str] = ()
    """The keys that it reads from the speculative config."""
    taps: Collection[int] = ()
    """The target's layers whose output it reads."""
    tapped_bytes: int = 0
    """For `launch plan`: what `tap` keeps for each token on this stage, while the model's later layers run."""
    features: Collection[str] = ()
    """The names in its `row_state` that a prefix snapshot may leave out, such as a sliding window of keys.

    A request that starts without them finds zeros there. The drafter must then ignore every position before that row's
    first valid one, `step.state[FLOORS]`. All other state is always restored.
    """
    feature_span: int = 0
    """How many of the latest positions the `features` cover. After that many new tokens, they are whole again."""

    max_count = 16
    """The most drafts in a round."""
    autoregressive = False
    """Whether each draft takes a pass. It must then propose only `EngineConfig.drafts_proposed` in a step."""
    tap_weights: tuple[str, ...] = ()
    """How the names of the tensors that `tap` reads begin. All others count as read in each pass."""
    may_fall_behind = False
    """Whether `absorb` skips the rounds of steps that do not draft. It later gets their tokens as a batch of chunks,
    with no pass of the target."""

    @classmethod
    def configure(cls, config: SpeculativeConfig, target: ModelInfo) -> SpeculativeConfig:
        """In the driver, before any rank starts: check the settings, and fill in what a checkpoint decides."""
        return config

    def __init__(self, config: EngineConfig, mesh: Mesh, weights: Weights, target: Model) -> None:
        self.max_drafts = config.max_drafts

    @property
    def lookahead(self) -> int:
        """For how many positions from the anchor on `propose` writes to pages. The scheduler reserves them."""
        return 0

    def tap(self, step: Pass, layer: int, residual: Tensor) -> None:
        """Called on whichever stage holds a tapped layer, to fold its output into `step.intermediates`."""

    def absorb(self, step: Pass) -> None:
        """Called on the last stage in every step, after the commit, to write the drafter's context."""

    @abstractmethod
    def propose(self, step: Pass, rows: Rows, sampling: Sampling, row_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Drafts [sequences, K] for the positions from each row's length on, and how many of them count.

        Called on the last stage after `absorb`, for the sampled sequences, in the steps that draft. Every shard
        must propose the same.
        """
