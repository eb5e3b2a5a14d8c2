"""Hyper-connections: a token's residual is four float32 streams, which are mixed around each sublayer."""

from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import HyperConnection, Update
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.models.deepseek.config import DeepSeekV4Config


class HyperNorm(Layer):
    """What stands in place of the residual add and the norm before a sublayer, or with `is_head` before the head."""

    def __init__(
        self, config: DeepSeekV4Config, build: Builder, prefix: str, norm_prefix: str, *, is_head: bool = False
    ) -> None:
        super().__init__(prefix)
        weights, streams = build.weights, config.hc_mult
        # A sublayer also gets a gate for each stream, and a matrix that mixes the streams with each other.
        coefficients = streams if is_head else streams * (streams + 2)
        self.weights = HyperConnection(
            weights.read_float32(f"{prefix}_fn", (coefficients, streams * config.hidden_size)),
            weights.read_float32(f"{prefix}_base", (coefficients,)),
            weights.read_float32(f"{prefix}_scale", (1 if is_head else 3,)),
            weights.read(f"{norm_prefix}.weight", (config.hidden_size,)),
            config.rms_norm_eps,
            config.hc_eps,
            config.hc_sinkhorn_iters,
        )

    def __call__(self, streams: Tensor, update: Update | None) -> Tensor:
        """Add the pending update to the streams, and return their normed mixture."""
        return self.with_gates(streams, update)[0]

    def with_gates(self, streams: Tensor, update: Update | None) -> tuple[Tensor, Tensor]:
        """Also the gates for the sublayer's own update. A head has none, and gives the mixture before its norm."""
        return ops.hyper_connection(streams, update, self.weights)
